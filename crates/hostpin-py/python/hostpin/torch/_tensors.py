"""Tensors in hostpin's pool, which is not reused while a stream may be using them.

PyTorch follows only the memory that its host allocator gave out. So these tensors have a class of
their own, which fences their memory after each operation that involves a device.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._errors import ForkedError, InvalidInputError
from .._native import Accelerator, HostMemory, Pool
from . import _devices

_from_capsule = torch._C._from_dlpack
_default_dtype = torch.get_default_dtype
_storage_of = torch.Tensor.untyped_storage
_plain_operations = torch._C.DisableTorchFunctionSubclass


def _is_carried(dtype: torch.dtype) -> bool:
    """Older versions of PyTorch know fewer of DLPack's types."""
    try:
        torch._C._to_dlpack(torch.empty(0, dtype=dtype, device="cpu"))
    except (BufferError, RuntimeError):
        return False
    return True


# The types that DLPack carries. Any other is allocated as integers of its size, and then viewed.
_NAMES = (
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "bool"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)
_NATIVE = {getattr(torch, name): name for name in _NAMES if _is_carried(getattr(torch, name))}
_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


class HostTensor(torch.Tensor):
    """A tensor from ``empty`` or ``pin``, or a view of one. Other results are plain tensors."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented
        with _plain_operations():
            given = list(_tensors_in((args, kwargs)))
            result = func(*args, **(kwargs or {}))
            made = list(_tensors_in(result))
            for tensor in made:
                if type(tensor) is torch.Tensor and _memory_of(tensor) is not None:
                    tensor.__class__ = HostTensor
            for device in {t.device for t in given + made if not (t.is_cpu or t.is_meta)}:
                for memory in map(_memory_of, given):
                    if memory is not None:
                        _keep(memory, _devices.current_stream(device))
            return result

    def _plain(self) -> torch.Tensor:
        with _plain_operations():
            plain = self.detach().requires_grad_(self.requires_grad)
        vars(plain).update(vars(self))
        return plain

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a plain tensor, so that loading it needs no hostpin."""
        return self._plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        plain = self._plain()
        # Copies are remembered by address, so the original must outlive the memo.
        memo.setdefault(id(memo), []).append(plain)
        return plain.__deepcopy__(memo)

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _memory_of(tensor: torch.Tensor) -> HostMemory | None:
    if not tensor.is_cpu or not torch._C._has_storage(tensor):
        return None
    return getattr(_storage_of(tensor), "_hostpin_memory", None)


def _keep(memory: HostMemory, stream: torch.Stream) -> None:
    if _devices.driver_for(stream.device.type) is None:
        memory.keep_until(stream.record_event().query)
    else:
        memory.keep_until(_devices.borrow(stream).fence())


def require_strided(tensor: torch.Tensor, verb: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"cannot {verb} a {type(tensor).__name__}: it is not a tensor")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise InvalidInputError(f"cannot {verb} a sparse, nested or meta tensor")


def extent(tensor: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return int((1 + sum((count - 1) * stride for count, stride in steps)) * tensor.element_size())


def empty(
    *size: Any,
    dtype: torch.dtype | None = None,
    strides: tuple[int, ...] | list[int] | None = None,
    pool: Pool | None = None,
    tag: str | None = None,
) -> torch.Tensor:
    """As ``torch.empty(*size, pin_memory=True)``, from ``pool`` or the default one.

    The policy decides what happens if it cannot be pinned. Its storage cannot be resized.
    """
    shape: Any = size[0] if len(size) == 1 else size
    if dtype is None:
        dtype = _default_dtype()
    name = _NATIVE.get(dtype)
    source = _devices.default_accelerator() if pool is None else pool
    if strides is None and tag is None:
        # Passing the keywords would add a twentieth to a warm call.
        memory = source.alloc(shape, name or _stand_in(dtype))
    else:
        memory = source.alloc(shape, name or _stand_in(dtype), strides=strides, tag=tag)
    tensor = _from_capsule(memory.__dlpack__())
    if name is None:
        tensor = tensor.view(dtype)
    _storage_of(tensor)._hostpin_memory = memory
    tensor.__class__ = HostTensor
    return tensor


def _stand_in(dtype: torch.dtype) -> str:
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, not {dtype!r}")
    if dtype in _QUANTIZED:
        raise InvalidInputError(f"a tensor of {dtype} needs a scale; make one, and register it")
    return _OF_SIZE[dtype.itemsize]


def pin(tensor: torch.Tensor, *, pool: Pool | None = None, tag: str | None = None) -> torch.Tensor:
    """A copy of ``tensor``, from any device, in pinned memory. Gradients flow through it.

    Like ``clone``, it keeps the strides of a dense tensor, and packs any other in the same order.
    """
    require_strided(tensor, "pin")
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    strides = torch.empty_like(like).stride()
    copy = empty(tensor.shape, dtype=tensor.dtype, strides=strides, pool=pool, tag=tag)
    with _plain_operations():
        if tensor.dtype in _NATIVE or tensor.is_complex() or tensor.requires_grad:
            copy.copy_(tensor)
        else:
            # PyTorch cannot copy some of the narrow types as themselves.
            bits = getattr(torch, _stand_in(tensor.dtype))
            copy.view(bits).copy_(tensor.view(bits))
    return copy


def is_pinned(tensor: torch.Tensor, accelerator: Accelerator | None = None) -> bool:
    """Whether its bytes are pinned, by anyone. In a forked child, none are."""
    with _plain_operations():
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_nested:
            return False
        start, nbytes = tensor.data_ptr(), extent(tensor)
    if nbytes == 0:
        return False
    try:
        accelerator = accelerator or _devices.default_accelerator()
        end = start + nbytes
        while start < end:
            found = accelerator.query(start)
            if not found.is_pinned:
                return False
            # Of someone else's registration, only the two ends can be asked about.
            start = found.range[1] if found.range else max(start + 1, end - 1)
    except ForkedError:
        return False
    return True


def record_stream(tensor: torch.Tensor, stream: torch.Stream | None = None) -> None:
    """Keeps the memory of ``tensor`` from reuse until the work now in ``stream`` has ended.

    Call it after work that ``HostTensor`` cannot see: a kernel given the address, or a copy through
    a parameter whose ``data`` it is. The default is the current stream.
    """
    with _plain_operations():
        memory = _memory_of(tensor)
    if memory is None:
        raise InvalidInputError("the tensor is not from hostpin.torch.empty or hostpin.torch.pin")
    if stream is None:
        kind = _devices.accelerator_type()
        if kind is None:
            return
        device = torch.device(kind, torch.accelerator.current_device_index())
        stream = _devices.current_stream(device)
    _keep(memory, stream)
