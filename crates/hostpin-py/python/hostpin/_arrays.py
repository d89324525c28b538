"""Reads the CUDA array interface, which PyTorch, CuPy and Numba offer on CUDA and ROCm."""

import math
from collections.abc import Mapping
from typing import Any

from ._errors import InvalidInputError, UnsupportedError


def device_extent(interface: Mapping[str, Any]) -> tuple[int, int, bool]:
    """The address and length of an array whose elements leave no gaps, and if it is writable."""
    address, read_only = interface["data"]
    shape, size = interface["shape"], int(interface["typestr"][2:])
    nbytes = math.prod(shape) * size
    if nbytes and interface.get("strides") is not None:
        expected = size
        for stride, count in sorted(zip(interface["strides"], shape, strict=True)):
            if count != 1 and stride != expected:
                raise InvalidInputError("the device's array is not contiguous")
            expected *= count
    return address, nbytes, not read_only


def producer_stream(interface: Mapping[str, Any], driver: str) -> int | None:
    """The driver's handle for the stream in which the array's framework works on it, if any."""
    stream = interface.get("stream")
    if stream is None:
        return None
    if not isinstance(stream, int) or not 0 < stream < 1 << 64:
        raise InvalidInputError(
            f"the device's array names {stream!r} as its stream, which must be None, 1 for the "
            "legacy default stream, 2 for the thread's own, or a stream's handle"
        )
    # Every vendor takes 0 for the legacy default stream, and not all of them take 1.
    if stream == 1:
        return 0
    if driver == "host":
        raise UnsupportedError("the host driver cannot wait for the stream of a device's array")
    return stream
