"""Finds hostpin's accelerator and stream for PyTorch's."""

import functools
import os
import sys
from collections.abc import Callable

import torch

from .._cuda_builds import cuda_driver
from .._errors import UnavailableError, UnsupportedError
from .._native import Accelerator, DriverInfo, Stream, drivers

PLACEHOLDER = "hostpin"
"""The type of the device that ``install(placeholder=True)`` registers."""


def accelerator_type() -> str | None:
    """The type of PyTorch's accelerator, if it has one that works and computes."""
    if not torch.accelerator.is_available():
        return None
    kind = str(torch.accelerator.current_accelerator().type)
    return None if kind == PLACEHOLDER else kind


@functools.cache
def driver_for(kind: str) -> str | None:
    """The driver that knows the streams and addresses of PyTorch's devices of this type."""
    if kind == "cuda" and cuda_driver() != "cuda":
        return cuda_driver()
    named = os.environ.get("HOSTPIN_DRIVER", "").partition(":")[0].strip().lower()
    own = next((driver for driver in drivers() if driver.name == kind), None)
    if own is not None and kind in ("npu", "xpu") and own.source == "built-in":
        # These devices are also served through another driver, or with PyTorch's own events.
        if named in ("", "host", kind):
            return kind if _borrows_streams(own) else None
    elif own is not None:
        return kind
    return named if named not in ("", "host") else None


def _borrows_streams(driver: DriverInfo) -> bool:
    try:
        return "borrowed-streams" in driver.devices()[0].capabilities
    except UnavailableError:
        return False


def require_driver(kind: str) -> str:
    driver = driver_for(kind)
    if driver is None:
        raise UnsupportedError(
            f"no driver is known for PyTorch's {kind} devices; name theirs in HOSTPIN_DRIVER"
        )
    return driver


@functools.cache
def accelerator_of(device: torch.device) -> Accelerator:
    if device.type == "cpu":
        return Accelerator.open("host")
    return Accelerator.open(f"{require_driver(device.type)}:{device.index}")


@functools.cache
def default_accelerator() -> Accelerator:
    """PyTorch's current device at first need, unless ``HOSTPIN_DRIVER`` says otherwise."""
    kind = accelerator_type()
    driver = None if kind is None else driver_for(kind)
    named = os.environ.get("HOSTPIN_DRIVER", "").strip().lower()
    if kind is None or driver is None or named not in ("", driver):
        return Accelerator.auto()
    return accelerator_of(torch.device(kind, device_in_use(kind)))


def cuda_contexts() -> list[int]:
    """The CUDA devices that this process uses. Touching any other would make a context on it."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return [index for index in indices if torch._C._cuda_hasPrimaryContext(index)]


def device_in_use(kind: str) -> int:
    """This thread's device, unless only others are in use. A new thread starts on device 0."""
    current = int(torch.accelerator.current_device_index())
    used = cuda_contexts() if kind == "cuda" else []
    return current if current in used or not used else used[0]


def current_stream(device: torch.device) -> torch.Stream:
    if device.type == "cuda":
        return torch.cuda.current_stream(device)
    return torch.accelerator.current_stream(device.index)


def borrow(stream: torch.Stream) -> Stream:
    """Asks for the handle each time: torch_npu launches its queued work when it is asked."""
    kind = stream.device.type
    own, name = getattr(getattr(torch, kind, None), "Stream", None), f"{kind}_stream"
    if own is not None and hasattr(own, name) and not isinstance(stream, own):
        # With Biren's plugin, and with any before PyTorch 2.11, only this class gives the handle.
        fields = ("stream_id", "device_index", "device_type")
        stream = own(**{field: getattr(stream, field) for field in fields})
    names = (it for it in (name, "cuda_stream") if hasattr(type(stream), it))
    handle = getattr(stream, next(names, "native_handle"))
    return accelerator_of(stream.device).borrow_stream(handle, stream)


def capture_test(device: torch.device) -> Callable[[], bool]:
    """The back end's own quick way to tell whether the current stream is being captured."""
    return getattr(torch.get_device_module(device), "is_current_stream_capturing", lambda: False)


def defers_reuse(device: torch.device) -> bool:
    """Whether the device's allocator heeds ``record_stream``. One that a user plugs in need not."""
    backend = getattr(torch.get_device_module(device), "get_allocator_backend", lambda: "native")
    return device.type != "cpu" and backend() != "pluggable"


def free_bytes(device: torch.device) -> int:
    """How much more PyTorch could allocate there, or a vast number if it does not say."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info") or not defers_reuse(device):
        return sys.maxsize
    free, total = module.mem_get_info(device)
    share = getattr(module, "get_per_process_memory_fraction", lambda _: 1)(device)
    most = min(free + module.memory_reserved(device), total * share)
    return int(most - module.memory_allocated(device))
