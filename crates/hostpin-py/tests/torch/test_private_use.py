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


def plug_in(uses_slot=True):
    """Registers the back end in stand_in.cpp. Gives its library and its stream's handle."""
    from hostpin.torch import _build

    sim, native = support.Sim("cuda"), _build.load(Path(__file__).with_name("stand_in.cpp"))
    stream = sim.framework("create_stream")
    native.start(ctypes.c_size_t(stream), sim._library.hostpin_sim_synchronize, uses_slot)
    module = types.ModuleType("standin")
    module.is_available = module.is_initialized = lambda: True
    module.device_count, module.current_device = (lambda: 1), (lambda: 0)
    # Without this, PyTorch 2.11 never counts the device as started, and so never waits for it.
    module._lazy_init = lambda: None
    torch.utils.rename_privateuse1_backend("standin")
    torch._register_device_module("standin", module)
    return native, stream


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


@fresh(simulated=True)
def test_a_back_end_that_would_ignore_install_is_reported():
    import hostpin.torch

    plug_in(uses_slot=False)
    with pytest.raises(hostpin.UnsupportedError, match="does not take its pinned memory"):
        hostpin.torch.install()


@fresh()
def test_a_device_with_no_driver_is_refused():
    import hostpin.torch

    plug_in()
    with pytest.raises(hostpin.UnsupportedError, match=r"standin devices.*HOSTPIN_DRIVER"):
        hostpin.torch.install()
