"""How the package lives in a process: import, the GIL, logging, forks and exit."""

import ctypes
import logging
import logging.handlers
import multiprocessing
import threading

import numpy as np
import pytest

import hostpin
from hostpin import Accelerator
from support import (
    MIB,
    VENDORS,
    Sim,
    c_function,
    in_forked_child,
    isolated,
    run_python,
    simulator,
    wait_until,
)


def capture_log():
    handler = logging.handlers.BufferingHandler(1000)
    logging.getLogger("hostpin").addHandler(handler)
    return handler.buffer


def test_import_loads_no_vendor_library_no_framework_and_starts_no_thread():
    script = """
import os, sys, hostpin
names = [driver.name for driver in hostpin.drivers()]
assert names == ["supa", "cuda", "rocm", "npu", "host", "xpu"]
assert not {"torch", "deepspeed", "numpy"} & set(sys.modules)
assert "simulators" not in open("/proc/self/maps").read()
assert len(os.listdir("/proc/self/task")) == 1
"""
    done = run_python("-c", script, env=simulator(*VENDORS))
    assert (done.returncode, done.stderr) == (0, "")


def held(make):
    return lambda gpu: [make(gpu)].clear


SLOW_CALLS = {
    "opening": ("context", lambda gpu: lambda: Accelerator.open("cuda:1")),
    "alloc": ("register", lambda gpu: lambda: gpu.alloc(MIB)),
    "register": ("register", lambda gpu: lambda: gpu.register(bytearray(MIB))),
    "close": ("unregister", lambda gpu: gpu.region(MIB).close),
    "trim": ("unregister", lambda gpu: gpu.pool().reserve(MIB) or hostpin.trim),
    "synchronize": ("event_sync", lambda gpu: gpu.stream().synchronize),
    "a region's destructor": ("unregister", held(lambda gpu: gpu.region(MIB))),
    "a buffer's destructor": ("unregister", held(lambda gpu: gpu.new_pool().alloc(MIB))),
    "a memoryview's destructor": ("unregister", held(lambda gpu: memoryview(gpu.region(MIB)))),
    "DLPack's deleter": ("unregister", held(lambda gpu: np.from_dlpack(gpu.region(MIB)))),
    "device memory's destructor": ("device_free", held(lambda gpu: gpu.alloc_device(MIB))),
    "a stream's destructor": ("stream_destroy", held(lambda gpu: gpu.stream())),
}


@pytest.mark.parametrize("name", SLOW_CALLS)
@isolated("cuda", env={"HOSTPIN_SIM": "devices:2"})
def test_other_threads_run_while_the_driver_is_stuck(name):
    (call, prepare), sim, freed = SLOW_CALLS[name], Sim("cuda"), []
    slow = prepare(Accelerator.auto())

    # Only Python code can end the call, so it never ends if it keeps the GIL.
    def free_it():
        wait_until(lambda: sim["blocked"] > 0)
        freed.append(True)
        sim.set(f"unblock:{call}")

    sim.set(f"block:{call}")
    other = threading.Thread(target=free_it)
    other.start()
    slow()
    other.join()
    assert freed


@isolated(memlock=MIB)
def test_a_fallback_is_logged_once_before_the_call_returns():
    records, gpu = capture_log(), Accelerator.auto()
    buffers = [gpu.alloc(4 * MIB) for _ in range(3)]
    assert [(it.levelname, "RLIMIT_MEMLOCK" in it.getMessage()) for it in records] == [
        ("WARNING", True)
    ]
    assert {it.reason for it in buffers} == {"memlock"}
    assert isinstance(buffers[0].why_pageable, hostpin.MemlockLimitError)
    with pytest.raises(hostpin.MemlockLimitError, match="ulimit -l"):
        gpu.alloc(4 * MIB, policy="require")


@isolated("rocm")
def test_a_record_from_hostpins_own_thread_arrives_with_no_further_call():
    records, region, sim = capture_log(), Accelerator.auto().region(MIB), Sim("rocm")
    sim.set("block:unregister,fail:unregister@1=999")
    del region
    sim.set("unblock:unregister")
    wait_until(lambda: any(it.levelno >= logging.WARNING for it in records))
    assert hostpin.stats()["drivers"]["rocm"]["stuck_bytes"] == MIB


