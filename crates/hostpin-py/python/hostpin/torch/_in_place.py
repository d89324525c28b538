"""Pins in place for code that names memory by its address, and takes success to mean pinned."""

import functools
import logging
import operator
from typing import Any

import torch

from .. import _adapters, _native, _summary
from .._errors import (
    Error,
    ExitingError,
    ForkedError,
    InvalidInputError,
    OverlapError,
    UnavailableError,
    UnknownDriverError,
    UnsupportedError,
)
from .._native import Accelerator
from . import _devices

_PORTABLE, _MAPPED, _READ_ONLY = 1, 2, 8

# These are cudaError_t's numbers, which HIP shares.
_ALREADY_REGISTERED, _NOT_REGISTERED, _UNKNOWN = 712, 713, 999
_STATUSES = (
    (InvalidInputError, 1),
    (MemoryError, 2),
    (ForkedError, 3),
    (ExitingError, 4),
    (OverlapError, _ALREADY_REGISTERED),
    (UnsupportedError, 801),
)

_log = logging.getLogger("hostpin")


NO_DRIVER = (UnavailableError, UnknownDriverError)
"""With these errors hostpin cannot pin for a device at all, though its framework still may."""


def require_driver(kind: str) -> str:
    """The driver for this type of device, which is not started."""
    name = _devices.driver_for(kind)
    if name is None or all(driver.name != name for driver in _native.drivers()):
        raise UnknownDriverError(
            f"it has no driver for PyTorch's {kind} devices; "
            "HOSTPIN_DRIVER_PATH adds plugins, and HOSTPIN_DRIVER chooses one"
        )
    return name


def current_accelerator(kind: str | None) -> Accelerator:
    """The current device of this type. Only its own driver can pin for it."""
    if kind is None or kind == "cpu":
        return Accelerator.auto()
    index = getattr(torch, kind).current_device()
    return Accelerator.open(f"{require_driver(kind)}:{index}")


def strict_options(accelerator: Accelerator) -> dict[str, Any]:
    """Options for memory that kernels may read where it lies, so that pageable will not do."""
    if _native.config()["pin"] == "never":
        raise UnsupportedError("cannot pin memory that has to be pinned: the policy is pin:never")
    return {"policy": "require", "mapped": "device-pointers" in accelerator.info.capabilities}


class Registrations:
    """One caller's registrations, under one tag.

    Finalizers unpin at any moment and on any thread, so this takes no lock, and remembers each
    registration's device in place of opening that thread's.
    """

    def __init__(self, tag: str) -> None:
        self._tag = tag
        self._devices: dict[int, list[Accelerator]] = {}
        self._warned: set[type] = set()

    def pin(self, accelerator: Accelerator, address: int, nbytes: int, **options: Any) -> None:
        """Pins the range or raises. What hostpin has pinned already is shared as it is."""
        if nbytes == 0:
            raise InvalidInputError("cannot pin 0 bytes")
        options |= strict_options(accelerator)
        options["mapped"] &= not accelerator.query(address).is_pinned
        state = accelerator.register_host_memory(address, nbytes, tag=self._tag, **options)
        # A vendor's driver is asked only about the ends, so the middle may be pageable.
        if state == "foreign" and accelerator.driver != "host":
            accelerator.unregister_host_memory(address)
            raise OverlapError(f"cannot pin at {address:#x}: someone else has pinned memory there")
        self._devices.setdefault(address, []).append(accelerator)
        _summary.note_peaks()

    def unpin(self, address: int) -> bool:
        """Says whether the address was one of these. After an error it is still pinned."""
        devices = self._devices.get(address)
        if not devices:
            return False
        accelerator = devices.pop()
        try:
            accelerator.unregister_host_memory(address)
        except Error:
            devices.append(accelerator)
            raise
        if not devices:
            self._devices.pop(address, None)
        return True

    def explain(self, error: Error) -> None:
        """Logs the cause for a caller that gets only a status, as a warning once for each kind."""
        is_new = type(error) not in self._warned and not isinstance(error, ForkedError)
        self._warned.add(type(error))
        _log.log(logging.WARNING if is_new else logging.DEBUG, "%s", error)


class _Runtime:
    """The two functions of ``torch.cuda.cudart()``, with the runtime's own statuses."""

    def __init__(self, cudart: Any) -> None:
        self._status = cudart.cudaError
        self._their_register = cudart.cudaHostRegister
        self._their_unregister = cudart.cudaHostUnregister
        self._registrations = Registrations("torch-in-place")

    def register(self, address: int, nbytes: int, flags: int, /) -> Any:
        address, nbytes, flags = map(operator.index, (address, nbytes, flags))
        # The runtime rejects what makes no sense, and a device's I/O memory is not RAM.
        if address <= 0 or nbytes <= 0 or flags & ~(_PORTABLE | _MAPPED | _READ_ONLY):
            return self._their_register(address, nbytes, flags)
        try:
            accelerator = current_accelerator("cuda")
            # hostpin would share it, but a caller that expects this status unregisters only once.
            if accelerator.driver != "rocm" and accelerator.query(address).is_pinned:
                return self._status(_ALREADY_REGISTERED)
            self._registrations.pin(
                accelerator, address, nbytes, read_only=bool(flags & _READ_ONLY)
            )
        except NO_DRIVER as why:
            _adapters.decline("PyTorch's pinning in place", why)
            return self._their_register(address, nbytes, flags)
        except Error as error:
            return self._failure(error)
        return self._status(0)

    def unregister(self, address: int, /) -> Any:
        address = operator.index(address)
        try:
            if self._registrations.unpin(address):
                return self._status(0)
            # The runtime would unpin a pool's slab, which it cannot tell from a caller's range.
            if address > 0 and current_accelerator("cuda").query(address).range is not None:
                return self._status(_NOT_REGISTERED)
        except NO_DRIVER:
            pass
        except Error as error:
            return self._failure(error)
        return self._their_unregister(address)

    def _failure(self, error: Error) -> Any:
        self._registrations.explain(error)
        ours = (status for kind, status in _STATUSES if isinstance(error, kind))
        return self._status(error.code or next(ours, _UNKNOWN))


@functools.cache
def install_in_place() -> bool:
    """Serves ``torch.cuda.cudart()``'s ``cudaHostRegister`` and ``cudaHostUnregister``.

    PyTorch's checkpoint stager and the inference servers pin through those. Success always means
    pinned, whatever the policy. This needs no compiler, does not start CUDA, and may come at any
    time. It returns False with a PyTorch that has no such functions.
    """
    cudart = getattr(torch._C, "_cudart", None)
    if not hasattr(cudart, "cudaHostRegister"):
        return False
    runtime = _Runtime(cudart)
    vars(cudart).update(cudaHostRegister=runtime.register, cudaHostUnregister=runtime.unregister)
    return True
