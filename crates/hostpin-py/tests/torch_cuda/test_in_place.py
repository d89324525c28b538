"""`cudaHostRegister` and its callers, after `install_in_place()`."""

import gc
import logging.handlers
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from rig import on_cuda, pinned, sim, with_control

import torch
from fresh import needs_install
from support import MIB, in_forked_child

stock_and_routed = with_control()


def cudart(ours=True):
    import hostpin.torch

    assert not ours or (hostpin.torch.install_in_place() and not torch.cuda.is_initialized())
    return torch.cuda.cudart()


def untouched(nbytes):
    return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)


def counted():
    import hostpin

    return hostpin.stats()["tags"].get("torch-in-place", 0)


@stock_and_routed
@on_cuda()
def test_each_call_gives_the_runtimes_own_status(ours):
    runtime, memory = cudart(ours), untouched(8 * MIB)
    start, register, unregister = (
        memory.data_ptr(),
        runtime.cudaHostRegister,
        runtime.cudaHostUnregister,
    )
    torch.cuda.check_error(register(start, 4 * MIB, 1))
    assert (counted(), sim()["nonresident_pages"] == 0) == (4 * MIB * ours, ours)
    assert memory.is_pinned()
    statuses = [
        register(start, 4 * MIB, 0),
        register(start + MIB, MIB, 0),
        register(start + 2 * MIB, 4 * MIB, 0),
        register(start + 6 * MIB, 0, 0),
        register(0, MIB, 0),
        register(mmap.PAGESIZE, mmap.PAGESIZE, 0),
        register(start + 6 * MIB, MIB, 64),
        unregister(start + 6 * MIB),
        unregister(start),
        unregister(start),
    ]
    assert [it.value for it in statuses] == [712, 712, 712, 1, 1, 1, 1, 713, 0, 713]
    assert all(isinstance(runtime.cudaGetErrorString(it), str) for it in statuses)
    assert (counted(), sim()["registrations"]) == (0, 0)
    with pytest.raises(TypeError):
        register("here", MIB, 0)


@pytest.mark.parametrize(
    ("settings", "fault", "status", "cause"),
    [
        ("budget:1MiB", "", 2, "budget"),
        ("pin:never", "", 801, "pin:never"),
        ("", "fail:register=out_of_memory", 2, "cuMemHostRegister"),
    ],
)
@on_cuda()
def test_memory_that_is_not_pinned_is_a_failure_and_one_warning(settings, fault, status, cause):
    import hostpin

    hostpin.configure(settings)
    runtime, memory, log = cudart(), untouched(4 * MIB), logging.handlers.BufferingHandler(9)
    logging.getLogger("hostpin").addHandler(log)
    sim().set(fault)
    assert int(runtime.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == status
    if torch.__version__ >= "2.9":
        from torch.cuda._pin_memory_utils import pin_memory

        with pytest.raises(RuntimeError, match=f"cudaError: {status}"):
            pin_memory(memory.data_ptr(), memory.nbytes)
    assert [cause in it.getMessage() for it in log.buffer] == [True]
    assert (counted(), sim()["registrations"], hostpin.stats()["pageable"]) == (0, 0, {})


@on_cuda()
def test_the_host_driver_cannot_stand_in_for_the_devices():
    os.environ["HOSTPIN_DRIVER"] = "host"
    runtime, memory = cudart(), untouched(MIB)
    assert int(runtime.cudaHostRegister(memory.data_ptr(), MIB, 0)) == 0
    assert memory.is_pinned()
    assert int(runtime.cudaHostUnregister(memory.data_ptr())) == 0


@on_cuda()
def test_without_a_driver_of_its_own_the_runtime_pins_as_it_did():
    import hostpin

    os.environ["HOSTPIN_CUDA_LIBRARY"] = "none"
    runtime, memory = cudart(), untouched(MIB)
    assert int(runtime.cudaHostRegister(memory.data_ptr(), MIB, 0)) == 0
    assert memory.is_pinned() and counted() == 0
    assert int(runtime.cudaHostUnregister(memory.data_ptr())) == 0
    hostpin.configure(pin="require")
    with pytest.raises(hostpin.UnavailableError, match="HOSTPIN_CUDA_LIBRARY"):
        runtime.cudaHostRegister(memory.data_ptr(), MIB, 0)


@on_cuda()
def test_what_was_registered_earlier_is_unregistered_by_the_runtime():
    import hostpin.torch

    runtime, memory = cudart(False), untouched(MIB)
    assert int(runtime.cudaHostRegister(memory.data_ptr(), MIB, 0)) == 0
    assert hostpin.torch.install_in_place()
    assert int(runtime.cudaHostRegister(memory.data_ptr(), MIB, 0)) == 712
    assert int(runtime.cudaHostUnregister(memory.data_ptr())) == 0
    assert not memory.is_pinned()


@needs_install
@on_cuda()
def test_a_pools_memory_is_not_the_callers_to_unregister():
    import hostpin.torch

    assert hostpin.torch.install()
    runtime, block = cudart(), pinned(4 * MIB)
    assert int(runtime.cudaHostUnregister(block.data_ptr())) == 713
    assert block.is_pinned()


@on_cuda("devices:2,abort_after_fork")
def test_unregistering_survives_a_failure_and_opens_no_other_device():
    runtime, memory = cudart(), untouched(MIB)
    torch.cuda.set_device(1)
    assert int(runtime.cudaHostRegister(memory.data_ptr(), MIB, 0)) == 0

    def in_a_worker():
        assert int(runtime.cudaHostUnregister(memory.data_ptr())) == 3

    assert in_forked_child(in_a_worker) == 0
    sim().set("fail:unregister@1=999")
    assert (int(runtime.cudaHostUnregister(memory.data_ptr())), counted()) == (999, MIB)
    with ThreadPoolExecutor() as thread:
        assert int(thread.submit(runtime.cudaHostUnregister, memory.data_ptr()).result()) == 0
    assert (counted(), sim().list("contexts")) == (0, ["1"])


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this PyTorch has no such stager")
@stock_and_routed
@pytest.mark.parametrize("shared", [False, True])
@on_cuda()
def test_the_checkpoint_stager_pins_and_unpins(ours, shared):
    from torch.distributed.checkpoint._state_dict_stager import StateDictStager

    cudart(ours)
    weights = torch.randn(MIB // 4), torch.randn(MIB // 2)
    stager = StateDictStager(pin_memory=True, share_memory=shared)
    state = {"weights": [it.cuda() for it in weights]}
    sim().set("clear_counts")
    staged = stager.stage(state)["weights"]
    assert all(map(torch.equal, staged, weights)) and all(it.is_pinned() for it in staged)
    assert (counted() >= 3 * MIB, sim()["registrations"], sim()["pageable_copies"]) == (ours, 2, 0)
    del stager, staged, state
    gc.collect()
    assert (counted(), sim()["registrations"]) == (0, 0)
