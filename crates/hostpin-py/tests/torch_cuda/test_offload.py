"""Activation offload on CUDA's streams. The control is the same step with nothing offloaded."""

import contextlib

import pytest
from arithmetic import OnTheHost
from rig import on_cuda, sim, stalled, with_control

import support
import torch
from saved_bytes import moved
from support import KIB, MIB
from torch import nn


def offloading(ours, **options):
    from hostpin.torch import offload_activations

    return offload_activations(**options) if ours else contextlib.nullcontext()


class Save(torch.autograd.Function):
    """Saves a tensor with no arithmetic, so that the stream is never waited for."""

    @staticmethod
    def forward(context, tensor, leaf):
        context.save_for_backward(tensor)
        return leaf.view(-1)


def save(tensor):
    """The result that keeps the node alive. Its `grad_fn` has the saved tensor."""
    return Save.apply(tensor, torch.ones(1, requires_grad=True))


def restored(result):
    return result.grad_fn.saved_tensors[0].cpu()


def full(value, count=KIB):
    return torch.full((count,), float(value)).cuda()


def stats(offload):
    return offload.stats()["cuda:0"]


def on_two_streams(streams, weights, batch):
    """Strided activations, with a change of stream midway. Returns the loss."""
    hidden, before = batch, torch.cuda.current_stream()
    for stream, weight in zip(streams, weights, strict=True):
        stream.wait_stream(before)
        hidden.record_stream(stream)
        with torch.cuda.stream(stream):
            hidden = (hidden @ weight).tanh().T.sin().T
        before = stream
    with torch.cuda.stream(before):
        return hidden.sum()


@pytest.mark.parametrize("pin_memory", [True, False])
@on_cuda("copy_delay:3ms")
def test_each_hook_follows_the_stream_that_is_current(pin_memory):
    streams = [torch.cuda.Stream()] * 2 + [torch.cuda.Stream()] * 2
    weights = [nn.Parameter((torch.randn(128, 128) / 8).cuda()) for _ in streams]
    batch, gradients, resident = torch.randn(256, 128).cuda(), [], []
    offload = offloading(True, pin_memory=pin_memory)
    for context in (contextlib.nullcontext(), offload):
        before = torch.cuda.memory_allocated()
        with OnTheHost():
            with context:
                loss = on_two_streams(streams, weights, batch)
            offload.synchronize()
            resident.append(torch.cuda.memory_allocated() - before)
            with torch.cuda.stream(streams[-1]):
                gradients.append(torch.stack([g.cpu() for g in torch.autograd.grad(loss, weights)]))
        del loss
    assert gradients[0].isfinite().all() and gradients[0].any()
    assert torch.equal(*(gradient.view(torch.int32) for gradient in gradients))
    assert resident[1] < KIB < 7 * batch.nbytes <= resident[0]
    assert moved(offload) == moved(offload, "prefetches") == 7 * batch.nbytes


@with_control()
@on_cuda()
def test_no_hook_waits_for_a_stream_that_is_no_longer_current(ours):
    first, second, current = full(1), full(2), torch.cuda.Stream()
    with offloading(ours, prefetch=0) as offload, stalled() as stale:
        sim().set("release:all")
        with torch.cuda.stream(stale):
            early = save(first)
            torch.cuda.synchronize()
            sim().set(f"hold:{stale.cuda_stream}")
            torch.zeros(KIB, device="cuda")
        with torch.cuda.stream(current):
            late = save(second)
            del first, second
            # This hook is the first to see that nothing else keeps the two.
            save(full(0))
            if ours:
                support.wait_until(lambda: stats(offload)["offloads"]["in_flight"]["current"] == 0)
                assert stats(offload)["offloads"]["count"] == 2
            assert restored(late).eq(2).all() and restored(early).eq(1).all()
        assert not stale.query()


@with_control()
@on_cuda()
def test_the_forward_pass_waits_for_no_copy_and_fetches_ahead(ours):
    sources = [full(number) for number in range(5)]
    with stalled() as stream, torch.cuda.stream(stream):
        with offloading(ours, prefetch=2) as offload:
            saved = [save(sources.pop(0)) for _ in range(5)]
            on_the_host = save(torch.ones(KIB))
        assert not ours or stats(offload)["offloads"]["in_flight"]["current"] == 5 * 4 * KIB
        # These would take the sources' memory if it were free before their copies had run.
        with torch.cuda.stream(torch.cuda.default_stream()):
            _others = [full(9) for _ in range(5)]
    if ours:
        offload.synchronize()
    assert restored(saved[4]).eq(4).all() and on_the_host.grad_fn.saved_tensors[0].is_cpu
    assert not ours or (list(offload.stats()), stats(offload)["prefetches"]["count"]) == (
        ["cuda:0"],
        3,
    )


@on_cuda()
def test_fetching_ahead_yields_to_a_full_device():
    # PyTorch's device allocator asks the driver for each block of this size.
    count = 3 << 20
    with offloading(True, prefetch=1) as offload:
        saved = [save(full(number, count)) for number in range(3)]
    offload.synchronize()
    torch.cuda.empty_cache()
    assert restored(saved[2]).eq(2).all()
    sim().set("fail:device_alloc=out_of_memory")
    assert restored(saved[1]).eq(1).all()
    with pytest.raises(torch.OutOfMemoryError):
        restored(saved[0])
    sim().set("clear_faults")
    assert restored(saved[0]).eq(0).all()


