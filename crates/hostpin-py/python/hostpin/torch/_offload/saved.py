"""What autograd keeps in place of its tensors, and how their bytes leave the device and return.

What moves is a span of a storage, byte for byte. Each saved view gets its own strides and alignment
back, so the same kernels run and the gradients are the same to the bit.
"""

import ctypes
import functools
import sys
import weakref
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..._native import DeviceMemory, Engine, Event, Stream, Ticket
from .. import _devices
from .._tensors import extent

if TYPE_CHECKING:
    from .tracker import Entry

# Libraries choose kernels by a pointer's alignment, up to this.
_ALIGNMENT = 256


def _read_use_count(address: int) -> int:
    """Only the CUDA build of PyTorch 2.6 tells a storage's count, which follows its vtable."""
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


_use_count = getattr(torch._C, "_storage_Use_Count", _read_use_count)


def _references_from_users() -> int:
    """Newer versions of PyTorch refer to a storage's Python object while a tensor uses it."""
    tensor = torch.empty(0, device="meta")
    memory = tensor.untyped_storage()
    before = sys.getrefcount(memory)
    del tensor
    return before - sys.getrefcount(memory)


_FROM_USERS = _references_from_users()

Streams = tuple[torch.Stream | None, Stream]
"""One stream as PyTorch knows it, which on the CPU is not at all, and as hostpin does."""


@functools.cache
def _side_stream(device: torch.device) -> Streams:
    """Copies to the host start behind this stream, and the device's allocator waits for it."""
    if device.type == "cpu":
        return None, _devices.accelerator_of(device).stream()
    stream = torch.get_device_module(device).Stream(device)
    return stream, _devices.borrow(stream)


def current_stream(device: torch.device) -> Streams:
    if device.type == "cpu":
        return _side_stream(device)
    stream = _devices.current_stream(device)
    return stream, _devices.borrow(stream)


def is_capturing(streams: Streams) -> bool:
    return streams[0] is not None and streams[1].is_capturing()


class _Layout(NamedTuple):
    # This is in bytes, from the start of the storage in which the tensor was first saved.
    start: int
    shape: torch.Size
    strides: tuple[int, ...]
    is_conj: bool
    is_neg: bool


class Saved:
    """One saved tensor. With no ``storage`` it stays where it is."""

    __slots__ = ("__weakref__", "has_history", "layout", "position", "storage", "tensor", "version")
    # This is set once its bytes have left.
    layout: _Layout | None
    # This counts the tensors that its tracker was given before it.
    position: int

    def __init__(self, tensor: torch.Tensor):
        # Hooks turn off autograd's own check for writes. A detached tensor shares their count.
        self.version = tensor._version
        self.has_history = not tensor.is_leaf
        # A leaf is kept as itself, since ZeRO-3 replaces a parameter's data between the passes.
        self.tensor = tensor.detach() if self.has_history else tensor
        self.storage: Storage | None = None

    def is_plain(self) -> bool:
        """Whether it is a view of some bytes of one storage."""
        tensor = self.tensor
        return (
            tensor.layout is torch.strided
            and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
            and torch._C._has_storage(tensor)
            and tensor.numel() != 0
        )

    def unpack(self) -> torch.Tensor:
        tensor, storage = self.tensor, self.storage
        if tensor._version != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {tensor._version}, not {self.version}"
            )
        return tensor if storage is None else storage.entry.tracker.unpack(self, storage)


