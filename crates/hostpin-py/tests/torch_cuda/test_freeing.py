"""What is safe with PyTorch's own pinned tensors is safe with each kind of hostpin's.

Every test runs first on PyTorch's own, as its control.
"""

import importlib.metadata
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from packaging.version import Version
from rig import on_cuda, on_device, pinned, sim, stalled

import support
import torch
from fresh import needs_install
from support import KIB, MIB

HAS_DEEPSPEED = any(importlib.metadata.distributions(name="deepspeed"))
DEEPSPEED = Version(importlib.metadata.version("deepspeed") if HAS_DEEPSPEED else "0")
needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="DeepSpeed is not installed")
needs_graphs = pytest.mark.skipif(
    torch.__version__ < "2.11", reason="this PyTorch keeps nothing for a graph"
)
# Freeing this much is not put off until more has gathered.
LARGE = 65 * MIB
KINDS = [
    "stock",
    "empty",
    "register",
    "shared",
    pytest.param("installed", marks=needs_install),
    pytest.param("empty, installed", marks=needs_install),
    pytest.param("deepspeed", marks=needs_deepspeed),
]
every_kind = pytest.mark.parametrize("kind", KINDS)


def maker(kind):
    """A function that gives a pinned tensor of some bytes, all with one value."""
    import hostpin.torch as ht

    if kind == "deepspeed":
        # Importing DeepSpeed 0.18 fails if it sees a device and finds no CUDA toolkit.
        with mock.patch("torch.cuda.is_available", return_value=False):
            from deepspeed.accelerator import get_accelerator

        import hostpin.deepspeed

        hostpin.deepspeed.install()
    assert "installed" not in kind or ht.install()

    def make(nbytes, value=0xEE):
        if kind.startswith("empty"):
            return ht.empty(nbytes, dtype=torch.uint8).fill_(value)
        if kind in ("stock", "installed"):
            return pinned(nbytes, value)
        source = torch.full((nbytes,), value, dtype=torch.uint8)
        if kind == "deepspeed":
            return get_accelerator().pin_memory(source)
        return ht.register(source.share_memory_() if kind == "shared" else source)

    return make


def on_a_new_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def all_is_given_back():
    import hostpin

    def is_clean():
        torch._C._host_emptyCache()
        hostpin.trim()
        return sim()["registered_bytes"] == sim()["host_bytes"] == 0

    support.wait_until(is_clean)


def as_a_parameter(host):
    parameter = torch.nn.Parameter(torch.empty(0), requires_grad=False)
    parameter.data = host
    return parameter


ALIASES = [
    as_a_parameter,
    lambda host: host.as_subclass(torch.Tensor)[KIB:],
    lambda host: torch.empty(0, dtype=host.dtype).set_(host.untyped_storage()),
]


@every_kind
@on_cuda(DS_ACCELERATOR="cuda")
def test_memory_outlasts_a_copy_through_any_alias(kind):
    make = maker(kind)
    for alias in ALIASES:
        with stalled() as stream:
            with torch.cuda.stream(stream):
                copy = alias(make(MIB, 1)).to("cuda", non_blocking=True)
            others = [make(MIB) for _ in range(4)]
        assert copy.cpu().eq(1).all()
        del others
    all_is_given_back()


@every_kind
@on_cuda("devices:2", DS_ACCELERATOR="cuda")
def test_memory_outlasts_a_copy_to_another_device(kind):
    make = maker(kind)
    host = make(LARGE, 1)
    with torch.cuda.device(1), stalled() as stream:
        with torch.cuda.stream(stream):
            copy = as_a_parameter(host)[:MIB].to("cuda:1", non_blocking=True)
        with torch.cuda.device(0):
            del host
            other = make(LARGE)
    assert copy.cpu().eq(1).all()
    del other
    all_is_given_back()


