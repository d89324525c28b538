"""Python's collector frees cycles through hostpin's objects, and never what is still in use."""

import ctypes
import gc
import mmap
import threading
import weakref

import numpy as np
import pytest

import hostpin
from hostpin import Accelerator
from hostpin.offload import Engine
from support import KIB, Sim, in_forked_child, isolated, keep_until_through_capsule, wait_until

SIZE = 64 * KIB


class Owner(bytearray):
    """Bytes that can refer to hostpin's objects."""

    def __init__(self, sim):
        super().__init__(b"\7" * SIZE)
        self.address = np.frombuffer(self, "u1").ctypes.data
        self.on_device = sim.framework("alloc_device", SIZE)

    def ignore(self, *_arguments):
        return True


def borrowed(gpu, owner):
    return gpu.borrow_device(owner.on_device, SIZE, owner)


def after_the_stream(gpu, start):
    stream = gpu.stream()
    started = start(stream)
    stream.synchronize()
    return started


def closed(region):
    memoryview(region)
    region.close()
    return region


def copied(gpu, region):
    after_the_stream(gpu, lambda stream: stream.upload(region, gpu.alloc_device(SIZE)))
    return region


def fenced(memory, fence):
    memory.keep_until(fence)
    return memory


def offloaded(gpu, owner):
    ticket = Engine(gpu).offload(borrowed(gpu, owner), gpu.stream())
    wait_until(lambda: Sim("cuda")["pending"] == 0)
    return ticket


def brought_back(gpu, owner):
    stream = gpu.stream()
    ticket = Engine(gpu).offload(gpu.alloc_device(SIZE), stream)
    ticket.wait()
    ticket.prefetch(stream, lambda nbytes: borrowed(gpu, owner))
    ticket.wait()
    return ticket


# Each gives something that refers to the owner, and that the owner then refers to.
LASTING = {
    "a region": lambda gpu, it: gpu.register(it),
    "a region by address": lambda gpu, it: gpu.register_region(it.address, SIZE, it),
    "a region of a memoryview": lambda gpu, it: gpu.register(memoryview(it)),
    "a closed region": lambda gpu, it: closed(gpu.register(it)),
    "a region that was copied": lambda gpu, it: copied(gpu, gpu.register(it)),
    "views": lambda gpu, it: [(view := gpu.register(it).view()), view.view(), view.view(8)],
    "an export": lambda gpu, it: memoryview(gpu.register(it)),
    "a view's export": lambda gpu, it: memoryview(gpu.register(it).view()),
    "device memory": borrowed,
    "a borrowed host": lambda gpu, it: gpu.borrow_host(it.address, SIZE, it),
    "a borrowed stream": lambda gpu, it: gpu.borrow_stream(0, it),
    "a ticket that stays": lambda gpu, it: Engine(gpu, min_bytes="1MiB").offload(
        borrowed(gpu, it), gpu.stream()
    ),
    "a ticket that came back": brought_back,
}
# These refer to the owner only for work that has ended.
ENDED = {
    "a region with progress": lambda gpu, it: gpu.region(SIZE, progress=it.ignore),
    "a transfer": lambda gpu, it: after_the_stream(gpu, lambda s: s.upload(it, borrowed(gpu, it))),
    "a ticket that left": offloaded,
    "a buffer's fence": lambda gpu, it: fenced(gpu.alloc(SIZE), it.ignore),
    "a region's fence": lambda gpu, it: fenced(gpu.register(it), it.ignore),
}


@isolated("cuda")
def test_one_collection_frees_a_cycle_and_none_harms_it_while_it_is_reachable():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    gc.freeze()
    for name, cycle in (LASTING | ENDED).items():
        owner = Owner(sim)
        owner.link = cycle(gpu, owner)
        alive, address = weakref.ref(owner), owner.address
        reachable = owner.link if name in LASTING else owner
        del owner
        gc.collect()
        assert hasattr(alive(), "link"), name
        del reachable
        gc.collect()
        assert (alive(), sim[f"pinned:{address}"]) == (None, 0), name


def hold_a_copy(gpu, start):
    stream, sim = gpu.stream(), Sim("cuda")
    sim.set("hold:all")
    start(stream)
    return lambda: (sim.set("release:all"), wait_until(lambda: sim["pending"] == 0))


def hold_a_fence(give):
    passed = []
    give(lambda: len(passed))
    return lambda: passed.append(True)


def keep(owner, link):
    owner.more = link


