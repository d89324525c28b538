"""Tensors as models hold them: subclasses, and weights in a mapped file."""

import os
import tempfile
from pathlib import Path

import pytest
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import support
import torch
from fresh import fresh
from support import KIB, MIB

WEIGHT = 48 * MIB


class Quantized(torch.Tensor):
    """Bytes and a scale, which stand for floats. It does not say what it wraps."""

    @staticmethod
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, func, _types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda it: it.codes * it.scale, args), **(kwargs or {}))


class Flattened(Quantized):
    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner, _state, _size, _strides):
        return Flattened(**inner)


class Packed(torch.nn.Parameter):
    """As GGUF loaders make them: it holds packed bytes, and claims the unpacked shape."""

    __slots__ = ("format",)
    shape = property(lambda self: self.unpacked_shape)


class Labelled(torch.Tensor):
    pass


def in_use():
    import hostpin

    return sum(hostpin.stats()["tags"].values())


def quantized(kind=Flattened):
    return kind(torch.ones(64, KIB, dtype=torch.int8), torch.full((64, 1), 0.5))


@fresh(simulated=True)
def test_a_wrapper_keeps_its_class_and_only_its_payload_is_pinned():
    import hostpin.torch as ht

    weight = quantized()
    pinned = ht.pin(weight)
    assert type(pinned) is Flattened and in_use() == 64 * KIB + 64 * 4
    assert ht.is_pinned(pinned) and ht.is_pinned(pinned.scale) and not ht.is_pinned(weight)
    assert torch.equal(pinned + 0, weight + 0)
    ht.register(weight.codes)
    assert not ht.is_pinned(weight)
    assert ht.register(weight) is weight and ht.is_pinned(weight)
    ht.unregister(weight)
    assert not ht.is_pinned(weight.codes) and not ht.is_pinned(weight.scale)


@fresh()
def test_pytorchs_own_wrappers_nest_and_carry_gradients():
    import hostpin.torch as ht

    pairs = [TwoTensor(torch.full((8,), value), torch.full((8,), value)) for value in (1.0, 2.0)]
    weight = TwoTensor(*pairs).requires_grad_()
    pinned = ht.pin(weight)
    assert type(pinned.b) is TwoTensor and ht.is_pinned(pinned.b.a) and pinned.b.a.eq(2).all()
    (pinned * pinned).sum().backward()
    assert weight.grad.a.a.eq(2).all() and weight.grad.b.a.eq(4).all()


@fresh()
def test_a_plain_subclass_keeps_its_class_and_its_attributes():
    import hostpin.torch as ht

    weight = Packed(torch.arange(200, dtype=torch.uint8), requires_grad=False)
    weight.format, weight.unpacked_shape = "q4", (20, 20)
    pinned = ht.pin(weight)
    assert (type(pinned), pinned.format, pinned.shape) == (Packed, "q4", (20, 20))
    assert torch.equal(pinned, weight) and ht.is_pinned(pinned) and in_use() == 200
    assert ht.is_pinned(ht.register(weight))


@fresh(simulated=True, HOSTPIN_CONF="pin:require")
def test_a_wrapper_that_cannot_be_pinned_whole_is_refused_and_left_alone():
    import hostpin
    import hostpin.torch as ht

    for call in (ht.pin, ht.register, ht.unregister):
        with pytest.raises(hostpin.InvalidInputError, match=r"Quantized.*__tensor_flatten__"):
            call(quantized(Quantized))
    assert not ht.is_pinned(quantized(Quantized))
    weight, sim = quantized(), support.Sim("cuda")
    sim.set("fail:register@2=999")
    with pytest.raises(hostpin.DriverError):
        ht.register(weight)
    assert sim["registrations"] == in_use() == 0


