"""Routes DeepSpeed's pinning through hostpin. Call ``install()`` before ``initialize``."""

import os
from typing import Any, Literal

from deepspeed.accelerator import get_accelerator, set_accelerator

import deepspeed

from .._adapters import warn_once
from .._errors import InvalidInputError, InvalidSettingError, UnsupportedError
from ._allocator import Allocator, OldAllocator
from ._devices import Devices
from ._registration import Registration

__all__ = ["install", "uninstall"]

_BACKEND = "DS_PIN_MEMORY_BACKEND"
_REGISTER = "DS_PIN_MEMORY_REGISTER_DEVICE"


def install(
    mode: Literal["allocator", "registration"] = "allocator", *, wipe_on_fork: bool | None = None
) -> None:
    """Replaces DeepSpeed's accelerator with one that pins through hostpin. No device is opened.

    In the mode ``allocator``, every pinned tensor comes from a hostpin pool. On a real driver a
    forked child shares its pages. With ``wipe_on_fork=False`` the child gets a snapshot, and with
    ``True``, here or in the settings, zeros. In the mode ``registration``, which needs DeepSpeed
    0.19.6, DeepSpeed's native back end allocates, and hostpin only registers.
    """
    if mode not in ("allocator", "registration"):
        raise InvalidInputError(f"{mode!r} is not allocator or registration")
    backend = os.environ.get(_BACKEND, "native")
    if mode == "registration" and backend.strip().lower() != "native":
        raise InvalidSettingError(
            f"the mode registration needs {_BACKEND}=native, and it is {backend!r}"
        )
    current = get_accelerator()
    stock = getattr(current, "_hostpin_stock", current)
    methods = _methods_for(mode, stock)
    devices = Devices(stock)
    uninstall()

    # DeepSpeed has already bound its op builders to the detected class, so that stays the base.
    subclass: Any = type(f"Hostpin{type(stock).__name__}", (methods, type(stock)), {})
    accelerator = subclass.__new__(subclass)
    vars(accelerator).update(
        vars(stock),
        _hostpin_stock=stock,
        _hostpin_devices=devices,
        _hostpin_wipe_on_fork=wipe_on_fork,
        _hostpin_chose_backend=mode == "registration" and _BACKEND not in os.environ,
    )
    if accelerator._hostpin_chose_backend:
        os.environ[_BACKEND] = "native"
    set_accelerator(accelerator)


def _methods_for(mode: str, stock: object) -> type:
    # The hook came together with the native back end and the present arguments of pin_memory.
    is_recent = hasattr(stock, "register_host_memory")
    if mode == "allocator":
        return Allocator if is_recent else OldAllocator
    if not is_recent:
        raise UnsupportedError(
            f"the mode registration needs DeepSpeed 0.19.6 or later, and this is "
            f"{deepspeed.__version__}; the mode allocator works here"
        )
    if os.environ.get(_REGISTER, "").strip().lower() in ("0", "false", "no", "off"):
        warn_once(f"the mode registration does nothing while {_REGISTER} is off")
    return Registration


def uninstall() -> None:
    """Puts DeepSpeed's own accelerator back. Tensors from the mode ``allocator`` stay valid.

    Those from the mode ``registration`` must be released first.
    """
    current = get_accelerator()
    if hasattr(current, "_hostpin_stock"):
        set_accelerator(current._hostpin_stock)
        if current._hostpin_chose_backend:
            os.environ.pop(_BACKEND, None)
