"""The pinning methods of DeepSpeed's accelerator, in both modes."""

import copy
import gc
import os
import resource
import signal
import types

import pytest
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.runtime.superoffload.superoffload_utils import _allocate_worker_grad_buffer
from deepspeed.utils import pin_memory_tracker
from torch._subclasses.fake_tensor import FakeTensorMode

import hostpin
import torch
from hostpin.deepspeed import install, uninstall
from support import MIB, VENDORS, Sim, in_forked_child, limit_memlock, simulator, wait_until

BOTH_MODES = pytest.mark.parametrize("mode", ["allocator", "registration"])


class SimulatedDevice(CPU_Accelerator):
    """Stands for an accelerator with streams, whose copies the tests run on a simulator."""

    def __init__(self, name="cuda", index=0):
        super().__init__()
        self.called, self.index, self.on_synchronize = name, index, lambda: None

    def device_name(self, device_index=None):
        return self.called

    def current_device(self):
        return self.index

    def is_synchronized_device(self):
        return False

    def synchronize(self, device_index=None):
        self.on_synchronize()


def held():
    gc.collect()
    return hostpin.stats()["tags"].get("deepspeed", 0)


def awaiting():
    return sum(pool["awaiting_fences"]["current"] for pool in hostpin.stats()["pools"])


