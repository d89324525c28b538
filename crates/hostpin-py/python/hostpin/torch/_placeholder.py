"""A device that computes nothing, so that PyTorch pins memory on a machine with no accelerator."""

import contextlib
import ctypes
import types

import torch

from .._errors import UnavailableError
from . import _build
from ._devices import PLACEHOLDER


def register(table: ctypes.c_void_p) -> None:
    """Takes PyTorch's PrivateUse1 slot. ``table`` is hostpin's C API."""
    native = _build.load(_build.SHIM / "placeholder.cpp").hostpin_torch_placeholder
    native.restype = ctypes.c_bool
    if torch._C._get_privateuse1_backend_name() != "privateuseone" or not native(table):
        raise UnavailableError("cannot register a placeholder: another back end has PrivateUse1")
    torch.utils.rename_privateuse1_backend(PLACEHOLDER)
    torch._register_device_module(PLACEHOLDER, _device_module())
    # DataLoader pins only if this is true. Code that asks the device's own module wants to compute
    # there, or to order a checkpoint's file for copies from there, so the module says no.
    torch.accelerator.is_available = lambda: True
    # Code that looks for a device that works, as a new process group does, must get the CPU.
    torch._C._get_accelerator = lambda: torch.device("cpu")
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device(
        "cpu" if check_available else PLACEHOLDER
    )
    # The device has no allocator, so its cache is empty and its statistics are zero.
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    # Until its first use, PyTorch ignores empty_host_cache.
    torch.accelerator.current_device_index()


def _device_module() -> types.ModuleType:
    """What PyTorch asks of the current accelerator even when every tensor is on the CPU."""

    def nothing(*_arguments: object, **_options: object) -> None:
        pass

    module = types.ModuleType(f"torch.{PLACEHOLDER}")
    vars(module).update(
        is_available=lambda: False,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=nothing,
        device=lambda device: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=nothing,
        get_rng_state=lambda device=None: torch.empty(0, dtype=torch.uint8, device="cpu"),
        set_rng_state=nothing,
        Stream=torch.Stream,
        Event=torch.Event,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: contextlib.nullcontext(),
        synchronize=nothing,
        empty_cache=nothing,
    )
    return module
