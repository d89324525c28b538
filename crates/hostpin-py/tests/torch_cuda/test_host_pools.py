"""HostMemPool and host memory snapshots, on the versions of PyTorch that have them."""

import inspect
import threading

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
from support import KIB, MIB

needs_pools = pytest.mark.skipif(
    not hasattr(torch.cuda, "HostMemPool"), reason="this PyTorch has no HostMemPool"
)
needs_snapshots = pytest.mark.skipif(
    "record_pinned_host_memory"
    not in inspect.signature(torch.cuda.memory._record_memory_history).parameters,
    reason="this PyTorch has no host snapshots",
)


def held():
    """The pinned bytes, by the simulator's count and by PyTorch's."""
    nbytes = sim()["registered_bytes"] + sim()["host_bytes"]
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == nbytes
    return nbytes


def record(**options):
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(
        stacks="python", record_pinned_host_memory=True, **options
    )


def live_segments():
    segments = torch.cuda.memory._snapshot()["host_segments"]
    return {it["address"]: it for it in segments if it["blocks"][0]["state"] == "active_allocated"}


def pool_of(tensor):
    return live_segments()[tensor.data_ptr()]["segment_pool_id"]


@needs_pools
@stock_and_installed
@on_cuda()
def test_a_host_pool_keeps_its_blocks_apart_until_it_is_deleted(ours):
    install_if(ours)
    torch.cuda.init()
    pool = torch.cuda.HostMemPool()
    assert (pool.use_count(), held()) == (1, 0)
    with torch.cuda.use_mem_pool(pool):
        address = pinned(4 * MIB).data_ptr()
        assert pool.use_count() == 2
    assert pinned(4 * MIB).data_ptr() != address
    torch._C._host_emptyCache()
    assert held() == 4 * MIB
    with torch.cuda.use_mem_pool(pool):
        again, survivor = pinned(4 * MIB), pinned(8 * MIB, 5)
    assert again.data_ptr() == address and again.is_pinned() and served() == ours * 12 * MIB
    del again, pool
    assert held() == 8 * MIB and survivor.eq(5).all()
    del survivor
    torch._C._host_emptyCache()
    stats = torch.cuda.host_memory_stats()
    assert held() == 0 and stats["num_host_alloc"] == stats["num_host_free"] == 3


@needs_pools
@stock_and_installed
@on_cuda()
def test_routes_nest_belong_to_their_thread_and_end_with_it(ours):
    install_if(ours)
    record()
    outer, inner, made = torch.cuda.HostMemPool(), torch.cuda.HostMemPool(), []

    def leave_a_route_open():
        made.append(pinned(KIB))
        torch._C._host_beginAllocateCurrentThreadToPool(inner.id)
        made.append(pinned(KIB))

    with torch.cuda.use_mem_pool(outer):
        with torch.cuda.use_mem_pool(inner):
            made.append(pinned(KIB))
            with pytest.raises(RuntimeError, match="not the innermost"):
                torch._C._host_endAllocateCurrentThreadToPool(outer.id)
        made.append(pinned(KIB))
        thread = threading.Thread(target=leave_a_route_open)
        thread.start(), thread.join()
    assert list(map(pool_of, made)) == [inner.id, outer.id, (0, 0), inner.id]
    support.wait_until(lambda: inner.use_count() == 1)
    with pytest.raises(RuntimeError, match="not a live HostMemPool"):
        torch._C._host_beginAllocateCurrentThreadToPool((7, 7))


@needs_pools
@stock_and_installed
@on_cuda()
def test_a_host_pools_blocks_outlast_their_copies_and_their_graphs(ours):
    install_if(ours)
    record()
    pool, graph, to = torch.cuda.HostMemPool(), torch.cuda.CUDAGraph(), on_device(2, MIB)
    with stalled() as stream, torch.cuda.stream(stream), torch.cuda.use_mem_pool(pool):
        to[0].copy_(pinned(MIB, 1), non_blocking=True)
        churn(MIB)
    with torch.cuda.use_mem_pool(pool), torch.cuda.graph(graph):
        assert pool_of(pinned(KIB)) not in (pool.id, (0, 0))
        with torch.cuda.use_mem_pool(pool):
            source = pinned(MIB, 2)
            to[1].copy_(source, non_blocking=True)
    assert pool_of(source) == pool.id and pool.use_count() == 2
    del source
    with torch.cuda.use_mem_pool(pool):
        churn(MIB)
    del pool
    graph.replay()
    assert [row.unique().tolist() for row in to.cpu()] == [[1], [2]]
    del graph
    torch._C._host_emptyCache()
    assert held() == 0


@needs_snapshots
@stock_and_installed
@on_cuda()
def test_a_snapshot_has_the_live_blocks_and_their_history(ours):
    install_if(ours)
    earlier = pinned(MIB)
    record()
    kept, address = pinned(2 * MIB), pinned(4 * KIB).data_ptr()
    foreign = torch.empty(64 * KIB, dtype=torch.uint8)
    assert int(torch.cuda.cudart().cudaHostRegister(foreign.data_ptr(), foreign.nbytes, 0)) == 0
    segments = live_segments()
    assert {start: it["total_size"] for start, it in segments.items()} == {
        tensor.data_ptr(): tensor.nbytes for tensor in (earlier, kept, foreign)
    }
    assert "pinned" in [frame["name"] for frame in segments[kept.data_ptr()]["blocks"][0]["frames"]]
    assert int(torch.cuda.cudart().cudaHostUnregister(foreign.data_ptr())) == 0
    torch._C._host_emptyCache()
    traces = torch.cuda.memory._snapshot()["host_traces"]
    life = ["segment_alloc", "alloc", "free_requested", "free_completed", "segment_free"]
    for start in (address, foreign.data_ptr()):
        assert [entry["action"] for entry in traces if entry["addr"] == start] == life
    times = [entry["time_us"] for entry in traces]
    assert times == sorted(times) and times[0] > 1e15 and len(live_segments()) == 2


@needs_snapshots
@stock_and_installed
@on_cuda()
def test_the_history_is_bounded_and_can_be_stopped_and_cleared(ours):
    install_if(ours)
    record(max_entries=4)
    churn(KIB)
    assert len(torch.cuda.memory._snapshot()["host_traces"]) == 4
    torch.cuda.memory._record_memory_history(None)
    record(clear_history=True)
    assert torch.cuda.memory._snapshot()["host_traces"] == []
    torch.cuda.memory._record_memory_history(None)
    churn(KIB)
    record()
    assert torch.cuda.memory._snapshot()["host_traces"] == []
