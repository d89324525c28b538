"""Makes hostpin PyTorch's host allocator."""

import ctypes
import functools
import logging
import threading

import torch

from .. import _native
from .._errors import InUseError, UnavailableError, UnsupportedError
from . import _build, _devices, _graphs, _placeholder, _probe

_OLDEST = (2, 11)

_log = logging.getLogger("hostpin")
_lock = threading.Lock()
installed = False
"""Whether PyTorch reports its copies and captures to hostpin."""


def install(*, placeholder: bool = False) -> bool:
    """Serves ``pin_memory=True``, ``Tensor.pin_memory`` and ``DataLoader`` from hostpin's pool.

    Call it before anything is pinned. It does not start CUDA, and a second call does nothing. The
    first on a machine compiles a small library, and raises ``UnavailableError`` if it cannot, or if
    PyTorch is older than 2.11. It raises ``InUseError`` if PyTorch's allocator has tensors alive.

    PyTorch pins nothing unless it has an accelerator. With none, this warns and returns False,
    unless ``placeholder`` allows it to register a device that computes nothing.
    """
    global installed
    with _lock:
        if installed:
            return True
        require_interface()
        kind = _probe.accelerator_type()
        if kind is None and not placeholder:
            _log.warning(
                "PyTorch has no accelerator, so it pins nothing and its allocator was not "
                "replaced; install(placeholder=True) makes it pin all the same"
            )
            return False
        driver = "host" if kind is None else _devices.require_driver(kind)
        if kind not in (None, "cuda", torch._C._get_privateuse1_backend_name()):
            raise UnsupportedError(f"cannot replace PyTorch's host allocator for {kind} devices")
        shim = load_shim()
        if kind is None:
            _placeholder.register(_table())
        _replace(shim, kind == "cuda", driver)
        installed = True
        return True


def needs_lease() -> bool:
    """Whether a block that is made now may have users that PyTorch will not report.

    It reports copies once hostpin is its allocator, but never a captured kernel's reads.
    """
    return not installed or _graphs.any_underway()


def require_interface() -> None:
    # The numbers alone are compared, so that a vendor's build of 2.11.0a0 counts as 2.11.
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST:
        raise UnavailableError(
            f"cannot replace the host allocator of PyTorch {torch.__version__}: install() needs "
            f"{_OLDEST[0]}.{_OLDEST[1]} or later; hostpin.torch.empty, pin and register work here"
        )


@functools.cache
def load_shim() -> ctypes.CDLL:
    return _build.load(_build.SHIM / "allocator.cpp")


def _table() -> ctypes.c_void_p:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_of = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return ctypes.c_void_p(pointer_of(_native.c_api(), b"hostpin._C_API"))


def _replace(shim: ctypes.CDLL, cuda: bool, driver: str) -> None:
    reason = ctypes.c_char_p()
    shim.hostpin_torch_install.restype = ctypes.c_int64
    in_use = shim.hostpin_torch_install(
        _table(), ctypes.c_bool(cuda), driver.encode(), ctypes.byref(reason)
    )
    tried = "cannot replace PyTorch's host allocator"
    if reason.value is not None:
        raise UnsupportedError(
            f"{tried}: {reason.value.decode(errors='replace')}; "
            "hostpin.torch.empty, pin, register and offload_activations work here"
        )
    if in_use:
        raise InUseError(
            f"{tried}: it is too late, with {in_use} of its blocks in use; "
            "call install() before the first pin_memory"
        )
