"""Pins a tensor's storage where it lies, for as long as the storage has those bytes.

A storage frees its bytes when it dies, and also under `share_memory_` and `resize_`. So the
registration takes the allocation over, and gives the storage a loan of it. When the loan is
dropped, the bytes go into quarantine, and are then unpinned and freed.
"""

import contextlib
import ctypes
import os
import threading
import weakref

import torch

from .._errors import InvalidInputError, NotRegisteredError
from .._native import Accelerator
from . import _devices, _quarantine
from ._subclasses import payload

# How long a free waits, so that on an idle device the memory has been unpinned when it returns.
_PATIENCE_SECONDS = 0.05

_lock = threading.RLock()


class _Registration:
    """It is kept by the loan, or by the finalizer that will make one."""

    def __init__(self, storage: torch.UntypedStorage, accelerator: Accelerator, tag: str | None):
        self.address, self.nbytes, self.process = storage.data_ptr(), storage.nbytes(), os.getpid()
        self.allocation: list[torch.UntypedStorage] = []
        self.region = accelerator.register_region(
            self.address, self.nbytes, self.allocation, tag=tag
        )
        self.quarantine = _quarantine.of_pytorch() or _quarantine.of_no_device()
        self.at_death = None
        # Bytes that PyTorch has only borrowed may be unmapped as soon as the tensor has gone.
        patience = _PATIENCE_SECONDS if storage.resizable() or storage.is_shared() else None
        self.lease = _quarantine.Lease(self.quarantine, self.region, patience)
        # A shared storage never moves, and needs its own allocation in order to be shared again.
        if storage.is_shared() or not self._lend(storage._cdata, storage):
            self.at_death = weakref.finalize(storage, self._storage_dies, storage._cdata)
            self.at_death.atexit = False

    def end(self, storage: torch.UntypedStorage) -> None:
        self.quarantine.synchronize()
        self.region.close()
        if self.allocation and storage.data_ptr() == self.address:
            _swap(storage._cdata, self.allocation.pop(), storage)
        if self.at_death is not None:
            self.at_death.detach()

    def _lend(self, impl: int, storage: torch.UntypedStorage | None = None) -> bool:
        span = (ctypes.c_char * self.nbytes).from_address(self.address)
        loan = torch.frombuffer(span, dtype=torch.uint8).untyped_storage()
        if not _swap(impl, loan, storage):
            return False
        vars(span)["registration"] = self
        self.allocation.append(loan)
        return True

    def _storage_dies(self, impl: int) -> None:
        if os.getpid() == self.process and not self._lend(impl):
            try:
                self.quarantine.synchronize()
            finally:
                self.region.close()


def _swap(impl: int, other: torch.UntypedStorage, storage: torch.UntypedStorage | None) -> bool:
    """Makes two storages of the same bytes exchange the duty to free them, and says if it could.

    `impl` is the address of the first's `StorageImpl`. A dying one has no `storage` any more.
    """
    if storage is not None and hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(other)
        return True
    # Before 2.12 PyTorch has no call for this. A `StorageImpl` has the bytes' address, their
    # deleter and its context, a device and the length, in these words. Others are left alone.
    address, deleter, context, length = 2, 3, 4, 6
    ours, theirs = ((ctypes.c_uint64 * 7).from_address(it) for it in (impl, other._cdata))
    wanted = (other.data_ptr(), other.nbytes())
    if any((words[address], words[length]) != wanted for words in (ours, theirs)):
        return False
    for word in (deleter, context):
        ours[word], theirs[word] = theirs[word], ours[word]
    return True


def _registration_of(storage: torch.UntypedStorage) -> _Registration | None:
    reference: weakref.ref[_Registration] | None = vars(storage).get("_hostpin_registration")
    return None if reference is None else reference()


def _end(storage: torch.UntypedStorage) -> None:
    if known := _registration_of(storage):
        known.end(storage)
    vars(storage).pop("_hostpin_registration", None)


def register(
    tensor: torch.Tensor, *, accelerator: Accelerator | None = None, tag: str | None = None
) -> torch.Tensor:
    """Pins the whole storage of ``tensor`` in place, or all that it wraps, and returns ``tensor``.

    Every view is then pinned too, until ``unregister``, or until the storage dies or moves and the
    device has caught up. The policy decides what happens if it cannot be pinned. A repeat does
    nothing.
    """
    parts = payload(tensor, "register")
    for part in parts:
        if not part.is_cpu:
            raise InvalidInputError(f"cannot register a tensor on {part.device}; pin copies one")
    with _lock, contextlib.ExitStack() as undo:
        for storage in map(torch.Tensor.untyped_storage, parts):
            known = _registration_of(storage)
            if storage.nbytes() != 0 and (known is None or known.address != storage.data_ptr()):
                _end(storage)
                made = _Registration(storage, accelerator or _devices.default_accelerator(), tag)
                storage._hostpin_registration = weakref.ref(made)
                undo.callback(_end, storage)
        undo.pop_all()
    return tensor


def unregister(tensor: torch.Tensor) -> None:
    """Undoes ``register`` for the storage of ``tensor``, once the device is idle."""
    storages = [part.untyped_storage() for part in payload(tensor, "unregister")]
    with _lock:
        given = [storage for storage in storages if hasattr(storage, "_hostpin_registration")]
        if not given and any(storage.nbytes() for storage in storages):
            raise NotRegisteredError("cannot unregister a tensor that was not given to register")
        for storage in given:
            _end(storage)
