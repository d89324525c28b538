"""Which driver serves PyTorch's ``npu`` and ``xpu`` devices, and how it gets their streams."""

import os
import types

import pytest

import support
import torch
from fresh import fresh
from support import MIB, simulator


@pytest.mark.parametrize(
    ("variables", "drivers"),
    [
        (simulator("npu", "xpu"), ["npu", None]),
        (simulator("npu", "cuda") | {"HOSTPIN_DRIVER": "cuda"}, ["cuda", "cuda"]),
        ({"HOSTPIN_NPU_LIBRARY": "none", "HOSTPIN_DRIVER": ""}, [None, None]),
    ],
)
@fresh()
def test_the_built_in_driver_is_used_if_it_knows_streams_and_no_other_is_named(variables, drivers):
    os.environ.update(variables)
    from hostpin.torch._devices import driver_for

    assert [driver_for("npu"), driver_for("xpu")] == drivers


@fresh(**simulator("npu"))
def test_a_fence_does_not_overtake_a_copy_that_torch_npu_has_only_queued():
    from hostpin.torch._devices import accelerator_of, borrow

    torch.utils.rename_privateuse1_backend("npu")
    sim, queued = support.Sim("npu"), []
    handle, memory = sim.framework("create_stream"), sim.framework("alloc_device", MIB)

    class Stream:
        """As torch_npu's does, it launches the queued copies when it is asked for its handle."""

        def __init__(self, **_):
            self.device = torch.device("npu", 0)

        @property
        def npu_stream(self):
            while queued:
                assert sim.framework("upload", memory, queued.pop(), MIB, handle) == 0
            return handle

    torch.npu = types.SimpleNamespace(Stream=Stream)
    plain = types.SimpleNamespace(
        device=Stream().device, stream_id=1, device_index=0, device_type=20
    )
    buffer = accelerator_of(plain.device).alloc(MIB)
    borrow(plain)
    sim.set(f"hold:{handle}")
    queued.append(buffer.address)
    borrow(plain).fence()
    assert (queued, sim["pending"]) == ([], 2)
    sim.set("release:all")
    assert sim.framework("synchronize", handle) == 0