class Pass(torch.autograd.Function):
    """Saves a new tensor full of `value`, and checks it beside two more in the backward pass."""

    @staticmethod
    def forward(context, leaf, value, count):
        context.value = value
        context.save_for_backward(torch.full((count,), float(value), device="cuda"))
        return leaf.clone()

    @staticmethod
    def backward(context, gradient):
        (saved,) = context.saved_tensors
        _scratch = torch.empty_like(saved), torch.empty_like(saved)
        assert saved.cpu().eq(context.value).all()
        return gradient, None, None


def chain(length, count):
    result = torch.ones(1, device="cuda", requires_grad=True)
    for value in range(length):
        result = Pass.apply(result, value, count)
    return result


@with_control()
@on_cuda("copy_delay:20ms,device_memory:52MiB")
def test_a_small_device_with_slow_copies_is_waited_for(ours):
    # The device holds four of these, and the last allocation needs it empty.
    count = 3 * MIB
    with offloading(True) if ours else torch.autograd.graph.save_on_cpu(pin_memory=True):
        result = chain(10, count)
    torch.empty(4 * count, device="cuda")
    result.backward()


@on_cuda("copy_delay:5ms")
def test_the_device_holds_no_more_than_the_budget_while_copies_are_slow():
    nbytes = 64 * KIB
    offload = offloading(True, budget=4 * nbytes)
    for length in (12, 12, 3, 3, 7, 7):
        before = moved(offload)
        torch.cuda.reset_peak_memory_stats()
        with offload:
            result = chain(length, nbytes // 4)
        # "Active" memory includes what has been freed and is still being copied.
        torch.empty(1, device="cuda")
        assert torch.cuda.memory_stats()["active_bytes.all.current"] < 4 * nbytes + 4 * KIB
        result.backward()
        # The backward function's own two tensors come on top.
        assert torch.cuda.memory_stats()["active_bytes.all.peak"] < 6 * nbytes + 4 * KIB
        if offload.own_stats()["cuda:0"]["planned"]:
            assert moved(offload) - before == max(length - 4, 0) * nbytes
    assert offload.own_stats()["cuda:0"]["planned"]


@on_cuda()
def test_a_dropped_graph_counts_until_its_copies_have_ended():
    nbytes = 64 * KIB
    offload = offloading(True, budget=4 * nbytes)
    with offload:
        saved = [save(full(number, nbytes // 4)) for number in range(6)]
    offload.synchronize()
    del saved[3:]
    sim().set("copy_delay:100ms")
    saved[2].grad_fn.saved_tensors  # noqa: B018
    assert moved(offload, "prefetches") == 3 * nbytes
    del saved
    with offload:
        _saved = save(torch.empty(3 * nbytes, dtype=torch.uint8, device="cuda"))
    assert torch.cuda.memory_allocated() == 3 * nbytes


@on_cuda()
def test_a_failing_driver_is_reported_and_the_next_step_works():
    import hostpin

    sources, offload = [full(7, 64 * KIB), full(6, 64 * KIB)], offloading(True)
    sim().set("fail:copy@1=invalid_value")
    with pytest.raises(hostpin.DriverError), offload:
        saved = save(sources.pop())
    assert stats(offload)["pool"]["requested"]["current"] == 0 and restored(saved).eq(6).all()
    with offload:
        saved = save(sources.pop())
    offload.synchronize()
    sim().set("fail:copy@1=invalid_value")
    with pytest.raises(hostpin.DriverError):
        restored(saved)
    assert restored(saved).eq(7).all()


@with_control()
@on_cuda()
def test_what_is_saved_during_a_capture_stays_on_the_device(ours):
    source, graph = full(5), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), offloading(ours) as offload:
        saved = save(source.clone())
    graph.replay()
    assert restored(saved).eq(5).all() and not (ours and offload.stats())


@on_cuda()
def test_a_capture_is_no_part_of_a_step_that_outgrows_its_budget():
    offload, graph = offloading(True, budget=8 * KIB), torch.cuda.CUDAGraph()
    source = full(5)
    for _ in range(2):
        with offload:
            result = chain(1, KIB)
        result.backward()
    with torch.cuda.graph(graph), offload:
        saved = save(source.clone())
    with offload:
        result = chain(6, KIB)
    source.fill_(6)
    graph.replay()
    assert restored(saved).eq(6).all() and moved(offload) >= 4 * 4 * KIB
    result.backward()


@with_control()
@on_cuda()
def test_memory_is_not_reused_under_the_operation_that_saved_it_in_another_stream(ours):
    source, read, other = full(1), full(0), torch.cuda.Stream()
    with offloading(ours) as offload:
        with torch.cuda.stream(other):
            saved = save(source)
            other.synchronize()
            sim().set(f"hold:{other.cuda_stream}")
            read.copy_(source)
        del source
    if ours:
        offload.synchronize()
    _others = [full(9) for _ in range(4)]
    sim().set("release:all")
    other.synchronize()
    assert read.cpu().eq(1).all() and restored(saved).eq(1).all()
