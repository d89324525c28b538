"""The real LMCache's allocators, through the plugin."""

import importlib.metadata
import logging.handlers
import os
import sys
import types
from pathlib import Path

import pytest
from rig import on_cuda, sim

import torch
from support import MIB, Sim, simulator, status_bytes, wait_until

named = on_cuda(LMCACHE_DEVICE_BACKEND="hostpin")
every_device = pytest.mark.parametrize("device", ["cpu", "supa", "cuda"])


def start(device):
    """Imports LMCache on such a device. Gives a function that counts the bytes really pinned."""
    if device != "cuda":
        sim().set("fail:init=100")
        os.environ["HOSTPIN_DRIVER"] = "host" if device == "cpu" else ""
    if device == "supa":
        # Biren's torch_br cannot be installed. This is the part of it that the allocators call.
        os.environ["HOSTPIN_SUPA_LIBRARY"] = simulator("supa")["HOSTPIN_SUPA_LIBRARY"]
        calls = {"is_available": True, "current_device": 0, "device_count": 1, "synchronize": None}
        torch.supa = types.SimpleNamespace(**{k: lambda v=v: v for k, v in calls.items()})
    import lmcache

    assert lmcache.torch_device_type == device
    assert device != "cuda" or "lmcache.cuda_ops" in sys.modules
    if device == "cpu":
        return lambda: status_bytes("VmLck")
    return lambda: Sim(device)["registered_bytes"]


def counted():
    import hostpin

    return hostpin.stats()["tags"].get("lmcache", 0)


def warnings():
    log = logging.handlers.BufferingHandler(99)
    logging.getLogger("hostpin").addHandler(log)
    return lambda: [it.getMessage() for it in log.buffer]


def store_and_return(allocator, device, count):
    """Each object's bytes go to the device and back into another object, with no staging."""
    from lmcache.v1.memory_management import MemoryFormat

    import hostpin

    shape, fmt = torch.Size([2, 4, 256, 1024]), MemoryFormat.KV_2LTD
    objects = [allocator.allocate(shape, torch.float16, fmt) for _ in range(2 * count)]
    gpu = hostpin.Accelerator.open("host" if device == "cpu" else device)
    stream, there = gpu.stream(), gpu.alloc_device(4 * MIB)
    for stored, returned in zip(objects[:count], objects[count:], strict=True):
        data = torch.randn(shape).half()
        stored.tensor.copy_(data)
        stream.upload(stored.tensor.numpy(), there)
        stream.download(there, returned.tensor.numpy()).wait()
        assert torch.equal(returned.tensor, data)
    assert device == "cpu" or Sim(device)["pageable_copies"] == 0
    assert hostpin.stats()["tags"] == {"lmcache": counted()}
    allocator.batched_free(objects)
    assert allocator.memcheck()


@every_device
@named
def test_the_cpu_cache_stores_and_returns_data(device):
    pinned = start(device)
    from lmcache.v1.memory_allocators.mixed_memory_allocator import MixedMemoryAllocator
    from lmcache.v1.system_detection import NUMAMapping

    name, numa = f"/hostpin-test-{os.getpid()}", NUMAMapping({0: 0})
    ways = [{}, {"shm_name": name}, {"numa_mapping": numa}]
    for options in [*ways, {"use_hugepages": True}, {"use_hugepages": True, "numa_mapping": numa}]:
        allocator = MixedMemoryAllocator(16 * MIB, **options)
        assert counted() == pinned() == 16 * MIB
        if device != "cpu":
            Sim(device).set("clear_counts")
        store_and_return(allocator, device, 2)
        allocator.close()
        assert counted() == pinned() == 0
    assert not Path(f"/dev/shm{name}").exists()


@every_device
@named
def test_the_lazy_allocator_grows_and_stores_and_returns_data(device):
    pinned = start(device)
    from lmcache.v1.memory_allocators.lazy_memory_allocator import LazyMemoryAllocator

    allocator = LazyMemoryAllocator(64 * MIB, 192 * MIB)
    wait_until(lambda: allocator.get_address_manager().get_heap_size() == 192 * MIB)
    assert counted() == pinned() == 192 * MIB
    if device != "cpu":
        Sim(device).set("clear_counts")
    store_and_return(allocator, device, 24)
    allocator.close()
    assert counted() == pinned() == 0


@pytest.mark.parametrize("device", ["cpu", "supa"])
@on_cuda()
def test_without_the_plugin_these_devices_cannot_pin(device):
    start(device)
    from lmcache.v1.memory_allocators.lazy_memory_allocator import LazyMemoryAllocator

    with pytest.raises(RuntimeError, match="does not support memory pinning"):
        LazyMemoryAllocator(64 * MIB, 64 * MIB)


@on_cuda()
def test_it_does_nothing_unless_it_is_named():
    start("cuda")
    from lmcache.v1.memory_allocators.mixed_memory_allocator import MixedMemoryAllocator
    from lmcache.v1.platform import _DEVICE_REGISTRY, current_device_spec

    import hostpin

    assert "hostpin" in _DEVICE_REGISTRY and current_device_spec.backend_name == "cuda"
    allocator = MixedMemoryAllocator(MIB)
    assert sim()["host_allocations"] == 1 and "hostpin.torch" not in sys.modules
    assert (hostpin.stats()["drivers"], "node_budget_share" in hostpin.config()) == ({}, False)
    allocator.close()


