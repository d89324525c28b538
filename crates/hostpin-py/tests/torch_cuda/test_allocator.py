"""hostpin as the host allocator of PyTorch's CUDA build, beside PyTorch's own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import (
    churn,
    install_if,
    on_cuda,
    on_device,
    pinned,
    served,
    sim,
    stalled,
    stock_and_installed,
)

import support
import torch
from fresh import needs_install
from support import KIB, MIB


@stock_and_installed
@on_cuda()
def test_unchanged_pinning_draws_from_the_pool(ours):
    install_if(ours)
    source = torch.arange(25_000.0)
    copy = source.pin_memory()
    assert copy.is_pinned() and not source.is_pinned() and torch.equal(copy, source)
    made = torch.zeros(3, 1000, dtype=torch.bfloat16, pin_memory=True)
    assert made.is_pinned() and served() == ours * 106_000
    assert torch.empty(0, pin_memory=True).data_ptr() == 0
    made.resize_(4, 1000)
    assert made.is_pinned() and not made[:3].any() and served() == ours * 108_000
    del copy, made
    assert served() == 0


@stock_and_installed
@pytest.mark.parametrize("workers", [0, 2])
@on_cuda("abort_after_fork")
def test_a_loader_draws_from_the_pool_even_if_its_workers_inherit_pinned_data(ours, workers):
    install_if(ours)
    data = torch.arange(64 * 256.0).view(64, 256).pin_memory()
    loader = torch.utils.data.DataLoader(data, batch_size=16, pin_memory=True, num_workers=workers)
    for _ in range(2):
        batches = list(loader)
        assert all(batch.is_pinned() for batch in batches)
        assert torch.equal(torch.cat(batches), data) and served() == ours * 2 * data.nbytes


@stock_and_installed
@on_cuda()
def test_a_forked_child_reads_and_drops_tensors_and_is_told_why_it_cannot_pin(ours):
    install_if(ours)
    held = [pinned(MIB, 7)]
    # PyTorch's own allocator calls the runtime when a block that has been copied is freed.
    copy = held[0].to("cuda", non_blocking=ours)
    sim().set(f"abort_after_fork:{int(ours)}")

    def child():
        assert held[0][-1] == 7
        held.clear()
        with pytest.raises(RuntimeError, match="forked" if ours else "CUDA"):
            pinned(KIB)

    assert support.in_forked_child(child) == 0
    assert torch.equal(copy.cpu(), held[0])


@stock_and_installed
@on_cuda()
def test_a_block_is_not_reused_while_a_stream_reads_its_middle(ours):
    install_if(ours)
    with stalled() as stream:
        block = pinned(MIB, 1)
        address = block.data_ptr()
        with torch.cuda.stream(stream):
            copy = block[4104 : 512 * KIB].to("cuda", non_blocking=True)
        del block
        others = churn(MIB)
        assert address not in [other.data_ptr() for other in others]
    assert copy.cpu().eq(1).all()
    assert address in [other.data_ptr() for other in churn(MIB)]


@stock_and_installed
@on_cuda()
def test_a_block_is_not_reused_while_a_stream_writes_it(ours):
    install_if(ours)
    source = torch.ones(MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with stalled() as stream, torch.cuda.stream(stream):
        dropped, kept = (source.to("cpu", non_blocking=True) for _ in range(2))
        del dropped
        others = churn(MIB)
    assert kept.is_pinned() and kept.eq(1).all() and served() == ours * 9 * MIB
    assert all(other.eq(0xEE).all() for other in others)


@stock_and_installed
@on_cuda()
def test_work_queued_between_recording_and_freeing_is_covered(ours):
    install_if(ours)
    block, to, stream = pinned(MIB), on_device(MIB), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        to.copy_(block, non_blocking=True)
    stream.synchronize()
    sim().set(f"hold:{stream.cuda_stream}")
    sim().framework("upload", to.data_ptr(), block.fill_(2).data_ptr(), MIB, stream.cuda_stream)
    del block
    churn(MIB)
    sim().set("release:all")
    stream.synchronize()
    assert to.cpu().eq(2).all()


@stock_and_installed
@on_cuda()
def test_a_per_thread_stream_is_fenced_on_the_thread_that_used_it(ours):
    install_if(ours)
    held, to, per_thread = [pinned(MIB, 3)], on_device(MIB), torch.cuda.ExternalStream(2)
    queued, freed = threading.Event(), threading.Event()

    def copy():
        try:
            sim().set("hold:2")
            with torch.cuda.stream(per_thread):
                to.copy_(held[0], non_blocking=True)
            # PyTorch's own allocator fences the stream of the thread that frees.
            if not ours:
                held.clear()
        finally:
            queued.set()
        freed.wait()
        per_thread.synchronize()

    thread = threading.Thread(target=copy)
    thread.start()
    queued.wait()
    held.clear()
    # This thread's own stream of that name is not held.
    per_thread.synchronize()
    churn(MIB)
    sim().set("release:all")
    freed.set()
    thread.join()
    assert to.cpu().eq(3).all()


@stock_and_installed
@on_cuda()
def test_copies_cost_one_event_for_each_stream_at_the_free(ours):
    install_if(ours)
    block, to = pinned(KIB), on_device(KIB)
    for stream in 50 * [torch.cuda.Stream(), torch.cuda.default_stream()]:
        with torch.cuda.stream(stream):
            to.copy_(block, non_blocking=True)
    assert sim()["calls:event_record"] == 0
    del block
    assert sim()["calls:event_record"] == 2


@needs_install
@on_cuda()
def test_a_block_that_is_freed_during_a_capture_outlasts_the_streams_earlier_copy():
    install_if(True)
    block, to, graph = pinned(MIB, 9), on_device(2, MIB), torch.cuda.CUDAGraph()
    address = block.data_ptr()
    with stalled() as stream, torch.cuda.stream(stream):
        to[0].copy_(block, non_blocking=True)
        graph.capture_begin()
        to[1].copy_(to[0])
        del block
        graph.capture_end()
        others = churn(MIB)
    assert to[0].cpu().eq(9).all() and address not in [other.data_ptr() for other in others]
    assert address in [other.data_ptr() for other in churn(MIB)]


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this PyTorch keeps nothing for a graph")
@stock_and_installed
@on_cuda()
def test_a_graph_keeps_its_blocks_until_it_is_destroyed(ours):
    install_if(ours)
    size, graph = 64 * KIB, torch.cuda.CUDAGraph()
    to, earlier = on_device(3, size), [pinned(size, 4)]
    with torch.cuda.graph(graph):
        to[0].copy_(earlier[0], non_blocking=True)
        to[1].copy_(pinned(size, 5), non_blocking=True)
        # It is large enough to make the pool grow, and is used as a kernel would use it.
        unseen, stream = pinned(4 * MIB, 6), torch.cuda.current_stream().cuda_stream
        sim().framework("upload", to[2].data_ptr(), unseen.data_ptr(), size, stream)
        del unseen
        # PyTorch's own allocator does not keep a block that is older than the capture.
        if ours:
            earlier.clear()
    churn(size), churn(4 * MIB)
    torch._C._host_emptyCache()
    graph.replay()
    assert [row.unique().tolist() for row in to.cpu()] == [[4], [5], [6]]
    del graph, earlier
    torch._C._host_emptyCache()
    assert sim()["registered_bytes"] == 0


@pytest.mark.skipif(torch.__version__ < "2.11", reason="this PyTorch has other statistics")
@stock_and_installed
@on_cuda()
def test_pytorchs_statistics_and_cache_emptying_follow_the_pool(ours):
    install_if(ours)
    torch.cuda.init()
    read, figures = torch.cuda.host_memory_stats, ("current", "peak", "allocated", "freed")
    assert read() and not any(read().values())
    # PyTorch's own allocator counts a size as the next power of two.
    large, small = (3 * MIB, 1000) if ours else (4 * MIB, KIB)
    first, second, total = pinned(3 * MIB), pinned(1000), large + small
    del first
    stats = read()
    assert stats["allocated_bytes.current"] == sim()["registered_bytes"] + sim()["host_bytes"]
    assert stats["allocations.current"] == sim()["registrations"] + sim()["host_allocations"]
    assert [stats[f"active_{name}.peak"] for name in ("requests", "bytes")] == [2, total]
    if ours:
        assert [stats[f"active_requests.{name}"] for name in figures] == [1, 2, 2, 1]
        assert [stats[f"active_bytes.{name}"] for name in figures] == [small, total, total, large]
    del second
    torch._C._host_emptyCache()
    stats = read()
    assert stats["allocated_bytes.current"] == sim()["registered_bytes"] == sim()["host_bytes"] == 0
    assert stats["allocated_bytes.freed"] == stats["allocated_bytes.peak"] >= total
    torch.cuda.reset_peak_host_memory_stats(), torch.cuda.reset_accumulated_host_memory_stats()
    assert not any(value for key, value in read().items() if ours or "allocated_bytes" in key)


@needs_install
@on_cuda()
def test_statistics_add_up_when_threads_pin_at_once():
    install_if(True)
    torch.cuda.init()
    source = torch.ones(1000, dtype=torch.uint8)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda _: source.pin_memory().is_pinned(), range(2000)))
    stats = torch.cuda.host_memory_stats()
    for name, each in (("active_requests", 1), ("active_bytes", 1000)):
        assert stats[f"{name}.allocated"] == stats[f"{name}.freed"] == 2000 * each
        assert stats[f"{name}.current"] == 0 and each <= stats[f"{name}.peak"] <= 4 * each


@stock_and_installed
@on_cuda(HOSTPIN_CONF="budget:1MiB,pin:require")
def test_the_budget_binds_pytorch(ours):
    install_if(ours)
    if ours:
        with pytest.raises(RuntimeError, match=r"hostpin: .*budget"):
            pinned(2 * MIB)
    assert served() == 0 and pinned(KIB if ours else 2 * MIB).is_pinned()


@stock_and_installed
@pytest.mark.parametrize("thread", ["same", "new"])
@on_cuda("devices:2")
def test_pinning_makes_no_context_on_a_device_that_pytorch_does_not_use(ours, thread):
    install_if(ours)
    torch.cuda.set_device(1)
    held = []
    # A new thread starts on device 0.
    pin = threading.Thread(target=lambda: held.append(pinned(MIB, 8)))
    pin.run() if thread == "same" else (pin.start(), pin.join())
    assert held.pop().to("cuda", non_blocking=True).cpu().eq(8).all()
    assert sim().list("contexts") == ["1"] and sim()["pageable_copies"] == 1
