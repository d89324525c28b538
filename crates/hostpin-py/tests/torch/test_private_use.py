"""hostpin under a vendor's plugin, which takes PyTorch's PrivateUse1 slot."""

import ctypes
import types
from pathlib import Path

import pytest

import support
import torch
from fresh import fresh, needs_install
from support import MIB

pytestmark = needs_install


def plug_in(name="standin", vendor="cuda"):
    """Registers the back end in stand_in.cpp. Gives its library and its stream's handle."""
    from hostpin.torch import _build

    sim, native = support.Sim(vendor), _build.load(Path(__file__).with_name("stand_in.cpp"))
    stream = sim.framework("create_stream")
    native.start(ctypes.c_void_p(sim._library._handle), ctypes.c_size_t(stream), name == "supa")
    module = types.ModuleType(name)
    module.is_available = module.is_initialized = lambda: True
    module.device_count, module.current_device = (lambda: 1), (lambda: 0)
    # Without this, PyTorch 2.11 never counts the device as started, and so never waits for it.
    module._lazy_init = lambda: None
    torch.utils.rename_privateuse1_backend(name)
    torch._register_device_module(name, module)
    return native, stream


def plug_in_as_biren():
    """Gives the simulator. Only the plugin's own class of streams tells their handles."""
    sim = support.Sim("supa")
    plug_in("supa", "supa")

    class Stream(torch.Stream):
        supa_stream = property(lambda self: self.stream_id)

        def __new__(cls, device=None, **known):
            if not known:
                known = {"stream_id": sim.framework("create_stream"), "device_index": 0}
                known["device_type"] = torch.accelerator.current_stream().device_type
            return super().__new__(cls, **known)

    # The plugin also poses as CUDA.
    torch.supa.Stream = torch.cuda.Stream = Stream
    torch.cuda.is_available = torch.supa.is_available
    with pytest.raises(RuntimeError, match="native handle"):
        torch.accelerator.current_stream().native_handle  # noqa: B018
    return sim


def on_biren(settings=""):
    variables = support.simulator("supa", "cuda")
    return fresh(**variables, HOSTPIN_SIM=f"report_leaks:0,{settings}".rstrip(","))


@pytest.mark.parametrize("way", ["install", "empty", "register"])
@fresh(simulated=True, HOSTPIN_SIM="copy_delay:100ms")
def test_memory_outlasts_a_copy_in_the_back_ends_stream(way):
    import hostpin.torch as ht

    (native, stream), sim = plug_in(), support.Sim("cuda")
    make, record = {
        "install": (
            lambda: ht.install() and torch.empty(MIB, dtype=torch.uint8, pin_memory=True),
            lambda tensor: native.record_event(ctypes.c_void_p(tensor.data_ptr())),
        ),
        "empty": (lambda: ht.empty(MIB, dtype=torch.uint8), ht.record_stream),
        "register": (lambda: ht.register(torch.empty(MIB, dtype=torch.uint8)), id),
    }[way]
    source, to = make().fill_(1), sim.framework("alloc_device", MIB)
    # A registration ends by waiting for the device, so there only the delay can be used.
    if way != "register":
        sim.set(f"hold:{stream}")
    assert sim.framework("upload", to, source.data_ptr(), MIB, stream) == 0
    record(source)
    del source
    others = [make().fill_(2) for _ in range(8)]
    sim.set("release:all")
    assert sim.framework("synchronize", stream) == 0
    assert sim.framework("read_device", others[0].data_ptr(), to, MIB) == 0
    assert others[0].eq(1).all() and sim["pageable_copies"] == 0


@pytest.mark.parametrize("way", ["pin", "register"])
@on_biren("copy_delay:100ms")
def test_memory_outlasts_a_copy_under_birens_plugin(way):
    import hostpin.torch

    sim, make = plug_in_as_biren(), getattr(hostpin.torch, way)
    source = make(torch.ones(MIB))
    # Opening the device has made small copies of its own.
    pageable = sim["pageable_copies"]
    on_device = source.to("supa", non_blocking=True)
    del source
    others = [make(torch.zeros(MIB)) for _ in range(4)]
    assert others[0].copy_(on_device).eq(1).all() and hostpin.torch.is_pinned(others[0])
    assert sim["registered_bytes"] > 0 and sim["pageable_copies"] == pageable
    assert sim.list("violations") == [] and support.Sim("cuda")["registrations"] == 0


class Save(torch.autograd.Function):
    @staticmethod
    def forward(context, leaf, value):
        context.save_for_backward(torch.full((MIB,), value).to("supa"))
        return leaf.clone()


@pytest.mark.parametrize("budget", [None, 8 * MIB])
@on_biren("copy_delay:5ms")
def test_activations_are_offloaded_under_birens_plugin(budget):
    from hostpin.torch import offload_activations

    sim = plug_in_as_biren()
    with offload_activations(budget=budget) as offload:
        results = [Save.apply(torch.ones(1, requires_grad=True), float(at)) for at in range(4)]
    for value in reversed(range(4)):
        assert results[-1].grad_fn.saved_tensors[0].cpu().eq(value).all()
        results.pop()
    assert offload.own_stats()["supa:0"]["prefetches"]["count"] == (3 if budget else 4)
    assert sim["registered_bytes"] > 0 and sim.list("violations") == []


@on_biren()
def test_install_says_that_birens_plugin_would_ignore_it_and_changes_nothing():
    import hostpin.torch

    plug_in_as_biren()
    with pytest.raises(hostpin.UnsupportedError, match="does not take its pinned memory"):
        hostpin.torch.install()
    torch.empty(MIB, pin_memory=True)
    assert "torch" not in hostpin.stats()["tags"]
    assert hostpin.torch.is_pinned(hostpin.torch.empty(MIB))


@fresh()
def test_a_device_with_no_driver_is_refused():
    import hostpin.torch

    plug_in()
    with pytest.raises(hostpin.UnsupportedError, match=r"standin devices.*HOSTPIN_DRIVER"):
        hostpin.torch.install()
