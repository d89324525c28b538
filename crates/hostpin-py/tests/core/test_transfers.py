"""Copies, fences and the offload engine."""

import ctypes
import sys
import threading
import weakref

import numpy as np
import pytest

import hostpin
from hostpin import Accelerator
from hostpin.offload import Engine
from support import KIB, MIB, VENDORS, Sim, isolated, wait_until


def noise(nbytes):
    return np.random.default_rng(nbytes).integers(0, 256, nbytes, dtype="u1")


def read_back(memory):
    seen = np.empty(memory.nbytes, "u1")
    memory.accelerator.stream().download(memory, seen).wait()
    return seen


class FrameworkArray:
    """A framework's array in a simulator's device memory."""

    def __init__(self, sim, shape, strides=None, stream=None):
        self.address = sim.framework("alloc_device", int(np.prod(shape)) * 4)
        self.__cuda_array_interface__ = {
            "data": (self.address, False),
            "shape": shape,
            "stream": stream,
            "strides": strides,
            "typestr": "<f4",
            "version": 3,
        }


# The xpu driver has no streams.
@pytest.mark.parametrize("vendor", ["host", *(name for name in VENDORS if name != "xpu")])
@isolated()
def test_pinned_and_pageable_memory_make_the_round_trip(vendor):
    gpu, data = Accelerator.open(vendor), noise(MIB + 3)
    stream, pinned = gpu.stream(), gpu.alloc(len(data))
    np.asarray(pinned)[:] = data
    for source in pinned, data, data.tobytes(), gpu.borrow_host(data.ctypes.data, len(data), data):
        on_device, back = gpu.alloc_device(len(data)), gpu.alloc(len(data), zeroed=True)
        stream.upload(source, on_device)
        stream.download(on_device, back).wait()
        assert np.array_equal(back, data)


@isolated("cuda")
def test_parts_go_to_a_frameworks_array_in_its_stream_in_one_call():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    stream = gpu.borrow_stream(sim.framework("create_stream"))
    cache, pages = FrameworkArray(sim, (4, 256)), gpu.alloc((4, KIB))
    np.asarray(pages)[:] = np.arange(4)[:, None]
    parts = np.array([(n * KIB, (3 - n) * KIB, KIB) for n in range(4)])
    stream.upload_parts(pages, cache, parts).wait()
    assert (sim["calls:copy_batch"], sim["calls:copy"]) == (1, 0)
    seen = bytearray(2)
    stream.download_parts(cache, seen, [(0, 0, 1), (1, 2 * KIB, 1)]).wait()
    assert seen == b"\3\1"


@isolated("cuda")
def test_a_copy_that_makes_no_sense_is_refused_before_it_starts():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    stream, host, device = gpu.stream(), gpu.alloc(64), gpu.alloc_device(64)
    for complaint, attempt in {
        "copy a part": lambda: stream.upload(bytes(63), device),
        "do not fit": lambda: stream.upload_parts(host, device, [(1, 0, 64)]),
        "negative": lambda: stream.upload_parts(host, device, [(-1, 0, 1)]),
        "read-only": lambda: stream.download(device, bytes(64)),
        "memory is not contiguous": lambda: stream.upload(host.view(32, strides=2), device),
        "array is not contiguous": lambda: stream.upload(host, FrameworkArray(sim, (16,), (8,))),
    }.items():
        with pytest.raises(hostpin.InvalidInputError, match=complaint):
            attempt()
    with pytest.raises(TypeError, match="not device memory"):
        stream.upload(device, host)
    assert sim["copies"] == 0


@isolated("cuda")
def test_a_dropped_transfer_keeps_both_ends_until_the_copy_has_ended():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    stream, target, data = gpu.stream(), FrameworkArray(sim, (KIB,)), noise(4 * KIB)
    address, ends = target.address, [weakref.ref(target), weakref.ref(data)]
    sim.set("hold:all")
    stream.upload(gpu.register(data), target)
    del target, data
    hostpin.trim()
    assert all(end() is not None for end in ends)
    sim.set("release:all")
    stream.synchronize()
    hostpin.trim()
    wait_until(lambda: all(end() is None for end in ends))
    assert np.array_equal(read_back(gpu.borrow_device(address, 4 * KIB)), noise(4 * KIB))


def test_a_transfer_lets_go_of_its_ends_when_waited_for():
    gpu, grows = Accelerator.open("host"), bytearray(4096)
    copy = gpu.stream().upload(grows, gpu.alloc_device(4096))
    copy.wait()
    grows.clear()
    copy.wait()
    assert copy.is_done()
    assert copy.fence().has_passed()