@needs_graphs
@every_kind
@on_cuda(DS_ACCELERATOR="cuda")
def test_a_graph_keeps_the_memory_that_was_pinned_for_it(kind):
    import hostpin

    make, graph, to = maker(kind), torch.cuda.CUDAGraph(), on_device(2, MIB)
    with torch.cuda.graph(graph):
        to[0].copy_(make(MIB, 1), non_blocking=True)
        freed_later = make(LARGE, 2)
        to[1].copy_(as_a_parameter(freed_later)[:MIB], non_blocking=True)
    del freed_later
    hostpin.trim()
    others = [make(LARGE), make(MIB), make(MIB)]
    graph.replay()
    assert [row.unique().tolist() for row in to.cpu()] == [[1], [2]]
    del graph, others
    # Older versions of PyTorch never give such a block back.
    if kind != "stock":
        all_is_given_back()


@needs_graphs
@every_kind
@on_cuda(DS_ACCELERATOR="cuda")
def test_a_graph_keeps_memory_that_only_its_kernels_may_read(kind):
    make, graph, to = maker(kind), torch.cuda.CUDAGraph(), on_device(KIB)
    with torch.cuda.graph(graph):
        to.fill_(1)
        host = make(MIB)
    address = host.data_ptr()
    del host
    assert address not in [other.data_ptr() for other in [make(MIB) for _ in range(4)]]


@on_cuda()
def test_a_trim_during_a_wait_does_not_put_off_later_waits():
    import hostpin

    torch.cuda.init()
    make = maker("empty")
    with stalled() as stream:
        with torch.cuda.stream(stream):
            on_device(KIB).fill_(1)
        make(LARGE)
        hostpin.trim()
    all_is_given_back()
    sim().set("clear_counts")
    make(LARGE)
    support.wait_until(lambda: sim()["calls:cuCtxSynchronize"] == 1)


@needs_graphs
@every_kind
@on_cuda(DS_ACCELERATOR="cuda")
def test_freeing_on_another_thread_leaves_a_capture_alone(kind):
    make, graph, to = maker(kind), torch.cuda.CUDAGraph(), on_device(2, KIB)
    held = [make(LARGE)]
    to[1].fill_(3)
    with torch.cuda.graph(graph):
        to[0].copy_(to[1])
        on_a_new_thread(held.clear)
    # The graph never had the memory, and so does not keep it.
    all_is_given_back()
    graph.replay()
    assert to.cpu().eq(3).all()


@needs_graphs
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "stock"])
@on_cuda("devices:2", DS_ACCELERATOR="cuda")
def test_a_helper_thread_makes_no_context_on_device_0(kind):
    torch.cuda.set_device(1)
    make, graph, to = maker(kind), torch.cuda.CUDAGraph(), on_device(MIB)
    held = [on_a_new_thread(lambda: make(LARGE, 4))]
    assert to.copy_(held[0][:MIB], non_blocking=True).cpu().eq(4).all()
    on_a_new_thread(held.clear)
    assert sim().list("contexts") == ["1"]
    with torch.cuda.graph(graph):
        to.copy_(make(MIB), non_blocking=True)
        on_a_new_thread(lambda: make(KIB).sum())
    del graph
    on_a_new_thread(all_is_given_back)
    assert sim().list("contexts") == ["1"]


@pytest.mark.parametrize("kind", ["empty", pytest.param("deepspeed", marks=needs_deepspeed)])
@on_cuda(HOSTPIN_CONF="budget:3MiB,pin:require", DS_ACCELERATOR="cuda")
def test_freed_memory_is_found_in_a_shortage_and_otherwise_costs_few_waits(kind):
    make, to = maker(kind), on_device(2 * MIB)
    for value in range(4):
        assert to.copy_(make(2 * MIB, value), non_blocking=True).cpu().eq(value).all()
    sim().set("clear_counts")
    for _ in range(200):
        make(64)
    assert sim()["calls:cuCtxSynchronize"] <= 2