class Storage:
    """The bytes behind some saved tensors, wherever they are. Only those tensors keep it alive."""

    entry: "Entry"

    def __init__(self, memory: torch.UntypedStorage):
        self.memory: torch.UntypedStorage | None = memory
        self.device = memory.device
        self._ticket: Ticket | None = None
        # These saved tensors are still views of `memory`.
        self._views: set[weakref.ref[Saved]] = set()
        # These bytes of the first storage make the trips, and `memory` begins at this one of them.
        self._span: range | None = None
        self._origin = 0
        self._written: dict[int, Event] = {}
        self._saved_in: set[torch.Stream | None] = set()
        self._allocated_in: torch.Stream | None = None

    def add(self, saved: Saved, now: Streams) -> None:
        self._mark_written(now)
        self._saved_in.add(now[0])
        # Nobody else has this view, so it can be counted, and emptied later.
        saved.tensor, saved.storage, saved.layout = saved.tensor.detach(), self, None
        self._views.add(weakref.ref(saved, self._views.discard))

    def is_idle(self) -> bool:
        """Whether saved tensors alone keep it on the device, so that moving it would free it."""
        # Python's object for the storage is one more user of it. The program may share that object,
        # beside this class and the argument that is being counted.
        if self.memory is None or _use_count(self.memory._cdata) != len(self._views) + 1:
            return False
        return sys.getrefcount(self.memory) <= 2 + (_FROM_USERS if self._views else 0)

    def leave(self, engine: Engine, now: Streams) -> int:
        """Starts the copy to the host, and gives its length. A failure changes nothing."""
        assert self.memory is not None
        views = [saved for view in list(self._views) if (saved := view()) is not None]
        origin, span = self._origin, self._span
        starts = [origin + it.tensor.storage_offset() * it.tensor.element_size() for it in views]
        if span is None:
            ends = (start + extent(it.tensor) for start, it in zip(starts, views, strict=True))
            span = range(min(starts, default=0) // _ALIGNMENT * _ALIGNMENT, max(ends, default=0))
        data = self._empty(0).set_(self.memory, span.start - origin, (len(span),), (1,))
        side = _side_stream(self.device)[1]
        self._mark_written(now)
        for event in self._written.values():
            side.wait_for(event)
        # An operation saves its inputs before it queues the kernel that reads them.
        if (others := self._saved_in - {now[0]}) and _devices.defers_reuse(self.device):
            for stream in others:
                data.record_stream(stream)
        self._ticket = engine.offload(self._lend(data), side)
        for start, saved in zip(starts, views, strict=True):
            view = saved.tensor
            saved.layout = _Layout(start, view.shape, view.stride(), view.is_conj(), view.is_neg())
            view.data = torch.empty(0, dtype=view.dtype, device=self.device)
        self.memory, self._span, self._written = None, span, {}
        self._views.clear()
        return len(span)

    def hand_over(self) -> None:
        """Frees the memory behind its copy, so that an allocation on a full device waits for it."""
        side, data = _side_stream(self.device), self._lent()
        if self._ticket is not None and data is not None and _devices.defers_reuse(self.device):
            data.record_stream(side[0])
            self._ticket.release_in_stream(side[1])

    def has_left(self, wait: bool) -> bool:
        assert self._ticket is not None
        if wait:
            self._ticket.wait()
        return wait or self._ticket.place() == "host"

    def prefetch(self, now: Streams) -> int:
        """Starts the copy back, and gives its length."""
        assert self._ticket is not None
        self._allocated_in = now[0]
        self._ticket.prefetch(now[1], self._allocate)
        return self._ticket.nbytes

    def restore(self, now: Streams) -> None:
        """Makes prefetched bytes ready for the work that follows in this stream."""
        assert self._ticket is not None
        restore = self._ticket.restore if now[0] is None else self._ticket.restore_in_stream
        # Only the result keeps the tensor alive.
        lent = restore(now[1], self._allocate)
        data = self._lent()
        assert data is not None and self._span is not None
        self._origin = self._span.start - data.storage_offset()
        self.memory, self._ticket = data.untyped_storage(), None
        del lent
        if now[0] is not None and now[0] != self._allocated_in:
            data.record_stream(now[0])
        self._mark_written(now)

    def view(self, saved: Saved, now: Streams) -> torch.Tensor:
        """A new tensor for ``saved``, whose bytes are on the device."""
        if saved.layout is None:
            return saved.tensor.detach()
        like, layout = saved.tensor, saved.layout
        offset = (layout.start - self._origin) // like.element_size()
        tensor = like.new_empty(0).set_(self.memory, offset, layout.shape, layout.strides)
        if now[0] is not None:
            for stream_id, event in self._written.items():
                if stream_id != now[0].stream_id:
                    now[1].wait_for(event)
            if now[0] != self._allocated_in:
                tensor.record_stream(now[0])
        tensor = tensor.conj() if layout.is_conj else tensor
        # The result shares the count of writes with the tensor that was saved.
        result = like.detach()
        result.data = tensor._neg_view() if layout.is_neg else tensor
        return result

    def _mark_written(self, now: Streams) -> None:
        if now[0] is not None:
            self._written[now[0].stream_id] = now[1].record()

    def _empty(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def _allocate(self, nbytes: int) -> DeviceMemory:
        return self._lend(self._empty(nbytes))

    def _lend(self, data: torch.Tensor) -> DeviceMemory:
        # Only the engine keeps it alive, so it is freed as soon as the engine lets go.
        self._lent = weakref.ref(data)
        return _devices.accelerator_of(self.device).borrow_device(data.data_ptr(), len(data), data)
