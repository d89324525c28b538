"""empty, pin and register under CUDA's streams. The control is PyTorch's own pinned tensor."""

import pytest
from rig import on_cuda, on_device, sim, stalled, with_control

import support
import torch
from support import KIB, MIB

COUNT = 256 * KIB


def filled(ours, value):
    import hostpin.torch as ht

    return (ht.empty(COUNT) if ours else torch.empty(COUNT, pin_memory=True)).fill_(value)


def through_a_parameter(host, to):
    import hostpin.torch as ht

    parameter = torch.nn.Parameter(torch.empty(0))
    parameter.data = host
    to.copy_(parameter.detach(), non_blocking=True)
    if isinstance(host, ht.HostTensor):
        ht.record_stream(parameter, torch.accelerator.current_stream())
    return to


COPIES = {
    "to": lambda host, to: host.to("cuda", non_blocking=True),
    "slice": lambda host, to: host[1026:-5].cuda(non_blocking=True),
    "data": lambda host, to: host.data.view(-1, 2).to("cuda", non_blocking=True),
    "copy_": lambda host, to: to.copy_(host, non_blocking=True),
    "foreach": lambda host, to: (torch._foreach_copy_([to], [host], True), to)[1],
    "record_stream": through_a_parameter,
}


@with_control()
@on_cuda(CXX="no-such-compiler")
def test_a_freed_tensor_is_not_reused_while_a_stream_reads_it(ours):
    import hostpin

    for name, start in COPIES.items():
        host, to = filled(ours, 1), on_device(COUNT, dtype=torch.float32)
        assert host.is_pinned()
        with stalled() as stream:
            with torch.cuda.stream(stream):
                copy = start(host, to)
            del host
            others = [filled(ours, 9) for _ in range(16)]
        assert copy.cpu().eq(1).all(), name
        del others
    assert sim()["pageable_copies"] == len(COPIES) and not any(hostpin.stats()["tags"].values())


@with_control()
@on_cuda()
def test_a_freed_tensor_is_not_reused_while_a_stream_writes_it(ours):
    import hostpin.torch as ht

    source = torch.ones(COUNT, device="cuda")
    assert (ht.pin(source) if ours else source.cpu()).eq(1).all()
    with stalled() as stream:
        with torch.cuda.stream(stream):
            filled(ours, 0).copy_(source, non_blocking=True)
        others = [filled(ours, 9) for _ in range(4)]
    assert all(other.eq(9).all() for other in others)


@with_control()
@on_cuda("copy_delay:100ms")
def test_a_registered_tensor_outlasts_the_copy_that_reads_it(ours):
    import hostpin.torch as ht

    for place in (torch.Tensor.contiguous, torch.Tensor.share_memory_):
        source = (ht.register if ours else torch.Tensor.pin_memory)(place(torch.ones(MIB)))
        with torch.cuda.stream(torch.cuda.Stream()):
            copy = source.to("cuda", non_blocking=True)
        assert source.is_pinned() and ht.is_pinned(source)
        del source
        torch.cuda.synchronize()
        assert copy.cpu().eq(1).all()
    support.wait_until(lambda: sim()["registrations"] == 0)


@with_control()
@pytest.mark.parametrize("device", [0, 1])
@on_cuda("devices:2")
def test_the_default_device_is_pytorchs(ours, device):
    torch.cuda.set_device(device)
    assert filled(ours, 3).to("cuda", non_blocking=True).cpu().eq(3).all()
    assert sim().list("contexts") == [str(device)]
