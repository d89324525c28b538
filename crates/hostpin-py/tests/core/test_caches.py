"""Regions as servers use them: in the background, growing, and transient."""

import gc
import os
import signal
import threading
import weakref

import numpy as np
import pytest

import hostpin
from hostpin import Accelerator, Backing
from support import MIB, ROOT, Sim, isolated, run_python, simulator, wait_until


@pytest.mark.parametrize("vendors", [(), ("cuda",)])
def test_the_example_survives_a_killed_worker(vendors):
    env = simulator(*vendors) | {"HOSTPIN_SIM": "report_leaks:0"}
    done = run_python(ROOT / "crates/hostpin-py/examples/shared_cache.py", env=env)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[2:] == ["swapped in 8 of 8 blocks intact"] * 2 + [
        "the cache is gone"
    ]


@isolated("cuda")
def test_a_region_grows_under_its_views():
    region = Accelerator.auto().region(0, background=True, max_size="1TiB")
    region.grow("1MiB")
    front, address = np.from_dlpack(region), region.address
    front[:] = 1
    region.grow("3MiB")
    assert region.wait_ready()
    assert (region.address, region.ready_bytes, region.state) == (address, 3 * MIB, "registered")
    assert len(region) == region.nbytes == len(memoryview(region)) == 3 * MIB
    assert (len(front), np.from_dlpack(region).sum()) == (MIB, MIB)
    assert region.view(offset="2MiB").nbytes == MIB


@isolated("cuda")
def test_an_exception_from_the_callback_cancels_and_is_raised_by_wait_ready():
    def progress(total, faulted_in, registered):
        if registered >= 2 * MIB:
            raise LookupError(registered)

    region = Accelerator.auto().region("8MiB", background=True, chunk="1MiB", progress=progress)
    with pytest.raises(LookupError):
        region.wait_ready()
    with pytest.raises(hostpin.CancelledError):
        region.wait_ready()
    assert (region.ready_bytes, region.reason) == (2 * MIB, "partial")
    memoryview(region)[-1] = 7


@isolated("cuda")
def test_a_callback_that_refers_to_its_region_or_has_raised_does_not_keep_it():
    class Cache:
        def progress(self, total, faulted_in, registered):
            if registered:
                raise LookupError

    cache = Cache()
    cache.region = Accelerator.auto().region(MIB, background=True, progress=cache.progress)
    wait_until(lambda region=cache.region: region.why_pageable)
    alive = weakref.ref(cache)
    del cache
    gc.collect()
    assert alive() is None
    wait_until(lambda: Sim("cuda")["registrations"] == 0)


def test_the_interpreter_exits_while_a_region_is_being_pinned():
    script = """
import hostpin
gpu = hostpin.Accelerator.auto()
watched = gpu.region("256MiB", background=True, chunk="64KiB", progress=lambda *_: None)
other = gpu.region("256MiB", background=True, chunk="64KiB")
while not watched.ready_bytes:
    pass
"""
    env = simulator("cuda") | {"HOSTPIN_SIM": "delay:register=100ms,report_leaks:0"}
    done = run_python("-c", script, env=env)
    assert (done.returncode, done.stderr) == (0, "")


def interrupted_in(call, work):
    """Runs `work`, and presses Ctrl-C once it is in the simulator's `call`, which takes a while."""
    sim = Sim("cuda")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sim.set(f"clear_counts,delay:{call}=300ms")

    def interrupt():
        wait_until(lambda: sim[f"calls:{call}"] > 0)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        work()
    sim.set("clear_faults")


@isolated("cuda")
def test_ctrl_c_stops_a_long_alloc_or_reserve_and_leaves_nothing_pinned():
    gpu = Accelerator.auto()
    for call, pool in ("register", gpu.pool()), ("host_alloc", gpu.new_pool(vendor_alloc=True)):
        for work in pool.alloc, pool.reserve:
            interrupted_in(call, lambda work=work: work("32MiB"))
            # The vendor's free may wait for streams, so another thread makes that call.
            wait_until(lambda: hostpin.stats()["budget"]["pinned"]["current"] == 0)
        assert pool.alloc("32MiB").is_pinned
        pool.trim()


@isolated("cuda")
def test_ctrl_c_ends_a_wait_and_not_the_pinning():
    gpu, regions = Accelerator.auto(), []

    def wait():
        regions.append(gpu.region(Backing.memfd("64MiB"), background=True, chunk="1MiB"))
        regions[0].wait_ready()

    interrupted_in("register", wait)
    assert regions[0].wait_ready()