@pytest.mark.parametrize(("theirs", "share"), [("", "75%"), ("node_budget:none", None)])
@named
def test_the_nodes_budget_is_a_default(theirs, share):
    os.environ["HOSTPIN_CONF"] = theirs
    start("cuda")
    import hostpin

    assert hostpin.config().get("node_budget_share") == share


@pytest.mark.parametrize("device", ["supa", "cuda"])
@named
def test_beyond_the_budget_nothing_pageable_is_called_pinned(device):
    os.environ["HOSTPIN_CONF"] = "budget:1MiB"
    pinned, said = start(device), warnings()
    from lmcache import device_ops
    from lmcache.v1.platform import current_device_spec

    import hostpin

    memory, name = torch.empty(4 * MIB, dtype=torch.uint8), f"/hostpin-test-{os.getpid()}"
    assert not current_device_spec.pin_memory(memory.data_ptr(), memory.nbytes, 2)
    assert not current_device_spec.unpin_memory(memory.data_ptr())
    assert ["budget" in it for it in said()] == [True]
    if device == "cuda":
        with pytest.raises(hostpin.OverBudgetError):
            device_ops.alloc_shm_pinned_ptr(4 * MIB, name)
    else:
        # LMCache's own calls fall back to pageable memory on this device too.
        device_ops.free_shm_pinned_ptr(device_ops.alloc_shm_pinned_ptr(4 * MIB, name))
        assert "Using pageable memory" in said()[1]
    assert (counted(), pinned(), Path(f"/dev/shm{name}").exists()) == (0, 0, False)


@named
def test_named_memory_replaces_a_stale_segment_and_reaches_other_users():
    start("cuda")
    from lmcache.v1.memory_allocators.mixed_memory_allocator import MixedMemoryAllocator

    name = f"hostpin-test-{os.getpid()}"
    Path("/dev/shm", name).write_bytes(b"stale")
    allocator = MixedMemoryAllocator(MIB, shm_name=name)
    assert not allocator.buffer.any()
    allocator.buffer[:3] = torch.tensor([1, 2, 3])
    assert Path("/dev/shm", name).read_bytes() == b"\1\2\3".ljust(MIB, b"\0")
    allocator.close()


@on_cuda("devices:2", LMCACHE_DEVICE_BACKEND="hostpin")
def test_the_lazy_allocators_thread_opens_no_other_device():
    start("cuda")
    from lmcache.v1.memory_allocators.lazy_memory_allocator import LazyMemoryAllocator

    torch.cuda.set_device(1)
    allocator = LazyMemoryAllocator(64 * MIB, 128 * MIB)
    wait_until(lambda: counted() == 128 * MIB)
    allocator.close()
    assert sim().list("contexts") == ["1"]


@named
def test_it_declines_when_the_driver_cannot_start():
    os.environ["HOSTPIN_CUDA_LIBRARY"] = "none"
    pinned, said = start("cuda"), warnings()
    from lmcache.v1.memory_allocators.mixed_memory_allocator import MixedMemoryAllocator
    from lmcache.v1.platform import current_device_spec

    allocator, memory = MixedMemoryAllocator(MIB), torch.empty(MIB, dtype=torch.uint8)
    assert current_device_spec.pin_memory(memory.data_ptr(), MIB, 0) and memory.is_pinned()
    assert current_device_spec.unpin_memory(memory.data_ptr())
    assert (sim()["host_allocations"], counted()) == (1, 0)
    assert ["cannot serve LMCache" in it for it in said()] == [True]
    allocator.close()
    assert pinned() == 0


def import_edited(old, new, version):
    """Imports LMCache with one edit to its allocation calls, and another version."""
    from importlib.machinery import SourceFileLoader

    def edited(loader, name):
        if name != "lmcache.v1.platform.base.device_ops":
            return get_code(loader, name)
        source = loader.get_source(name)
        assert old in source
        return compile(source.replace(old, new), loader.path, "exec")

    get_code, SourceFileLoader.get_code = SourceFileLoader.get_code, edited
    real = importlib.metadata.version
    importlib.metadata.version = lambda name: version if name == "lmcache" else real(name)
    start("cuda")


@named
def test_it_declines_when_a_call_has_changed():
    said = warnings()
    import_edited("free_pinned_ptr(self, ptr)", "free_pinned_ptr(self, ptr, stream=0)", "9.0.0")
    from lmcache.v1.memory_allocators.mixed_memory_allocator import MixedMemoryAllocator

    (warning,) = said()
    assert "LMCache 9.0.0" in warning and "free_pinned_ptr takes (ptr, stream)" in warning
    allocator = MixedMemoryAllocator(MIB)
    assert (sim()["host_allocations"], counted()) == (1, 0)
    allocator.close()


@named
def test_it_serves_another_version_with_the_same_calls_and_says_so():
    said = warnings()
    import_edited("", "", "9.0.0")
    from lmcache import device_ops

    address = device_ops.alloc_pinned_ptr(MIB, 0)
    assert counted() == MIB and ["this is 9.0.0" in it for it in said()] == [True]
    device_ops.free_pinned_ptr(address)
