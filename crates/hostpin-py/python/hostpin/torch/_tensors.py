"""Tensors in hostpin's pool, which is not reused while a stream may be using them.

PyTorch reports copies only to its host allocator. Unless that is hostpin, a dead storage's memory
goes into quarantine, which covers the copies through any alias. These tensors also have a class of
their own, which fences their memory after each operation that involves a device. That covers a
graph that is younger than the tensor, and the devices that their back end does not list.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from .._errors import ForkedError, InvalidInputError
from .._native import Accelerator, HostMemory, Pool, page_out_of_file
from . import _devices, _graphs, _install, _quarantine, _subclasses
from ._subclasses import plain_operations as _plain_operations

_from_capsule = torch._C._from_dlpack
_default_dtype = torch.get_default_dtype
_storage_of = torch.Tensor.untyped_storage

# A mapped file is copied in pieces of this size, each of which leaves RAM before the next is read.
_PIECE_BYTES = 16 << 20
# For less than this, asking whether it is a file would cost more than the copy.
_LEAST_PAGED_OUT = 256 << 10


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
        others = [other for other in types if not issubclass(cls, other)]
        if others:
            result = _as_plain_tensors(func, others, args, kwargs or {})
        with _plain_operations():
            given = list(_tensors_in((args, kwargs)))
            if not others:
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


def _as_plain_tensors(
    func: Callable[..., Any], others: Sequence[Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Lets the other classes handle a call, as they would if a HostTensor had no class."""
    for other in others:
        result = other.__torch_function__(func, tuple(others), args, kwargs)
        if result is not NotImplemented:
            return result
    return NotImplemented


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
    kind, quarantine = stream.device.type, _quarantine.of_pytorch()
    if quarantine and _graphs.capturing_here(kind) and _is_current(stream):
        # The graph takes the lease, and so lets the memory go when it is destroyed.
        _quarantine.Lease(quarantine, memory)
    elif _devices.driver_for(kind) is None:
        memory.keep_until(stream.record_event().query)
    else:
        memory.keep_until(_devices.borrow(stream).fence())


def _is_current(stream: torch.Stream) -> bool:
    current = torch.accelerator.current_stream()
    return (stream.device, stream.stream_id) == (current.device, current.stream_id)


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
    storage = _storage_of(tensor)
    storage._hostpin_memory = memory
    if _install.needs_lease() and (quarantine := _quarantine.of_pytorch()):
        storage._hostpin_lease = _quarantine.Lease(quarantine, memory)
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
    A subclass keeps its class, and a wrapper gets pinned copies of the tensors that it wraps.
    """
    parts = _subclasses.payload(tensor, "pin")
    copy = functools.partial(_pinned_copy, pool=pool, tag=tag)
    if type(tensor) in (torch.Tensor, torch.nn.Parameter, HostTensor):
        return copy(parts[0])
    return _subclasses.rebuilt(tensor, copy)


def _pinned_copy(tensor: torch.Tensor, pool: Pool | None, tag: str | None) -> torch.Tensor:
    like = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
    strides = torch.empty_like(like).stride()
    copy = empty(tensor.shape, dtype=tensor.dtype, strides=strides, pool=pool, tag=tag)
    with _plain_operations():
        if tensor.dtype in _NATIVE or tensor.is_complex() or tensor.requires_grad:
            copy_without_doubling(copy, tensor)
        else:
            # PyTorch cannot copy some of the narrow types as themselves.
            bits = getattr(torch, _stand_in(tensor.dtype))
            copy_without_doubling(copy.view(bits), tensor.view(bits))
    return copy


def copy_without_doubling(to: torch.Tensor, source: torch.Tensor) -> None:
    """Copies. If ``source`` lies in a mapped file, as with ``mmap=True``, that then leaves RAM."""
    if source.nbytes < _LEAST_PAGED_OUT or not source.is_cpu or not _may_be_file(source):
        to.copy_(source)
        return
    pieces: Iterable[tuple[torch.Tensor, torch.Tensor]] = [(to, source)]
    has_gradient = source.requires_grad and torch.is_grad_enabled()
    if source.is_contiguous() and to.is_contiguous() and not has_gradient:
        count = _PIECE_BYTES // source.element_size()
        pieces = zip(to.view(-1).split(count), source.view(-1).split(count), strict=True)
    for target, piece in pieces:
        target.copy_(piece)
        page_out_of_file(piece.data_ptr(), extent(piece))


def _may_be_file(tensor: torch.Tensor) -> bool:
    """This rules out PyTorch's own allocations and a loader's batches without asking the kernel."""
    storage = _storage_of(tensor)
    if not storage.is_shared():
        return not storage.resizable()
    try:
        # Unlike a mapped file, shared memory keeps its descriptor open.
        return bool(storage._get_shared_fd() < 0)
    except RuntimeError:
        return False


def is_pinned(tensor: torch.Tensor, accelerator: Accelerator | None = None) -> bool:
    """Whether its bytes, or all that it wraps, are pinned by anyone. Not in a forked child."""
    try:
        parts = [part for part in _subclasses.payload(tensor, "examine") if part.numel()]
        if not parts or not all(part.is_cpu for part in parts):
            return False
    except InvalidInputError:
        return False
    try:
        accelerator = accelerator or _devices.default_accelerator()
        return all(_is_pinned(accelerator, part.data_ptr(), extent(part)) for part in parts)
    except ForkedError:
        return False


def _is_pinned(accelerator: Accelerator, start: int, nbytes: int) -> bool:
    end = start + nbytes
    while start < end:
        found = accelerator.query(start)
        if not found.is_pinned:
            return False
        # Of someone else's registration, only the two ends can be asked about.
        start = found.range[1] if found.range else max(start + 1, end - 1)
    return True


def record_stream(tensor: torch.Tensor, stream: torch.Stream | None = None) -> None:
    """Keeps the memory of ``tensor`` from reuse until the work now in ``stream`` has ended.

    Call it after work that PyTorch does not know of, such as a kernel that was given the address.
    The default is the current stream.
    """
    found = map(_memory_of, _subclasses.payload(tensor, "record a stream for"))
    memories = [memory for memory in found if memory is not None]
    if not memories:
        raise InvalidInputError("the tensor is not from hostpin.torch.empty or hostpin.torch.pin")
    if stream is None:
        kind = _devices.accelerator_type()
        if kind is None:
            return
        stream = _devices.current_stream(torch.device(kind, _devices.device_in_use(kind)))
    for memory in memories:
        _keep(memory, stream)