@isolated("cuda", env={"HOSTPIN_SIM": "abort_after_fork"})
def test_a_forked_child_reads_asks_and_drops_without_calling_the_driver():
    gpu = Accelerator.auto()
    stream, buffer = gpu.stream(), gpu.alloc(16 * MIB)
    memoryview(buffer)[:5] = b"batch"
    device, engine = gpu.alloc_device(16 * MIB), hostpin.offload.Engine(gpu)
    Sim("cuda").set("hold:all")
    copy, region = stream.upload(buffer, device), gpu.region(MIB)
    ticket = engine.offload(gpu.alloc_device(MIB), stream)
    inherited = [buffer, stream, device, copy, region, ticket, engine, np.from_dlpack(buffer)]
    del buffer, stream, device, copy, region, ticket, engine

    def child():
        buffer, stream, device, copy, region, ticket = inherited[:6]
        assert (bytes(buffer.view(5)), buffer.reason) == (b"batch", "forked")
        for call in [
            Accelerator.auto,
            hostpin.stats,
            hostpin.trim,
            hostpin.doctor,
            copy.wait,
            region.close,
            ticket.wait,
            stream.synchronize,
            lambda: gpu.alloc(1),
            lambda: gpu.query(inherited[0].address),
            lambda: inherited[1].upload(inherited[0], inherited[2]),
        ]:
            with pytest.raises(hostpin.ForkedError, match="spawn"):
                call()
        del buffer, stream, device, copy, region, ticket, call
        inherited.clear()

    assert in_forked_child(child) == 0
    Sim("cuda").set("release:all")
    inherited[3].wait()
    inherited[5].wait()


@isolated()
def test_forking_amid_other_threads_calls_never_hangs():
    gpu, stop = Accelerator.auto(), threading.Event()

    def churn():
        while not stop.is_set():
            gpu.alloc(4096, tag="churn"), gpu.register(bytearray(4096)), hostpin.stats()

    def child():
        with pytest.raises(hostpin.ForkedError):
            gpu.alloc(4096, tag="child")
        kept.clear()

    kept = [gpu.alloc(4096), gpu.register(bytearray(4096))]
    threads = [threading.Thread(target=churn) for _ in range(2)]
    for thread in threads:
        thread.start()
    codes = {in_forked_child(child) for _ in range(40)}
    stop.set()
    for thread in threads:
        thread.join()
    assert codes == {0}


@isolated()
def test_a_child_forked_before_any_driver_started_can_pin():
    def child():
        assert Accelerator.auto().alloc(4096).is_pinned

    assert in_forked_child(child) == 0


@isolated()
def test_an_exception_crosses_processes_with_its_class():
    Accelerator.auto()
    with multiprocessing.get_context("fork").Pool(1) as workers, pytest.raises(hostpin.ForkedError):
        workers.apply(hostpin.trim)


@pytest.mark.parametrize("vendor", ["cuda", "rocm"])
def test_exit_is_quiet_amid_live_memory_copies_and_busy_threads(vendor):
    script = """
import logging, threading, hostpin
logging.basicConfig(level=logging.DEBUG, filename="/dev/null")
gpu, busy = hostpin.Accelerator.auto(), threading.Barrier(3)
def churn():
    stream = gpu.stream()
    for turn in range(10**9):
        region = gpu.register(bytearray(8192))
        region.keep_until(lambda: True)
        stream.upload(region, gpu.alloc_device(8192))
        gpu.new_pool().alloc(64).__dlpack__()
        if turn == 3:
            busy.wait()
for _ in range(2):
    threading.Thread(target=churn, daemon=True).start()
kept = gpu.alloc("8MiB"), gpu.register(bytearray(8192)), gpu.region(4096).__dlpack__()
kept[0].keep_until(lambda: False)
busy.wait()
"""
    env = simulator(vendor) | {"HOSTPIN_SIM": "abort_after_exit,report_leaks:0"}
    for _ in range(8):
        done = run_python("-c", script, env=env)
        assert (done.returncode, done.stderr) == (0, "")


@isolated()
def test_the_capsule_leads_to_this_modules_own_settings():
    version = c_function(2, ctypes.c_char_p)
    configure = c_function(12, ctypes.c_int, ctypes.c_char_p)
    assert version().decode() == hostpin.__version__
    assert configure(b"budget:3MiB") == 0
    assert hostpin.config()["budget"] == 3 * MIB