@pytest.mark.skipif(Version("0.19.6") > DEEPSPEED, reason="DeepSpeed's native back end is not here")
@on_cuda("devices:2,copy_delay:100ms", DS_ACCELERATOR="cuda")
def test_deepspeeds_own_memory_is_unregistered_only_after_every_devices_copies():
    from deepspeed.accelerator import get_accelerator

    import hostpin.deepspeed

    hostpin.deepspeed.install("registration")
    host = torch.ones(MIB, dtype=torch.uint8)
    assert get_accelerator().register_host_memory(host.data_ptr(), MIB)
    copy = host.to("cuda:1", non_blocking=True)
    get_accelerator().unregister_host_memory(host.data_ptr())
    host.zero_()
    assert copy.cpu().eq(1).all()


@on_cuda("fail:cuCtxSynchronize@1=999")
def test_memory_is_kept_while_the_device_cannot_be_waited_for():
    import hostpin

    torch.cuda.init()
    maker("empty")(MIB)
    hostpin.trim()
    assert sim()["injected"] == 1
    support.wait_until(lambda: hostpin.trim() or sim()["registered_bytes"] == 0)
    assert sim()["calls:cuCtxSynchronize"] == 2


@on_cuda()
def test_the_memory_of_a_capped_pool_is_reused():
    import hostpin
    import hostpin.torch as ht

    torch.cuda.init()
    gpu = hostpin.Accelerator.open("cuda")
    for pool in (gpu.new_pool(max_pinned=MIB, policy="require"), gpu.region(MIB).new_pool()):
        assert len({ht.empty(MIB, dtype=torch.uint8, pool=pool).data_ptr() for _ in range(3)}) == 1


@pytest.mark.parametrize("move", ["share_memory_", "resize_"])
@on_cuda()
def test_a_registered_storage_that_moves_takes_its_registration_with_it(move):
    import hostpin.torch as ht

    tensor = ht.register(torch.ones(MIB))
    with stalled() as stream:
        with torch.cuda.stream(stream):
            copy = tensor.to("cuda", non_blocking=True)
        if move == "share_memory_":
            tensor.share_memory_()
        elif tensor.untyped_storage().resizable():
            tensor.resize_(2 * MIB)
        else:
            tensor.set_(torch.ones(MIB))
        others = [torch.zeros(MIB) for _ in range(4)]
    support.wait_until(lambda: sim()["registrations"] == 0)
    assert copy.cpu().eq(1).all() and tensor[:MIB].eq(1).all()
    assert not any(map(ht.is_pinned, [tensor, *others]))
    ht.unregister(ht.register(tensor))
    assert sim()["registrations"] == 0


@on_cuda()
def test_unregistering_gives_the_storage_back_and_is_refused_during_a_capture():
    import hostpin
    import hostpin.torch as ht

    tensor, graph, to = ht.register(torch.ones(KIB)), torch.cuda.CUDAGraph(), on_device(2, KIB)
    with torch.cuda.graph(graph):
        to[0].copy_(to[1])
        with pytest.raises(hostpin.InUseError, match="graph is being captured"):
            on_a_new_thread(lambda: ht.unregister(tensor))
    assert ht.is_pinned(tensor)
    ht.unregister(tensor)
    assert tensor.resize_(2 * KIB)[:KIB].eq(1).all() and sim()["registrations"] == 0


@needs_install
@on_cuda(HOSTPIN_CONF="reserve:8MiB")
def test_entering_a_graph_gives_back_only_the_default_pools_idle_memory_above_its_reserve():
    import hostpin.torch

    assert hostpin.torch.install()
    pinned(16 * MIB)
    other, to = hostpin.Accelerator.open("cuda").new_pool(), on_device(2, KIB)
    other.alloc(4 * MIB)
    assert sim()["registered_bytes"] == 28 * MIB
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        to[0].copy_(to[1])
    assert sim()["registered_bytes"] == 12 * MIB
    hostpin.trim()
    assert sim()["registered_bytes"] == 0
