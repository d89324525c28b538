"""Pins a fresh cache through each route for servers, beside that project's own way.

It needs LMCache, SGLang and PyTorch's CUDA build. Each route has two processes, one with hostpin
and one without, which take turns. The time in the driver is that of the calls that pin.
"""

import argparse
import functools
import gc
import multiprocessing
import os
import statistics
import time

import torch

driver_seconds = started = 0.0


def start_clock():
    global started
    started = time.perf_counter()


def timed(call):
    """`call`, which goes straight to the driver."""

    def run(*arguments):
        global driver_seconds
        before = time.perf_counter()
        result = call(*arguments)
        driver_seconds += time.perf_counter() - before
        return result

    return run


def in_place(ours, shared):
    from torch.cuda._pin_memory_utils import pin_memory, unpin_memory

    import hostpin.torch

    assert not ours or hostpin.torch.install_in_place()

    def pin(size):
        # These are the checkpoint stager's steps.
        storage = (torch.UntypedStorage._new_shared if shared else torch.UntypedStorage)(size)
        # Both arms allocate alike, and that varies by more than the pinning takes.
        start_clock()
        pin_memory(storage.data_ptr(), size)
        return lambda: unpin_memory(storage.data_ptr())

    return pin


def lmcache(ours, lazy):
    os.environ["LMCACHE_DEVICE_BACKEND"] = "hostpin" if ours else ""
    from lmcache import device_ops
    from lmcache.v1.memory_allocators.lazy_memory_allocator import LazyMemoryAllocator
    from lmcache.v1.memory_allocators.mixed_memory_allocator import MixedMemoryAllocator

    if lazy:
        return lambda size: LazyMemoryAllocator(size, size).close
    if not ours:
        # Its compiled call is cudaHostAlloc and nothing else.
        import lmcache.cuda_ops

        device_ops.alloc_pinned_ptr = timed(lmcache.cuda_ops.alloc_pinned_ptr)
    return lambda size: MixedMemoryAllocator(size).close


def sglang(ours, allocator):
    os.environ["SGLANG_PLUGINS"] = "hostpin" if ours else "none"
    from sglang.srt.plugins import load_plugins

    load_plugins()
    from sglang.srt.mem_cache.pool_host import common

    def pin(size):
        source = common.get_allocator_from_storage(allocator)
        pool = common.ALLOC_MEMORY_FUNCS["cuda"]((size,), torch.uint8, "cpu", True, source, 1 << 16)
        return lambda: common._cuda_host_unregister(pool)

    return pin


ROUTES = {
    "LMCache's CPU cache": ("allocates", functools.partial(lmcache, lazy=False)),
    "LMCache's lazy allocator": ("registers", functools.partial(lmcache, lazy=True)),
    "SGLang's host pool": ("allocates", functools.partial(sglang, allocator="default")),
    "SGLang's pool in shm": ("registers", functools.partial(sglang, allocator="shm")),
    "In place, private": ("registers", functools.partial(in_place, shared=False)),
    "In place, shared": ("registers", functools.partial(in_place, shared=True)),
}


def serve(prepare, ours, pipe):
    """Pins and frees each size that comes through the pipe, and answers with the times."""
    import hostpin

    def in_driver():
        drivers = hostpin.stats()["drivers"].values()
        return sum(it["register_seconds"] for it in drivers) if ours else driver_seconds

    cudart = torch.cuda.cudart()
    cudart.cudaHostRegister = timed(cudart.cudaHostRegister)
    pin = prepare(ours)
    for size in iter(pipe.recv, None):
        before = in_driver()
        start_clock()
        unpin = pin(size)
        times = time.perf_counter() - started, in_driver() - before
        assert times[1] > 0, "the memory was pinned in another way than this arm's"
        unpin()
        del unpin
        gc.collect()
        pipe.send(times)


def race(prepare, size, repeats):
    """The medians of the whole time and the driver's, without hostpin and with it."""
    context, arms = multiprocessing.get_context("fork"), []
    for ours in False, True:
        here, there = context.Pipe()
        context.Process(target=serve, args=(prepare, ours, there), daemon=True).start()
        there.close()
        arms.append((here, []))

    def run(pipe, size):
        pipe.send(size)
        return pipe.recv()

    # This waits for both to end their imports.
    for pipe, _ in arms:
        run(pipe, 64 << 20)
    for _ in range(repeats):
        for pipe, times in arms:
            # A virtual machine gives free memory back to its host, so an untimed run fetches it.
            run(pipe, size)
            times.append(run(pipe, size))
    for pipe, _ in arms:
        pipe.send(None)
    return [[statistics.median(it) for it in zip(*times, strict=True)] for _, times in arms]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=4096)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["LMCACHE_LOG_LEVEL"] = "WARNING"
    print(f"{arguments.mib} MiB, in ms: the whole time, and the part inside the driver")
    print(f"{'Route':<26}{'hostpin':<10}{'Its own way':>16}{'With hostpin':>16}{'Faster by':>11}")
    for name, (part, prepare) in ROUTES.items():
        theirs, ours = race(prepare, arguments.mib << 20, arguments.repeats)
        cells = "".join(
            f"{whole * 1e3:>9.0f}{inside * 1e3:>7.0f}" for whole, inside in (theirs, ours)
        )
        print(f"{name:<26}{part:<10}{cells}{theirs[0] / ours[0]:>10.2f}x", flush=True)


if __name__ == "__main__":
    main()