@isolated("cuda")
def test_a_slice_in_a_frameworks_copy_is_not_reused_before_its_fence():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    handle, target = sim.framework("create_stream"), sim.framework("alloc_device", KIB)
    buffer = gpu.alloc(MIB, zeroed=True)
    address, middle = buffer.address, buffer.view(KIB, offset=MIB // 2)
    sim.set("hold:all")
    assert sim.framework("upload", target, middle.address, KIB, handle) == 0
    middle.keep_until(gpu.borrow_stream(handle).fence())
    del buffer, middle
    other = gpu.alloc(MIB)
    ctypes.memset(other.address, 0xFF, MIB)
    assert other.address != address
    sim.set("release:all")
    assert sim.framework("synchronize", handle) == 0
    assert not read_back(gpu.borrow_device(target, KIB)).any()
    assert gpu.pool().stats()["awaiting_fences"]["current"] == 0


@isolated("cuda")
def test_one_stream_can_wait_for_another():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    first, second, third = gpu.stream(), gpu.stream(), gpu.stream()
    sim.set(f"hold:{first.raw_handle}")
    copy = first.upload(gpu.alloc(64), gpu.alloc_device(64))
    copy.precede(second)
    third.wait_for(second.record())
    last = third.record()
    assert not (copy.is_done() or last.is_done())
    sim.set("release:all")
    last.wait()
    assert copy.is_done()


def test_a_callable_is_a_fence_and_one_that_raises_has_not_passed(monkeypatch):
    pool, answers, reported = Accelerator.open("host").new_pool(), [], []
    monkeypatch.setattr(sys, "unraisablehook", lambda it: reported.append(it.exc_type))
    pool.alloc(4096).keep_until(lambda: answers[-1])
    assert pool.stats()["awaiting_fences"]["current"] == 4096
    assert set(reported) == {IndexError}
    answers.append(False)
    assert pool.stats()["awaiting_fences"]["current"] == 4096
    answers.append(True)
    assert pool.stats()["awaiting_fences"]["current"] == 0
    with pytest.raises(TypeError, match="a fence is"):
        pool.alloc(1).keep_until(True)


def test_an_exception_survives_the_destructors_that_it_runs():
    pool = Accelerator.open("host").new_pool()

    def fenced():
        buffer = pool.alloc(64)
        buffer.keep_until(lambda: True)
        return buffer

    with pytest.raises(ZeroDivisionError):
        print(fenced(), np.from_dlpack(fenced()), 1 / 0)
    assert pool.stats()["requested"]["current"] == 0


@pytest.mark.parametrize("pin_memory", [True, False])
@isolated("cuda")
def test_offload_frees_a_frameworks_array_and_restores_into_a_new_one(pin_memory):
    gpu, sim = Accelerator.auto(), Sim("cuda")
    engine = Engine(gpu, pin_memory=pin_memory)
    compute = gpu.borrow_stream(sim.framework("create_stream"))
    activation = FrameworkArray(sim, (KIB,))
    compute.upload(noise(4 * KIB), activation).wait()
    ticket, alive = engine.offload(activation, compute), weakref.ref(activation)
    del activation
    engine.synchronize()
    assert (alive(), ticket.place()) == (None, "host")
    assert ticket.host_state == ("registered" if pin_memory else "pageable")

    with pytest.raises(ZeroDivisionError):
        ticket.prefetch(compute, lambda nbytes: 1 / 0)
    restored = ticket.restore_in_stream(compute, lambda nbytes: FrameworkArray(sim, (nbytes // 4,)))
    seen = np.empty(4 * KIB, "u1")
    compute.download(restored, seen).wait()
    assert np.array_equal(seen, noise(4 * KIB))
    assert engine.stats()["prefetches"]["bytes"] == 4 * KIB
    with pytest.raises(hostpin.InvalidInputError, match="restored already"):
        ticket.restore(compute)


def test_a_small_buffer_stays_and_comes_back_as_the_same_object():
    gpu = Accelerator.open("host")
    engine, stream, memory = Engine(gpu, min_bytes="1MiB"), gpu.stream(), gpu.alloc_device(4096)
    assert engine.offload(memory, stream).restore(stream) is memory
    with pytest.raises(TypeError, match="pin_memroy"):
        Engine(gpu, pin_memroy=False)
    with pytest.raises(hostpin.InvalidInputError, match="size"):
        Engine(gpu, min_bytes=-1)


def produced_later(gpu, sim, handle):
    """An array whose framework has queued slow work, and then a write of sevens, in `handle`."""
    array, sevens = FrameworkArray(sim, (KIB,), stream=handle), gpu.alloc(4 * KIB)
    array.source = sevens
    np.asarray(sevens)[:] = 7
    assert sim.framework("occupy", handle, 200_000) == 0
    assert sim.framework("upload", array.address, sevens.address, 4 * KIB, handle) == 0
    return array


@pytest.mark.parametrize("named", ["legacy", "per-thread", "handle"])
@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
@isolated()
def test_a_copy_and_an_offload_follow_the_stream_that_an_array_names(vendor, named):
    gpu, sim = Accelerator.auto(), Sim(vendor)
    handle = {"legacy": 1, "per-thread": 2}.get(named) or sim.framework("create_stream")
    stream, seen = gpu.stream(), gpu.alloc(4 * KIB, zeroed=True)
    stream.download(produced_later(gpu, sim, handle), seen).wait()
    assert (np.asarray(seen) == 7).all()

    ticket = Engine(gpu).offload(produced_later(gpu, sim, handle), stream)
    ticket.wait()
    assert (read_back(ticket.restore(stream)) == 7).all()


@isolated("cuda")
def test_a_prefetch_follows_the_last_use_of_the_array_that_it_is_given():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    handle, stream, saved = sim.framework("create_stream"), gpu.stream(), gpu.alloc_device(4 * KIB)
    stream.upload(noise(4 * KIB), saved)
    ticket = Engine(gpu).offload(saved, stream)
    ticket.wait()
    array = ticket.restore(stream, lambda nbytes: produced_later(gpu, sim, handle))
    assert sim.framework("synchronize", handle) == 0
    assert np.array_equal(read_back(gpu.borrow_device(array.address, 4 * KIB)), noise(4 * KIB))


@pytest.mark.parametrize("action", ["upload", "download", "restore"])
@isolated("cuda")
def test_later_work_in_an_arrays_stream_waits_for_the_copy(action):
    gpu, sim = Accelerator.auto(), Sim("cuda")
    handle, stream, host = sim.framework("create_stream"), gpu.stream(), gpu.alloc(4 * KIB)
    array, theirs = FrameworkArray(sim, (KIB,), stream=handle), gpu.borrow_stream(handle)
    ticket = Engine(gpu).offload(gpu.alloc_device(4 * KIB), stream)
    ticket.wait()
    sim.set(f"hold:{stream.raw_handle}")
    {
        "upload": lambda: stream.upload(host, array),
        "download": lambda: stream.download(array, host),
        "restore": lambda: ticket.restore_in_stream(stream, lambda nbytes: array),
    }[action]()
    released = []
    timer = threading.Timer(0.1, lambda: (released.append(True), sim.set("release:all")))
    timer.start()
    theirs.record().wait()
    assert released
    timer.join()


@isolated("cuda")
def test_an_array_with_no_stream_or_the_copys_own_costs_no_wait():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    stream, host = gpu.stream(), gpu.alloc(4 * KIB)
    for named in None, stream.raw_handle:
        stream.upload(host, FrameworkArray(sim, (KIB,), stream=named)).wait()
    assert (sim["calls:event_record"], sim["calls:stream_wait"]) == (2, 0)


@isolated("cuda")
def test_a_stream_that_cannot_be_followed_is_refused():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    stream, host = gpu.stream(), gpu.alloc(4 * KIB)
    for named in 0, -1, "default":
        array = FrameworkArray(sim, (KIB,), stream=named)
        with pytest.raises(hostpin.InvalidInputError, match="as its stream"):
            stream.upload(host, array)
        with pytest.raises(hostpin.InvalidInputError, match="as its stream"):
            Engine(gpu).offload(array, stream)
    with pytest.raises(hostpin.UnsupportedError, match="host driver"):
        Accelerator.open("host").stream().upload(host, FrameworkArray(sim, (KIB,), stream=2))
    assert sim["copies"] == 0


@isolated("cuda")
def test_the_caller_waits_if_the_arrays_stream_cannot():
    gpu, sim = Accelerator.auto(), Sim("cuda")
    array = FrameworkArray(sim, (KIB,), stream=sim.framework("create_stream"))
    sim.set("copy_delay:100ms,fail:stream_wait@2=999")
    assert gpu.stream().upload(gpu.alloc(4 * KIB), array).is_done()