# Each starts a use of the owner's bytes, and gives the function that ends it.
USES = {
    "a copy of the region": lambda gpu, it: hold_a_copy(
        gpu, lambda s: s.upload(it.region, gpu.alloc_device(SIZE))
    ),
    "a copy by address": lambda gpu, it: hold_a_copy(
        gpu, lambda s: s.upload(gpu.borrow_host(it.address, SIZE), gpu.alloc_device(SIZE))
    ),
    "a transfer in the cycle": lambda gpu, it: hold_a_copy(
        gpu, lambda s: keep(it, s.upload(gpu.alloc(SIZE), borrowed(gpu, it)))
    ),
    "a ticket in the cycle": lambda gpu, it: hold_a_copy(
        gpu, lambda s: keep(it, Engine(gpu).offload(borrowed(gpu, it), s))
    ),
    "a fence": lambda gpu, it: hold_a_fence(it.region.keep_until),
    "a fence from native code": lambda gpu, it: hold_a_fence(
        lambda fence: keep_until_through_capsule(it.address, fence)
    ),
    "a sharer": lambda gpu, it: gpu.register_region(it.address + KIB, KIB, None).close,
    "a region inside it": lambda gpu, it: gpu.register(it.region.view(KIB)).close,
    "a DLPack tensor": lambda gpu, it: [np.from_dlpack(it.region)].clear,
    "an array": lambda gpu, it: [np.frombuffer(it.region.view(), "u1")].clear,
}


@isolated("cuda")
def test_an_owner_outlives_every_use_of_its_bytes():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    gc.freeze()
    for name, use in USES.items():
        owner = Owner(sim)
        owner.region = gpu.register(owner)
        end_the_use, alive, address = use(gpu, owner), weakref.ref(owner), owner.address
        del owner
        gc.collect()
        assert alive() is not None and alive().region.is_pinned, name
        end_the_use()
        gc.collect()
        assert (alive(), sim[f"pinned:{address}"]) == (None, 0), name


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
@isolated()
def test_a_region_is_unpinned_before_its_owners_finaliser_unmaps_it(vendor):
    gpu, sim, seen = Accelerator.auto(), Sim(vendor), []

    class Mapped:
        def __init__(self):
            self.pages = mmap.mmap(-1, SIZE)
            self.address = np.frombuffer(self.pages, "u1").ctypes.data
            self.region = gpu.register_region(self.address, SIZE, self)

        def __del__(self):
            seen.append(sim[f"pinned:{self.address}"])
            self.pages.close()

    Mapped()
    gc.collect()
    assert seen == [0]


@isolated("cuda")
def test_an_owner_is_not_cleared_under_a_use_that_its_finaliser_starts():
    gpu, sim, tensors = Accelerator.auto(), Sim("cuda"), []

    class Saves(Owner):
        def __del__(self):
            tensors.append(np.from_dlpack(self.region))

    owner = Saves(sim)
    owner.region, owner.mark = gpu.register(owner), "whole"
    del owner
    gc.collect()
    assert [it.mark for it in gc.get_objects() if isinstance(it, Saves)] == ["whole"]
    assert (tensors.pop() == 7).all()
    gc.collect()
    assert not any(isinstance(it, Saves) for it in gc.get_objects())


@isolated("cuda")
def test_an_owner_is_not_cleared_if_the_driver_will_not_unpin_it():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    owner = Owner(sim)
    owner.region = gpu.register(owner)
    del owner
    sim.set("fail:unregister@1=999")
    gc.collect()
    (owner,) = (it for it in gc.get_objects() if isinstance(it, Owner))
    assert owner.region.is_pinned
    owner.region.close()


@isolated("cuda")
def test_a_regions_answer_stands_for_a_whole_collection():
    gpu, answers = Accelerator.auto(), []
    owner = Owner(Sim("cuda"))
    region = gpu.register(owner)

    def ask():
        answers.append(any(it is owner for it in gc.get_referents(region)))

    # Native code needs no GIL to give a fence, so it may do that between two passes.
    def fence_between_two_questions(phase, _info):
        if phase == "start":
            ask()
            keep_until_through_capsule(owner.address, lambda: len(answers) > 3)
            ask()

    gc.disable()
    gc.callbacks.append(fence_between_two_questions)
    gc.collect()
    gc.collect()
    gc.callbacks.pop()
    assert answers == [True, True, False, False]


@isolated()
def test_a_live_owner_survives_collections_while_another_thread_uses_its_bytes():
    gpu, stop = Accelerator.auto(), threading.Event()
    gc.freeze()
    owner = type("Pages", (ctypes.c_char * SIZE,), {})()
    region, alive, address = gpu.register(owner), weakref.ref(owner), ctypes.addressof(owner)
    del owner
    # These keep the collector's two visits to the region apart.
    _others = [[] for _ in range(20_000)]

    def share():
        while not stop.is_set():
            gpu.register_region(address, KIB, None).close()

    other = threading.Thread(target=share)
    other.start()
    for _ in range(100):
        gc.collect()
    stop.set()
    other.join()
    assert alive() is not None and region.is_pinned


@isolated("cuda", env={"HOSTPIN_SIM": "abort_after_fork"})
def test_a_forked_child_collects_without_calling_the_driver():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    owners = []
    for cycle in (LASTING | ENDED).values():
        owners.append(Owner(sim))
        owners[-1].link = cycle(gpu, owners[-1])
    assert in_forked_child(lambda: (owners.clear(), gc.collect())) == 0
    owners.clear()
    gc.collect()
    wait_until(lambda: hostpin.trim() or sim["registrations"] == sim["streams"] == 0)
