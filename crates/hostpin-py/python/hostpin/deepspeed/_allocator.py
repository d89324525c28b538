"""The mode ``allocator``: the five pinning methods of DeepSpeed's accelerator."""

import math
from collections.abc import Sequence
from typing import Any

from torch._subclasses.fake_tensor import is_fake

import torch

from .._errors import ForkedError, InvalidInputError
from ..torch._tensors import copy_without_doubling
from . import _blocks
from ._devices import Devices

try:
    from deepspeed.utils.pin_memory_tracker import track_pinned_memory
except ImportError:

    def track_pinned_memory(_nbytes: int) -> None:
        """Before 0.19.5, DeepSpeed does not count what it pins."""


class Allocator:
    """Mixed into DeepSpeed's accelerator class."""

    _hostpin_devices: Devices
    _hostpin_wipe_on_fork: bool | None

    def pin_memory(
        self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True
    ) -> torch.Tensor:
        if is_fake(tensor) or (make_copy and tensor.is_meta):
            return tensor
        pinned = self._hostpin_empty(
            tensor.shape if match_shape else [tensor.numel()], tensor.dtype
        )
        if make_copy:
            copy_without_doubling(pinned.view(tensor.shape), tensor)
        return pinned

    def pin_empty(self, *size: Any, dtype: torch.dtype, device: Any = "cpu") -> torch.Tensor:
        _require_host(device)
        as_one = len(size) == 1 and isinstance(size[0], Sequence)
        return self._hostpin_empty(size[0] if as_one else size, dtype)

    def pin_empty_like(
        self, tensor: torch.Tensor, device: Any = "cpu", dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        _require_host(device)
        return self._hostpin_empty(tensor.shape, dtype or tensor.dtype)

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        if not _has_host_memory(tensor):
            return False
        if tensor.untyped_storage().nbytes() == 0:
            return getattr(tensor, "ds_pinned", False)
        block = _blocks.live.get(tensor.untyped_storage().data_ptr())
        if block is not None:
            return block.is_pinned
        try:
            opened = list(self._hostpin_devices.opened.values())
            if any(device.query(tensor.data_ptr()).is_pinned for device in opened):
                return True
        except ForkedError:
            return False
        return bool(self._hostpin_devices.stock.is_pinned(tensor))

    def unpin_memory(self, tensor: torch.Tensor) -> bool:
        # ZeRO rebinds `.data`, and a copy of a tensor inherits its attributes.
        block = _blocks.live.get(getattr(tensor, "ds_pin_base", 0))
        if block is None or block.first_tensor != id(tensor):
            block = _blocks.live.get(tensor.data_ptr()) if _has_host_memory(tensor) else None
        if hasattr(tensor, "ds_pinned"):
            tensor.ds_pinned = False
        if block is None or block.unpinned:
            return False
        block.unpinned = True
        return True

    def _hostpin_empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        shape = [int(count) for count in shape]
        if min(shape, default=0) < 0:
            raise InvalidInputError(f"the shape {shape} has a negative size")
        nbytes = math.prod(shape) * dtype.itemsize
        track_pinned_memory(nbytes)
        if nbytes == 0:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            tensor.ds_pinned = True
            return tensor
        data, block = _blocks.allocate(self._hostpin_devices, nbytes, self._hostpin_wipe_on_fork)
        # Unlike a view, this has no base that would keep the storage after `.data` is rebound.
        tensor = torch.empty(0, dtype=dtype, device="cpu").set_(data.untyped_storage(), 0, shape)
        block.first_tensor = id(tensor)
        tensor.ds_pinned, tensor.ds_pin_base = block.is_pinned, tensor.data_ptr()
        return tensor


class OldAllocator(Allocator):
    """The same for DeepSpeed before 0.19.6, whose ``pin_memory`` has another argument."""

    def pin_memory(  # type: ignore[override]
        self, tensor: torch.Tensor, align_bytes: int = 1
    ) -> torch.Tensor:
        """``align_bytes=0`` asks for whole pages, on which every block of a page or more starts."""
        return super().pin_memory(tensor)


def _has_host_memory(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cpu and tensor.layout == torch.strided and not is_fake(tensor))


def _require_host(device: Any) -> None:
    if str(device).partition(":")[0] != "cpu":
        raise InvalidInputError(f"pinned tensors are on the cpu, not on {device!r}")
