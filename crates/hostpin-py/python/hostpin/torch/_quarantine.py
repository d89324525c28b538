"""Keeps freed memory from reuse for as long as work that nobody reported may be using it.

PyTorch reports copies only to its host allocator, and any alias of a storage may have been given to
any stream. So freed memory waits until every device in use has been synchronised. A background
thread does that, for many blocks at once and never during a graph capture. It is asked to when much
is waiting, at a trim, and in a shortage.

Finalizers run between any two bytecodes, so there is no lock: each update is one atomic operation.
"""

import _thread
import atexit
import contextlib
import functools
import logging
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _native
from .._errors import Error, InUseError
from . import _devices, _graphs

_MOST_BYTES = 64 << 20
_MOST_BLOCKS = 256
# An idle device answers within the first. The second is as long as a trim waits for a stream.
_MOMENT_SECONDS = 0.001
_HURRY_SECONDS = 1
_EXIT_SECONDS = 10

_log = logging.getLogger("hostpin")


@dataclass(slots=True, eq=False)
class _Batch:
    """What was freed between the starts of two waits."""

    gate: _native.Gate = field(default_factory=_native.Gate)
    regions: list[_native.Region] = field(default_factory=list)
    blocks: int = 0
    nbytes: int = 0
    is_requested: bool = False


class Quarantine:
    """The freed memory that waits for one framework's devices."""

    def __init__(
        self, kind: str, devices: Callable[[], Collection[int]], wait_for: Callable[[int], object]
    ) -> None:
        """`devices` gives those that may have work, besides the ones that PyTorch knows of."""
        self.kind, self._devices, self._wait_for = kind, devices, wait_for
        self._open = _Batch()
        self._closed: list[_Batch] = []
        _graphs.watch(kind)
        _all.append(self)
        _native.hurry_fences_with(_hurry)

    def can_have_work(self) -> bool:
        return bool(self._devices()) or (self.kind == "cuda" and torch.cuda.is_initialized())

    def add_block(self, block: _native.HostMemory) -> None:
        batch = self._open
        block.keep_until(batch.gate)
        batch.blocks += 1
        batch.nbytes += block.nbytes
        if (batch.blocks > _MOST_BLOCKS or batch.nbytes > _MOST_BYTES) and not batch.is_requested:
            self.drain(_MOMENT_SECONDS)

    def add_region(self, region: _native.Region, patience: float | None) -> None:
        """Nothing else would reuse a region's memory, so it does not wait for company."""
        self._open.regions.append(region)
        self.drain(patience)

    def drain(self, patience: float | None) -> None:
        """Starts to release all that is waiting. It waits that many seconds, or to the end."""
        if not self._is_empty() and not _graphs.is_capturing(self.kind):
            self._open.is_requested = True
            _worker.run(self._release, patience)

    def synchronize(self) -> None:
        """Returns once all the work that is now queued has ended."""
        outcome: list[bool | Exception] = []

        def wait() -> None:
            try:
                outcome.append(self._wait_for_all())
            except Exception as error:
                outcome.append(error)

        if not self.can_have_work():
            return
        if not _graphs.is_capturing(self.kind):
            _worker.run(wait, None)
        if outcome and isinstance(outcome[0], Exception):
            raise outcome[0]
        if outcome != [True]:
            raise InUseError("cannot wait for the device while a graph is being captured")

    def _is_empty(self) -> bool:
        return not (self._open.blocks or self._open.regions or self._closed)

    def _wait_for_all(self) -> bool:
        devices = {*self._devices(), *_known_to_pytorch(self.kind)}
        waits = [functools.partial(self._wait_for, index) for index in devices]
        return all(map(_graphs.outside_captures, waits))

    def _release(self) -> None:
        self._open.is_requested = False
        if self._is_empty():
            return
        # What is freed during the wait may have later copies, and so belongs to the next.
        self._closed.append(self._open)
        self._open = _Batch()
        covered = self._closed.copy()
        try:
            if not self._wait_for_all():
                return
        except Exception as error:
            _log.warning("cannot wait for the device, so freed pinned memory is kept: %s", error)
            return
        for batch in covered:
            batch.gate.open()
            for region in batch.regions:
                _close(region)
        self._closed = [batch for batch in self._closed if batch not in covered]

    def resume(self) -> None:
        """Does what a capture has put off."""
        if self._closed or self._open.regions:
            self.drain(0)


def _close(region: _native.Region) -> None:
    """One that cannot be closed now is released when it is dropped, or at a later trim."""
    with contextlib.suppress(Error):
        region.close()