@fresh()
def test_a_host_tensor_mixes_with_other_subclasses_as_a_plain_one_does():
    import hostpin.torch as ht

    for other in (torch.ones(64, KIB).as_subclass(Labelled), quantized()):
        for use in (torch.add, lambda a, b: b * a, torch.Tensor.copy_, lambda *all: torch.cat(all)):
            ours, plain = ht.pin(torch.full((64, KIB), 3.0)), torch.full((64, KIB), 3.0)
            got, wanted = use(ours, other), use(plain, other)
            assert torch.equal(got, wanted) and torch.equal(ours, plain)
            assert type(got) is type(wanted) or got is ours


def mapped_weight():
    """A weight that is on a disk, and not yet in this process's memory."""
    with tempfile.NamedTemporaryFile(dir=support.TARGET) as file:
        torch.save(torch.ones(WEIGHT, dtype=torch.uint8), file.name)
        os.fsync(file.fileno())
        return torch.load(file.name, mmap=True)


def growth(work):
    """What `work` gives, and how far it raises anonymous memory, and all memory at its peak."""
    Path("/proc/self/clear_refs").write_text("5")
    anonymous, resident = map(support.status_bytes, ("RssAnon", "VmRSS"))
    made = work()
    now = [support.status_bytes(field) for field in ("RssAnon", "VmHWM")]
    return made, (now[0] - anonymous) / WEIGHT, (now[1] - resident) / WEIGHT


@fresh()
def test_locking_a_mapped_weight_copies_nothing_and_leaves_it_writable():
    import hostpin
    import hostpin.torch as ht

    weight = mapped_weight()
    _, anonymous, _ = growth(lambda: ht.register(weight))
    if not ht.is_pinned(weight):
        assert hostpin.Accelerator.auto().pin_limit() < 2 * WEIGHT
        return
    assert anonymous < 0.1
    device = hostpin.Accelerator.auto()
    stream, zeros = device.stream(), device.alloc_device(KIB)
    stream.upload(bytes(KIB), zeros)
    stream.download(zeros, weight[:KIB].numpy()).wait()
    assert not weight[:KIB].any() and weight[KIB:].all()


@fresh(simulated=True)
def test_a_pinned_copy_of_a_mapped_weight_takes_its_place_in_memory():
    import hostpin.torch as ht

    weight = mapped_weight()
    weight[5] = 7
    pinned, _, peak = growth(lambda: ht.pin(weight))
    assert peak < 1.6
    assert torch.equal(pinned, weight) and weight[5] == 7


@fresh(simulated=True, HOSTPIN_CONF="pin:require")
def test_the_copies_that_a_vendors_pin_makes_are_checked_first_and_made_only_once():
    import hostpin
    import hostpin.torch as ht

    weight, sim = mapped_weight(), support.Sim("cuda")
    assert weight.all()
    with tempfile.TemporaryDirectory() as root:
        meminfo = Path(root, "proc/meminfo")
        meminfo.parent.mkdir()

        def leave_available(nbytes):
            meminfo.write_text(f"MemTotal: 99999999 kB\nMemAvailable: {nbytes // KIB} kB\n")

        leave_available(WEIGHT // 2)
        hostpin.configure(sysroot=root)
        with pytest.raises(hostpin.OutOfMemoryError, match="available"):
            ht.register(weight)
        assert sim["calls:register"] == 0
        leave_available(2 * WEIGHT)
        assert 0.9 < growth(lambda: ht.register(weight))[1] < 1.1
        ht.unregister(weight)
        leave_available(WEIGHT // 2)
        assert ht.is_pinned(ht.register(weight)) and weight.all()


@fresh(simulated=True)
@pytest.mark.parametrize("can_only_read", [0, 1])
def test_a_device_that_cannot_pin_for_reading_gets_its_copies_from_hostpin(can_only_read):
    import hostpin

    support.Sim("cuda").set(f"attribute:read_only_register={can_only_read}")
    gpu, weight = hostpin.Accelerator.auto(), mapped_weight()
    _, anonymous, _ = growth(lambda: gpu.register(weight.numpy(), read_only=True))
    assert round(anonymous) == 1 - can_only_read
