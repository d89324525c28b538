"""Routes DeepSpeed's pinning through hostpin. Call ``install()`` before ``initialize``."""

import os
from typing import Any, Literal

from deepspeed.accelerator import get_accelerator, set_accelerator

from .._errors import InvalidInputError, InvalidSettingError
from ._allocator import Allocator
from ._devices import Devices
from ._registration import Registration

__all__ = ["install", "uninstall"]

_BACKEND = "DS_PIN_MEMORY_BACKEND"


def install(
    mode: Literal["allocator", "registration"] = "allocator", *, wipe_on_fork: bool | None = None
) -> None:
    """Replaces DeepSpeed's accelerator with one that pins through hostpin. No device is opened.

    In the mode ``allocator``, every pinned tensor comes from a hostpin pool. A forked child can
    read it, unless ``wipe_on_fork`` is turned on here or in the settings. In the mode
    ``registration``, DeepSpeed's native back end allocates, and hostpin only registers.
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
    devices = Devices(stock)
    uninstall()

    methods = Allocator if mode == "allocator" else Registration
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


def uninstall() -> None:
    """Puts DeepSpeed's own accelerator back. Tensors from the mode ``allocator`` stay valid.

    Those from the mode ``registration`` must be released first.
    """
    current = get_accelerator()
    if hasattr(current, "_hostpin_stock"):
        set_accelerator(current._hostpin_stock)
        if current._hostpin_chose_backend:
            os.environ.pop(_BACKEND, None)
