"""Finds hostpin's accelerator and stream for PyTorch's."""

import functools
import os

import torch

from .._cuda_builds import cuda_driver
from .._errors import UnsupportedError
from .._native import Accelerator, Stream, drivers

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
    if any(driver.name == kind for driver in drivers()):
        return kind
    named = os.environ.get("HOSTPIN_DRIVER", "").partition(":")[0].strip().lower()
    return named if named not in ("", "host") else None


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
    if driver is None or os.environ.get("HOSTPIN_DRIVER", "").strip().lower() not in ("", driver):
        return Accelerator.auto()
    return accelerator_of(torch.device(kind, torch.accelerator.current_device_index()))


def current_stream(device: torch.device) -> torch.Stream:
    if device.type == "cuda":
        return torch.cuda.current_stream(device)
    return torch.accelerator.current_stream(device.index)


def borrow(stream: torch.Stream) -> Stream:
    if stream.device.type == "cuda" and not hasattr(stream, "cuda_stream"):
        # Before PyTorch 2.11, only CUDA's own class gives a stream's handle.
        names = ("stream_id", "device_index", "device_type")
        stream = torch.cuda.Stream(**{name: getattr(stream, name) for name in names})
    handle = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.native_handle
    return accelerator_of(stream.device).borrow_stream(handle, stream)
