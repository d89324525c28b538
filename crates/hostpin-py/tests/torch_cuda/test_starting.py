"""What install() does before anything is pinned, and what is left at exit."""

import pytest
import simulated
from rig import install_if, on_cuda, pinned, served, sim, stock_and_installed

import support
import torch
from fresh import needs_install
from support import KIB, MIB


@stock_and_installed
@on_cuda()
def test_a_child_forked_after_install_can_use_the_device(ours):
    install_if(ours)
    assert sim()["calls:*"] == 0 and not torch.cuda.is_initialized()

    def use():
        source = pinned(MIB, 7)
        assert source.to("cuda", non_blocking=True).cpu().eq(7).all()
        assert source.is_pinned() and served() == ours * MIB

    assert support.in_forked_child(use) == 0
    use()


@on_cuda()
def test_asking_pytorch_for_a_device_does_spoil_a_fork():
    assert torch.cuda.is_available()
    assert support.in_forked_child(lambda: torch.empty(1, device="cuda")) == 1


@needs_install
@on_cuda()
def test_where_the_management_library_counts_devices_nothing_is_forked():
    import hostpin.torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda._raw_device_count_nvml", lambda: 1)
        patch.delattr("os.fork")
        assert hostpin.torch.install(placeholder=True) and sim()["calls:*"] == 0
    assert pinned(KIB).is_pinned() and sim()["registrations"] == 1


@stock_and_installed
@pytest.mark.parametrize("starter", ["pytorch", "hostpin"])
@on_cuda()
def test_it_may_come_after_the_driver_has_started(ours, starter):
    import hostpin

    assert torch.cuda.is_available() if starter == "pytorch" else hostpin.Accelerator.open("cuda")
    install_if(ours)
    block = pinned(KIB)
    assert block.is_pinned() and served() == ours * KIB


@needs_install
@on_cuda("devices:0")
def test_a_driver_with_no_device_is_no_accelerator():
    import hostpin.torch

    assert not hostpin.torch.install()
    assert hostpin.torch.install(placeholder=True)
    assert pinned(KIB).is_pinned() and support.status_bytes("VmLck") > 0


@needs_install
@on_cuda()
def test_it_is_too_late_while_pytorchs_own_blocks_are_in_use():
    import hostpin.torch

    early = pinned(KIB)
    with pytest.raises(hostpin.InUseError, match="too late, with 1 of its blocks"):
        hostpin.torch.install()
    late = pinned(KIB)
    assert served() == 0
    del early, late
    assert hostpin.torch.install() and hostpin.torch.install()
    assert sim()["host_allocations"] == 0 and pinned(KIB).is_pinned()


def test_the_interpreter_exits_quietly_while_freed_memory_waits_for_the_device():
    script = """
import torch, hostpin.torch as ht
kept = [ht.empty(1 << 18), ht.register(torch.ones(1 << 18))]
torch.kept = kept + [tensor.to("cuda", non_blocking=True) for tensor in kept]
ht.register(torch.ones(1 << 18)).to("cuda", non_blocking=True)
"""
    settings = {"HOSTPIN_SIM": "abort_after_exit,report_leaks:0,copy_delay:200ms"}
    done = support.run_python("-c", script, env=simulated.variables() | settings)
    assert (done.returncode, done.stderr) == (0, "")


@stock_and_installed
def test_the_interpreter_exits_quietly_with_tensors_and_threads_alive(ours):
    script = f"""
import torch, hostpin.torch as ht
kept = [ht.empty(1 << 18), ht.register(torch.ones(1 << 18))] if {ours} and ht.install() else []
kept.append(torch.ones(1 << 18).pin_memory())
torch.kept = kept + [tensor.to("cuda", non_blocking=True) for tensor in kept]
# One batch, since PyTorch's pinning thread complains if its worker ends during a handover.
loader = iter(torch.utils.data.DataLoader(torch.ones(1, 8), pin_memory=True, num_workers=1))
assert next(loader).is_pinned()
"""
    settings = {"HOSTPIN_SIM": "abort_after_exit,report_leaks:0"}
    done = support.run_python("-c", script, env=simulated.variables() | settings)
    assert (done.returncode, done.stderr) == (0, "")