@pytest.fixture(autouse=True)
def stock(monkeypatch):
    for name, value in (simulator(*VENDORS) | {"HOSTPIN_SIM": "devices:2"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("DS_PIN_MEMORY_BACKEND", raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    detected = get_accelerator()
    set_accelerator(CPU_Accelerator())
    yield get_accelerator()
    assert held() == 0
    uninstall()
    set_accelerator(detected)
    hostpin.trim()


@pytest.fixture
def mode():
    return "allocator"


@pytest.fixture
def accelerator(stock, mode, request):
    if mode == "registration":
        request.getfixturevalue("native_op")
    install(mode)
    return get_accelerator()


@pytest.fixture
def sim(stock, monkeypatch):
    """Puts the CUDA simulator under `accelerator`, which must come after it."""
    monkeypatch.setenv("HOSTPIN_DRIVER", "cuda")
    hostpin.Accelerator.open("cuda")
    sim = Sim("cuda")
    sim.set("clear_counts")
    yield sim
    sim.set("clear_faults")
    assert sim["violations"] == 0


@BOTH_MODES
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool])
def test_pinning_keeps_values_and_shape(accelerator, dtype):
    source = torch.arange(24).reshape(2, 3, 4).to(dtype).permute(2, 0, 1)
    pinned = accelerator.pin_memory(source)
    assert torch.equal(pinned, source)
    assert (pinned.dtype, pinned.is_contiguous(), pinned.ds_pinned) == (dtype, True, True)
    assert (accelerator.is_pinned(pinned), accelerator.is_pinned(source)) == (True, False)
    assert hostpin.Accelerator.open("host").query(pinned.data_ptr()).is_pinned


@BOTH_MODES
def test_views_and_foreign_aliases_count_as_pinned(accelerator):
    pinned = accelerator.pin_memory(torch.ones(8, 8))
    for view in pinned[3], pinned[:, 2:], torch.from_numpy(pinned.numpy()[5:]):
        assert not hasattr(view, "ds_pinned")
        assert accelerator.is_pinned(view)


@BOTH_MODES
def test_the_two_flags_choose_the_contents_and_the_shape(accelerator):
    source = torch.arange(6.0).reshape(2, 3)
    assert accelerator.pin_memory(source, make_copy=False).shape == (2, 3)
    assert accelerator.pin_memory(source, make_copy=False, match_shape=False).shape == (6,)
    assert accelerator.pin_memory(source, match_shape=False).tolist() == [0, 1, 2, 3, 4, 5]


def test_scratch_tensors_are_pinned_and_counted_by_deepspeed(accelerator):
    before, template = pin_memory_tracker._tracker._bytes, torch.empty(4, 5, device="meta")
    scratch = [
        accelerator.pin_empty(4, 5, dtype=torch.half),
        accelerator.pin_empty(template.shape, dtype=torch.half),
        accelerator.pin_empty_like(template, dtype=torch.half),
        accelerator.pin_memory(template.half(), make_copy=False),
    ]
    assert {(it.shape, it.dtype, it.device.type) for it in scratch} == {((4, 5), torch.half, "cpu")}
    assert held() == pin_memory_tracker._tracker._bytes - before == 4 * 40
    assert all(accelerator.is_pinned(it) and accelerator.unpin_memory(it) for it in scratch)
    with pytest.raises(ValueError, match="cpu"):
        accelerator.pin_empty(4, dtype=torch.half, device="cuda")
    with pytest.raises(ValueError, match="negative"):
        accelerator.pin_empty(-4, -5, dtype=torch.half)


def test_scalars_empty_tensors_and_whole_pages(sim, accelerator):
    empty = accelerator.pin_memory(torch.empty(0, 3))
    assert (empty.shape, accelerator.is_pinned(empty), sim["calls:register"]) == ((0, 3), True, 0)
    assert accelerator.unpin_memory(empty) is False
    scalar = accelerator.pin_memory(torch.tensor(2.5))
    assert (scalar.shape, scalar.item(), accelerator.is_pinned(scalar)) == ((), 2.5, True)
    assert accelerator.pin_empty(5000, dtype=torch.uint8).data_ptr() % 4096 == 0


@BOTH_MODES
def test_after_unpinning_neither_tensor_nor_view_is_pinned(accelerator):
    pinned = accelerator.pin_memory(torch.ones(64))
    view = pinned[8:]
    assert (accelerator.unpin_memory(view), accelerator.is_pinned(view)) == (False, True)
    assert accelerator.unpin_memory(torch.ones(64)) is False
    assert accelerator.unpin_memory(pinned) is True
    assert not (accelerator.is_pinned(pinned) or accelerator.is_pinned(view))
    assert accelerator.unpin_memory(pinned) is False


@pytest.mark.parametrize("alias", [lambda it: it[4:], lambda it: it.data, lambda it: it.numpy()])
def test_any_alias_keeps_the_memory_even_after_an_unpin(accelerator, alias):
    pinned = accelerator.pin_memory(torch.full((64,), 7.0))
    kept = alias(pinned)
    accelerator.unpin_memory(pinned)
    del pinned
    assert held() == 256
    accelerator.pin_memory(torch.zeros(64))
    assert (kept == 7).all()


@BOTH_MODES
def test_collection_releases_the_memory(sim, accelerator):
    pinned = accelerator.pin_memory(torch.ones(1024))
    address, view = pinned.data_ptr(), pinned[1:]
    del pinned
    assert (held(), view.sum(), sim[f"pinned:{address}"]) == (4096, 1023, 1)
    del view
    assert held() == 0
    hostpin.trim()
    assert sim[f"pinned:{address}"] == 0


def test_unpinned_memory_is_given_back_without_a_trim(sim, accelerator):
    pinned = accelerator.pin_empty(MIB, dtype=torch.uint8)
    accelerator.unpin_memory(pinned)
    del pinned
    wait_until(lambda: sim["registrations"] == 0)


@BOTH_MODES
def test_unpinning_finds_the_original_after_data_is_rebound(accelerator):
    pinned, other = (accelerator.pin_memory(torch.ones(64)) for _ in range(2))
    original = pinned.data
    pinned.data = other
    assert accelerator.unpin_memory(pinned) is True
    assert (accelerator.is_pinned(original), accelerator.is_pinned(other)) == (False, True)


def test_a_tensor_that_inherited_the_tag_is_not_mistaken_for_the_original(accelerator):
    pinned = accelerator.pin_memory(torch.ones(64))
    clone = copy.deepcopy(pinned)
    assert (accelerator.is_pinned(clone), accelerator.unpin_memory(clone)) == (False, False)
    assert accelerator.is_pinned(pinned)
    pinned.data = torch.ones(64)
    assert (accelerator.is_pinned(pinned), held()) == (False, 0)


def test_tensors_without_memory_are_not_pinned(accelerator):
    with FakeTensorMode():
        fake = torch.ones(4)
    for tensor in fake, torch.ones(4, device="meta"):
        assert accelerator.pin_memory(tensor) is tensor
        assert (accelerator.is_pinned(tensor), accelerator.unpin_memory(tensor)) == (False, False)


@pytest.mark.parametrize("pin", [True, False])
def test_superoffloads_gradient_buffer_is_pinned_on_request(accelerator, pin):
    buffer = _allocate_worker_grad_buffer(100, pin)
    assert (accelerator.is_pinned(buffer), held()) == (pin, 400 * pin)


def test_a_refused_pin_is_pageable_and_says_so(sim, accelerator):
    sim.set("fail:register=999,fail:host_alloc=999")
    tensor = accelerator.pin_memory(torch.ones(64))
    assert (tensor.sum(), accelerator.is_pinned(tensor)) == (64, False)
    del tensor
    hostpin.trim()
    assert sim["calls:unregister"] == 0


def test_a_slab_that_cannot_be_unregistered_is_kept_until_a_retry(sim, accelerator):
    accelerator.pin_empty(MIB, dtype=torch.uint8)
    sim.set("fail:unregister=999")
    hostpin.trim()
    assert hostpin.stats()["drivers"]["cuda"]["stuck_bytes"] == sim["registered_bytes"] > 0
    sim.set("clear_faults")
    hostpin.trim()
    assert sim["registrations"] == 0


@pytest.mark.parametrize("mode", ["registration"])
class TestRegistration:
    def test_the_driver_gets_base_and_length_and_one_unregister(self, sim, accelerator):
        pinned = accelerator.pin_memory(torch.ones(1250))
        address, length, *_ = sim.list("registrations")[0].split()
        assert (int(address, 0), int(length)) == (pinned.data_ptr(), 5000)
        assert [accelerator.unpin_memory(pinned) for _ in range(2)] == [True, False]
        assert (sim["calls:register"], sim["calls:unregister"], sim["registrations"]) == (1, 1, 0)

    def test_deepspeeds_switch_is_obeyed(self, sim, accelerator, monkeypatch):
        monkeypatch.setenv("DS_PIN_MEMORY_REGISTER_DEVICE", "off")
        assert accelerator.unpin_memory(accelerator.pin_memory(torch.ones(64)))
        assert sim["calls:register"] == sim["calls:unregister"] == 0
        monkeypatch.setenv("DS_PIN_MEMORY_REGISTER_DEVICE", "perhaps")
        with pytest.raises(ValueError, match="REGISTER_DEVICE"):
            accelerator.pin_memory(torch.ones(64))

    def test_a_failed_registration_is_never_unregistered(self, sim, accelerator):
        sim.set("fail:register=999")
        pinned = accelerator.pin_memory(torch.ones(64))
        assert (pinned.sum(), held()) == (64, 0)
        assert accelerator.unpin_memory(pinned)
        assert sim["calls:unregister"] == 0 < sim["calls:register"]

    def test_a_failed_unregistration_keeps_everything_for_a_retry(self, sim, accelerator):
        pinned = accelerator.pin_memory(torch.ones(64))
        sim.set("fail:unregister@1=999")
        with pytest.raises(hostpin.DriverError):
            accelerator.unpin_memory(pinned)
        assert (accelerator.is_pinned(pinned), pinned.sum(), sim["registrations"]) == (True, 64, 1)
        assert accelerator.unpin_memory(pinned)
        assert sim["registrations"] == 0


@BOTH_MODES
def test_a_freed_tensor_is_not_reused_while_a_copy_reads_it(sim, mode, native_op):
    device = SimulatedDevice()
    stream, target = sim.framework("create_stream"), sim.framework("alloc_device", 4096)
    device.on_synchronize = lambda: (sim.set("release:all"), sim.framework("synchronize", stream))
    set_accelerator(device)
    install(mode)
    pinned = get_accelerator().pin_memory(torch.full((1024,), 7.0))
    sim.set("hold:all")
    assert sim.framework("upload", target, pinned.data_ptr(), 4096, stream) == 0
    del pinned
    other = get_accelerator().pin_memory(torch.zeros(1024))
    device.synchronize()
    arrived = torch.empty(1024)
    assert sim.framework("read_device", arrived.data_ptr(), target, 4096) == 0
    assert (arrived == 7).all()
    get_accelerator().unpin_memory(other)


def test_freed_tensors_share_a_wait_which_never_falls_in_a_capture(sim, monkeypatch):
    device, waits = SimulatedDevice(), []
    device.on_synchronize = lambda: waits.append(True)
    set_accelerator(device)
    install()
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        for _ in range(300):
            get_accelerator().pin_empty(16, dtype=torch.uint8)
    assert waits == [] and awaiting() >= 300 * 16
    get_accelerator().pin_empty(16, dtype=torch.uint8)
    wait_until(lambda: awaiting() == 0)
    assert len(waits) == 1


@pytest.mark.parametrize(
    ("name", "supa", "hip", "driver"),
    [
        ("cuda", None, None, "cuda"),
        ("cuda", False, "6.4", "rocm"),
        ("cuda", True, None, "supa"),
        ("supa", True, None, "supa"),
        ("npu", None, None, "npu"),
    ],
)
def test_the_device_is_deepspeeds_at_the_time_of_the_pin(monkeypatch, name, supa, hip, driver):
    if supa is not None:
        plugin = types.SimpleNamespace(is_available=lambda: supa)
        monkeypatch.setattr(torch, "supa", plugin, raising=False)
    monkeypatch.setattr(torch.version, "hip", hip)
    device = SimulatedDevice(name)
    set_accelerator(device)
    install()
    device.index = 1
    pinned = get_accelerator().pin_memory(torch.ones(4))
    assert Sim(driver)[f"pinned:{pinned.data_ptr()}"] == 1
    pools = hostpin.stats()["pools"]
    assert [pool["device"] for pool in pools if pool["requested"]["current"]] == [f"{driver}:1"]
    get_accelerator().unpin_memory(pinned)


@BOTH_MODES
def test_an_xpu_is_found_by_its_uuid_and_only_registers(monkeypatch, request, mode):
    # PyTorch's device 0 is the simulator's device 1, and the simulator lacks its device 1.
    uuids = ["01020304-0506-0708-090a-0b0c0d0e0f10", "ffffffff-0506-0708-090a-0b0c0d0e0f10"]
    facts = [types.SimpleNamespace(uuid=uuid) for uuid in uuids]
    monkeypatch.setattr(torch.xpu, "get_device_properties", facts.__getitem__)
    monkeypatch.setattr(torch.xpu, "is_current_stream_capturing", lambda: False, raising=False)
    if mode == "registration":
        request.getfixturevalue("native_op")
    device = SimulatedDevice("xpu")
    set_accelerator(device)
    install(mode)
    # This ends within a page, and Level Zero takes only whole pages.
    pinned = get_accelerator().pin_memory(torch.ones(1500))
    sim = Sim("xpu")
    assert get_accelerator().is_pinned(pinned)
    assert sim[f"pinned:{pinned.data_ptr()}"] == sim[f"pinned:{pinned[-1:].data_ptr()}"] == 1
    assert {line.split()[-1] for line in sim.list("registrations")} == {"1"}
    get_accelerator().unpin_memory(pinned)
    device.index = 1
    with pytest.raises(hostpin.UnavailableError, match=uuids[1]):
        get_accelerator()._hostpin_devices.current()
    assert sim["violations"] == 0


def test_install_refuses_with_the_reason_and_changes_nothing(stock, monkeypatch):
    with pytest.raises(hostpin.InvalidInputError, match="allocator or registration"):
        install("fast")
    monkeypatch.setenv("DS_PIN_MEMORY_BACKEND", "torch")
    with pytest.raises(hostpin.InvalidSettingError, match="native"):
        install("registration")
    assert get_accelerator() is stock
    set_accelerator(SimulatedDevice("hpu"))
    with pytest.raises(hostpin.UnknownDriverError, match="hpu"):
        install()


def test_metaxs_pytorch_needs_its_own_driver_although_it_says_cuda(monkeypatch):
    monkeypatch.setattr(torch.version, "maca", "3.8.1.0", raising=False)
    set_accelerator(SimulatedDevice("cuda"))
    with pytest.raises(hostpin.UnknownDriverError, match="no driver is called maca"):
        install()


def test_installing_again_and_uninstalling_keep_earlier_tensors(stock):
    install()
    pinned = get_accelerator().pin_memory(torch.ones(4))
    install("registration")
    install()
    assert isinstance(get_accelerator(), type(stock))
    assert get_accelerator().is_pinned(pinned)
    uninstall()
    assert get_accelerator() is stock
    assert (pinned.sum(), os.environ.get("DS_PIN_MEMORY_BACKEND")) == (4, None)


@pytest.mark.parametrize("options", [{}, {"wipe_on_fork": True}, {"wipe_on_fork": False}], ids=str)
def test_a_forked_worker_reads_asks_and_drops_without_calling_the_driver(sim, options):
    install(**options)
    tensors = [get_accelerator().pin_memory(torch.ones(64)), torch.ones(4)]
    sim.set("abort_after_fork")

    def worker():
        assert not any(get_accelerator().is_pinned(tensor) for tensor in tensors)
        assert tensors[0][0] == (0 if options.get("wipe_on_fork") else 1)
        tensors.clear()

    assert in_forked_child(worker) == 0
    assert tensors[0].sum() == 64
    tensors.clear()


@pytest.mark.parametrize(("wipe_on_fork", "seen"), [(None, 2), (False, 1), (True, 0)])
def test_a_child_shares_the_pages_unless_a_snapshot_or_zeros_are_asked_for(sim, wipe_on_fork, seen):
    install(wipe_on_fork=wipe_on_fork)
    tensor, (written, tell) = get_accelerator().pin_memory(torch.ones(64)), os.pipe()
    child = os.fork()
    if child == 0:
        os.read(written, 1)
        os._exit(int(tensor[0]))
    tensor[0] = 2
    os.write(tell, b"!")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == seen
    os.close(written), os.close(tell)


def test_deepspeeds_native_back_end_aborts_beyond_the_memlock_limit(native_op, monkeypatch):
    """This is the failure that the mode `allocator` spares its users."""
    monkeypatch.setenv("DS_PIN_MEMORY_BACKEND", "native")

    def pin_too_much():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGABRT, signal.SIG_DFL)
        limit_memlock(8 * MIB)
        get_accelerator().pin_empty(16 * MIB, dtype=torch.uint8)

    assert in_forked_child(pin_too_much) == -signal.SIGABRT


def test_the_mode_registration_says_when_it_does_nothing(monkeypatch, caplog):
    monkeypatch.setenv("_HOSTPIN_WARNED", "")
    monkeypatch.setenv("HOSTPIN_DRIVER", "host")
    monkeypatch.setenv("DS_PIN_MEMORY_REGISTER_DEVICE", "off")
    install("registration")
    tensor = torch.ones(1024)
    get_accelerator().register_host_memory(tensor.data_ptr(), tensor.nbytes)
    get_accelerator().unregister_host_memory(tensor.data_ptr())
    assert "REGISTER_DEVICE is off" in caplog.text and "adds nothing" in caplog.text
