"""Memory stays while a copy or a fence needs it, whoever made those, and goes afterwards."""

import gc

import numpy as np
import pytest

import hostpin
from hostpin import Accelerator
from support import KIB, MIB, Sim, in_forked_child, isolated, keep_until_through_capsule

ENDS = {
    "the region": lambda gpu, region: region,
    "a view": lambda gpu, region: region.view(),
    "a memoryview": lambda gpu, region: memoryview(region),
    "a DLPack tensor": lambda gpu, region: np.from_dlpack(region),
    "a region inside it": lambda gpu, region: gpu.register(region),
    "its address": lambda gpu, region: gpu.borrow_host(region.address, region.nbytes),
}


@pytest.mark.parametrize("end", ENDS)
@isolated("cuda")
def test_a_region_closes_exactly_when_its_copy_has_ended(end):
    gpu, sim = Accelerator.auto(), Sim("cuda")
    stream, on_device = gpu.stream(), gpu.alloc_device(MIB)
    for keeps_the_transfer in False, True:
        with gpu.region(MIB) as region:
            sim.set("hold:all")
            transfers = [stream.upload(ENDS[end](gpu, region), on_device)]
            if not keeps_the_transfer:
                transfers.clear()
            with pytest.raises(hostpin.InUseError):
                region.close()
            sim.set("release:all")
            stream.synchronize()
        assert sim["registrations"] == 0


MEMORIES = {
    "buffer": lambda gpu: gpu.alloc(MIB),
    "region": lambda gpu: gpu.region(MIB),
    "registered": lambda gpu: gpu.register(bytearray(MIB)),
    "unified": lambda gpu: gpu.alloc_unified(MIB),
}


@pytest.mark.parametrize("kind", MEMORIES)
@pytest.mark.parametrize("use", ["a copy", "a fence from native code"])
@isolated("cuda")
def test_dropped_memory_stays_pinned_exactly_as_long_as_it_is_used(kind, use):
    gpu, sim, passed = Accelerator.auto(), Sim("cuda"), []
    stream, memory = gpu.stream(), MEMORIES[kind](gpu)
    inside = memory.address + MIB // 2
    sim.set("hold:all")
    if use == "a copy":
        stream.upload(memory.view(KIB, offset=MIB // 2), gpu.alloc_device(KIB))
    else:
        keep_until_through_capsule(inside, lambda: len(passed))
    del memory
    hostpin.trim()
    assert sim[f"pinned:{inside}"] == 1
    sim.set("release:all")
    stream.synchronize()
    passed.append(True)
    hostpin.trim()
    assert sim[f"pinned:{inside}"] == 0


@pytest.mark.parametrize("policy", ["require", "never"])
@isolated("cuda")
def test_a_region_keeps_the_memory_that_it_lies_in(policy):
    gpu, grows = Accelerator.auto(), bytearray(MIB)
    region = gpu.register(gpu.alloc(MIB, policy=policy).view(KIB, offset=KIB), policy=policy)
    other = gpu.alloc(MIB, policy=policy)
    assert not other.address <= region.address < other.address + MIB
    with (
        gpu.register(gpu.register(grows, policy=policy).view(KIB), policy=policy),
        pytest.raises(BufferError),
    ):
        hostpin.trim()
        grows.clear()
    hostpin.trim()
    grows.clear()


@pytest.mark.parametrize("kind", ["buffer", "region", "registered", "in a freed buffer"])
@isolated("cuda")
def test_registrations_of_one_memory_do_not_keep_each_other(kind):
    gpu = Accelerator.auto()
    memory = MEMORIES[kind](gpu) if kind in MEMORIES else gpu.register(gpu.alloc(MIB))
    # A record that kept each of its siblings' holds would need 2 ** 40 of them.
    for region in [gpu.register(memory) for _ in range(40)]:
        region.close()


@isolated()
def test_a_region_whose_copy_was_waited_for_lets_its_owner_go_when_it_is_dropped():
    gpu, owner = Accelerator.auto(), bytearray(KIB)
    region = gpu.register(owner)
    copy = gpu.stream().upload(region, gpu.alloc_device(KIB))
    copy.wait()
    del region, copy
    owner.clear()


@isolated()
def test_a_forked_childs_collection_asks_no_fence():
    buffer, asked = Accelerator.auto().alloc(KIB), []
    buffer.keep_until(lambda: asked.append(1))

    def collect():
        asked.clear()
        gc.collect()
        assert not asked

    assert in_forked_child(collect) == 0


@isolated()
def test_a_fence_that_closes_a_region_in_use_is_asked_once():
    gpu, asked = Accelerator.auto(), []
    region, buffer = gpu.region(KIB), gpu.alloc(KIB)
    view = region.view()

    def fence():
        asked.append(view)
        with pytest.raises(hostpin.InUseError):
            region.close()
        return True

    buffer.keep_until(fence)
    gc.collect()
    assert len(asked) == 1