def _known_to_pytorch(kind: str) -> list[int]:
    """The devices that may have work, as far as their back end tells."""
    if kind == "cuda":
        return _devices.cuda_contexts()
    module: Any = getattr(torch, kind, None)
    if not hasattr(module, "max_memory_reserved") or not getattr(module, "is_initialized", bool)():
        return []
    # A copy needs memory at its other end.
    return [index for index in range(module.device_count()) if module.max_memory_reserved(index)]


class Lease:
    """Stands for a storage's use of some memory. When it dies, the memory goes into quarantine.

    A graph keeps the memory if the thread that captures it makes the lease or drops it.
    """

    __slots__ = ("_memory", "_patience", "_process", "_quarantine")

    def __init__(
        self, quarantine: Quarantine, memory: _native.HostMemory, patience: float | None = 0
    ) -> None:
        """`patience` is how long the end of a region's lease waits for it to be unpinned."""
        self._quarantine, self._memory, self._patience = quarantine, memory, patience
        self._process = os.getpid()
        for kept in _graphs.capturing_here(quarantine.kind):
            kept.append(self)

    # At exit this module's names may have gone before the last tensor.
    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_exiting() or self._process != os.getpid():
            return
        if not self._quarantine.can_have_work():
            if isinstance(self._memory, _native.Region):
                _close(self._memory)
        elif _graphs.capturing_here(self._quarantine.kind):
            Lease(self._quarantine, self._memory)
        elif not isinstance(self._memory, _native.Region):
            self._quarantine.add_block(self._memory)
        elif not self._memory.closed:
            self._quarantine.add_region(self._memory, self._patience)


@functools.cache
def of_pytorch() -> Quarantine | None:
    """The quarantine for PyTorch's accelerator, if it has one. Asking does not start CUDA."""
    # With no accelerator this gives the CPU, where current_accelerator raises on PyTorch 2.6.
    if torch._C._get_accelerator().type == "cuda":
        return Quarantine("cuda", tuple, _wait_for_pytorchs)
    kind = _devices.accelerator_type()
    if kind is None:
        return None
    first = [torch.accelerator.current_device_index()]
    return Quarantine(kind, first.copy, _wait_for_pytorchs)


@functools.cache
def of_no_device() -> Quarantine:
    return Quarantine("cpu", tuple, _wait_for_pytorchs)


def _wait_for_pytorchs(index: int) -> None:
    # PyTorch would go back to this thread's device afterwards, and so make a context on device 0.
    torch.accelerator.set_device_index(index)
    torch.accelerator.synchronize(index)


class _Worker:
    """The one thread that waits for devices. It may select any of them, as no caller's may."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], threading.Lock]]
        self._jobs = queue.SimpleQueue()
        self._unstarted = threading.Lock()
        self._thread: int | None = None
        self._busy_since: float | None = None
        self._is_stopped = False

    def run(self, job: Callable[[], object], patience: float | None) -> None:
        """An earlier job uses the patience up too, so a stalled stream delays only the first."""
        on_worker = self._thread == threading.get_ident()
        # A finalizer may run on the worker itself, or at exit when that has stopped.
        if patience is None and (on_worker or self._is_stopped):
            job()
            return
        if self._is_stopped:
            return
        done = threading.Lock()
        done.acquire()
        self._jobs.put((job, done))
        if self._unstarted.acquire(blocking=False):
            try:
                # The module threading takes locks that a finalizer may have interrupted.
                _thread.start_new_thread(self._serve, ())
            except RuntimeError:
                self._unstarted.release()
                raise
        if on_worker:
            return
        if patience is not None and (since := self._busy_since):
            patience = max(0, since + patience - time.monotonic())
        done.acquire(timeout=-1 if patience is None else patience)

    def _serve(self) -> None:
        self._thread = threading.get_ident()
        while True:
            job, done = self._jobs.get()
            self._busy_since = time.monotonic()
            try:
                job()
            except Exception:
                _log.exception("cannot release freed pinned memory")
            self._busy_since = None
            del job
            done.release()

    def stop(self) -> None:
        """A thread that came back from PyTorch while Python is shutting down would abort it."""
        if self._unstarted.locked():
            self.run(int, _EXIT_SECONDS)
        self._is_stopped = True


_worker = _Worker()
# Each stays for good, since its blocks may outlive whoever made it.
_all: list[Quarantine] = []


def _hurry() -> None:
    for quarantine in _all:
        quarantine.drain(_HURRY_SECONDS)


def _resume() -> None:
    for quarantine in _all:
        quarantine.resume()


_graphs.after_capture.append(_resume)
os.register_at_fork(after_in_child=_worker.__init__)  # type: ignore[misc]
atexit.register(_worker.stop)
