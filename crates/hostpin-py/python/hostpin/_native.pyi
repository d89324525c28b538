"""The reference for the classes and functions that are written in Rust.

A size is a number of bytes, or text such as ``"64MiB"``. Every call releases the GIL while it
works, and every object may be used from any thread.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack, final

from _typeshed import ReadableBuffer, WriteableBuffer
from typing_extensions import disjoint_base

from ._errors import Error

_Size: TypeAlias = int | str
_Counts: TypeAlias = int | tuple[int, ...] | list[int]
_Policy: TypeAlias = Literal["require", "prefer", "never"]
_State: TypeAlias = Literal["registered", "locked", "foreign", "pageable"]
_Reason: TypeAlias = Literal[
    "budget", "memlock", "driver", "policy", "empty", "managed", "forked", "partial"
]
_Numa: TypeAlias = Literal["device", "off", "interleave"] | int
_Location: TypeAlias = Literal["host", "device"]
_Fence: TypeAlias = StreamFence | Event | Transfer | Gate | Callable[[], object]
_Parts: TypeAlias = Iterable[tuple[int, int, int]]
# A DeviceMemory, or a contiguous array with __cuda_array_interface__.
_OnDevice: TypeAlias = DeviceMemory | Any
_Allocate: TypeAlias = Callable[[int], _OnDevice]

class _PinOptions(TypedDict, total=False):
    policy: _Policy | None
    """What happens if it cannot be pinned."""
    chunk: _Size | None
    """Registers at most this much in a call. Only hostpin's copies may cross a border."""
    record: _Size | None
    """Puts chunk borders only at multiples of this."""
    mapped: bool
    """Gives each chunk a device address. A failure to pin is then always an error."""
    read_only: bool
    """Says that the device only reads it."""
    tag: str | None
    """Counts it under this name in the statistics."""
    numa: _Numa | None
    huge_pages: bool | None
    wipe_on_fork: bool
    """Makes a forked child see zeros in place of new private memory."""
    progress: Callable[[int, int, int], object] | None
    """Gets the total, faulted-in and registered bytes. An exception cancels the pin."""
    share_on_fork: bool | None
    """Makes a forked child share new memory that a device's driver pins, in place of a copy."""
    dont_dump: bool
    """Leaves new memory out of core dumps."""

class _RegionOptions(_PinOptions, total=False):
    vendor_alloc: bool
    """Takes new anonymous memory from the vendor's own pinned allocator."""
    background: bool
    """Returns as soon as it is charged, and pins it from the front on another thread."""
    max_size: _Size | None
    """Keeps addresses for it to ``grow`` to this size."""
    only: Iterable[tuple[_Size, _Size]] | None
    """Pins only these parts, each an offset and a length. Copies elsewhere are staged."""
    huge_page_size: _Size | None
    """Takes it from the kernel's reserve of huge pages of this size, such as ``1GiB``."""

class _EngineOptions(TypedDict, total=False):
    pin_memory: bool
    """Whether host buffers are pinned. They are by default."""
    min_bytes: _Size
    """Smaller buffers stay on the device. The default is 1024."""
    max_in_flight_bytes: _Size
    """The most being copied in each direction. The default is 1 GiB."""
    wipe_on_fork: bool
    """Whether a forked child sees zeros in place of the host buffers. It does by default."""
    tag: str
    """The name of the host buffers in the statistics. The default is ``offload``."""

class _Offload(TypedDict):
    buffer: str
    away_from: int
    away_until: int

__version__: str

@final
class Accelerator:
    """One device of one driver. It stays open until the process ends."""

    @staticmethod
    def auto() -> Accelerator:
        """The device that ``HOSTPIN_DRIVER`` names, or device 0 of the best driver that works."""
    @staticmethod
    def open(name: str) -> Accelerator:
        """The device called ``NAME``, ``NAME:NUMBER`` or ``NAME:PCI_ADDRESS``, with no fallback."""
    @property
    def driver(self) -> str: ...
    @property
    def ordinal(self) -> int: ...
    @property
    def info(self) -> DeviceInfo: ...
    def pin_limit(self) -> int:
        """The most bytes that could be pinned: the budget, or ``RLIMIT_MEMLOCK`` if lower."""
    def query(self, address: int) -> AddressInfo:
        """Looks up any host address. It is never read."""
    def alloc(
        self,
        shape: _Counts | str,
        dtype: object = None,
        *,
        strides: _Counts | None = None,
        align: _Size | None = None,
        zeroed: bool = False,
        tag: str | None = None,
        policy: _Policy | None = None,
        wait: float = 0.0,
    ) -> Buffer:
        """``Pool.alloc`` on the default pool."""
    def pool(self) -> Pool:
        """The default pool."""
    def new_pool(
        self,
        name: str | None = None,
        *,
        policy: _Policy | None = None,
        numa: _Numa | None = None,
        huge_pages: bool | None = None,
        wipe_on_fork: bool | None = None,
        vendor_alloc: bool | None = None,
        max_cached: _Size | None = None,
        max_pinned: _Size | None = None,
        share_on_fork: bool | None = None,
    ) -> Pool:
        """A separate pool. What is not given follows the settings.

        ``max_pinned`` caps what this pool has pinned at once. At the cap, ``policy`` decides.
        """
    def region(self, backing: Backing | _Size, **options: Unpack[_RegionOptions]) -> Region:
        """Maps ``backing``, faults it in on several threads, and pins it."""
    def register(self, owner: ReadableBuffer, **options: Unpack[_PinOptions]) -> Region:
        """Pins a contiguous buffer where it lies. The region keeps it from being freed or moved."""
    def register_region(
        self, address: int, nbytes: _Size, owner: object, **options: Unpack[_PinOptions]
    ) -> Region:
        """Pins bytes that stay mapped for as long as ``owner`` lives. That is not checked."""
    def register_host_memory(
        self, address: int, nbytes: _Size, **options: Unpack[_PinOptions]
    ) -> _State:
        """Pins bytes that you keep mapped until ``unregister_host_memory``.

        Every success is undone by one such call, even if the state is pageable or foreign.
        """
    def unregister_host_memory(self, address: int) -> None:
        """Undoes the latest registration at ``address``. After a failure it may be repeated."""
    def alloc_unified(
        self,
        shape: _Counts | str,
        dtype: object = None,
        *,
        kind: Literal["host-mapped", "managed"] = ...,
        **options: Unpack[_PinOptions],
    ) -> Unified:
        """Zeroed memory that kernels address in place. By default it is host-mapped."""
    def alloc_device(self, nbytes: _Size) -> DeviceMemory: ...
    def borrow_device(self, address: int, nbytes: _Size, owner: object = None) -> DeviceMemory:
        """Stands for a framework's device memory. A copy keeps ``owner`` until it ends."""
    def borrow_host(self, address: int, nbytes: _Size, owner: object = None) -> BorrowedHost:
        """Stands for host memory with no buffer protocol. A copy keeps ``owner`` until it ends."""
    def stream(self) -> Stream:
        """A new stream, which waits for no other."""
    def borrow_stream(self, handle: int, owner: object = None) -> Stream:
        """Stands for a framework's stream, given as the vendor's handle. 0 is the default one."""

@final
class DeviceInfo:
    """What a driver states about a device."""

    @property
    def name(self) -> str: ...
    @property
    def pci_id(self) -> str | None: ...
    @property
    def total_memory(self) -> int | None: ...
    @property
    def capabilities(self) -> list[str]: ...
    @property
    def traits(self) -> list[str]: ...
    @property
    def alignment(self) -> int: ...
    @property
    def max_registration(self) -> int | None: ...
    @property
    def max_registration_count(self) -> int | None: ...

@final
class AddressInfo:
    """What is known about an address in host memory."""

    @property
    def state(self) -> _State: ...
    @property
    def is_pinned(self) -> bool: ...
    @property
    def reason(self) -> _Reason | None: ...
    @property
    def kind(self) -> Literal["pinned", "host-mapped", "managed"] | None: ...
    @property
    def range(self) -> tuple[int, int] | None:
        """The start and end of the registration around it, if hostpin made one."""

@final
class DriverInfo:
    """A driver that hostpin knows, whether or not it works here."""

    @property
    def name(self) -> str: ...
    @property
    def source(self) -> str: ...
    def describe(self) -> str:
        """Starts the driver, and describes its vendor's library."""
    def devices(self) -> list[DeviceInfo]:
        """Starts the driver, and lists its devices without opening any."""

@final
class Pool:
    """A pool of pinned memory. All pools share the process's budget."""

    def alloc(
        self,
        shape: _Counts | str,
        dtype: object = None,
        *,
        strides: _Counts | None = None,
        align: _Size | None = None,
        zeroed: bool = False,
        tag: str | None = None,
        policy: _Policy | None = None,
        wait: float = 0.0,
    ) -> Buffer:
        """Allocates an array. Unless ``zeroed``, it holds whatever its last user left.

        ``dtype`` is a name such as ``"bfloat16"``, or NumPy's or PyTorch's own object. The default
        is bytes. ``strides`` count elements. Where a limit is reached, it waits up to ``wait``
        seconds for memory to come back before ``policy`` decides.
        """
    def reserve(self, nbytes: _Size) -> None:
        """Pins that much more now, so that later allocations need no driver call."""
    def trim(self) -> None: ...
    def stats(self) -> dict[str, Any]: ...
    @property
    def accelerator(self) -> Accelerator: ...

@disjoint_base
class HostMemory:
    """An array in hostpin's memory, with the buffer protocol and DLPack.

    The bytes live until it and all its views and exports have gone.
    """

    @property
    def address(self) -> int:
        """The first element's address, or 0 if there is none."""
    @property
    def nbytes(self) -> int: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]:
        """In elements, as in PyTorch and DLPack."""
    @property
    def is_writable(self) -> bool: ...
    @property
    def state(self) -> _State: ...
    @property
    def is_pinned(self) -> bool: ...
    @property
    def reason(self) -> _Reason | None:
        """Why it is pageable, in a word."""
    @property
    def why_pageable(self) -> Error | None:
        """The failure that left it pageable."""
    def view(
        self,
        shape: _Counts | str | None = None,
        dtype: object = None,
        *,
        offset: _Size = ...,
        strides: _Counts | None = None,
    ) -> HostMemory:
        """The same bytes from ``offset`` on, as another array. By default, all the rest."""
    def keep_until(self, fence: _Fence) -> None:
        """Keeps the bytes from being reused or unpinned, once dropped, until ``fence`` has passed.

        A callable says whether the work has ended, and must not block. Its first yes is final.
        """
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __len__(self) -> int: ...

@final
class Buffer(HostMemory):
    """Memory from a pool, to which it returns."""

@final
class Region(HostMemory):
    """Long-lived bytes that are pinned outside the pools."""

    @property
    def ready_bytes(self) -> int:
        """How many bytes are pinned so far, from the front."""
    def wait_ready(self) -> bool:
        """Waits until no more is being pinned, and says whether all was pinned that was to be.

        It raises a cancellation, or a failure that the policy does not allow. The bytes and their
        copies work all the same. Ctrl-C ends the wait, and not the pinning.
        """
    def grow(self, new_size: _Size) -> None:
        """Lengthens it in place, up to its ``max_size``. Views keep the lengths that they have."""
    def chunks(self, accelerator: Accelerator | None = None) -> list[Chunk]:
        """Its registrations, in order, with the addresses that ``accelerator`` uses."""
    def new_pool(self, name: str | None = None) -> Pool:
        """A pool that cuts its buffers from this region, each from within one chunk.

        It never grows: when it is full, ``alloc`` raises under any policy. The region's memory
        stays, and ``close`` raises, until the pool, its buffers and their fences have gone.
        """
    @property
    def notes(self) -> list[str]:
        """What was asked for and not had, such as huge pages, with the reasons."""
    @property
    def fd(self) -> int | None:
        """The descriptor of the file or shared memory behind it. The region owns it."""
    @property
    def closed(self) -> bool: ...
    def close(self) -> None:
        """Unpins it now. Raises ``InUseError`` while a view, a transfer or a fence needs it.

        After any error it is still open. If it has exported a buffer, its bytes stay mapped until
        this object has gone.
        """
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Backing:
    """What a region is made of. New memory holds zeros."""

    @staticmethod
    def anonymous(nbytes: _Size) -> Backing: ...
    @staticmethod
    def huge_pages(nbytes: _Size) -> Backing:
        """Memory from the kernel's reserve of huge pages, or else anonymous, with a note."""
    @staticmethod
    def memfd(nbytes: _Size) -> Backing:
        """Shared memory with no name, which other processes reach through ``Region.fd``."""
    @staticmethod
    def shared(name: str, nbytes: _Size) -> Backing:
        """POSIX shared memory, created by whoever comes first. It lasts until ``unlink_shared``."""
    @staticmethod
    def transient(name: str, nbytes: _Size) -> Backing:
        """The same as ``shared``, but it is freed once its last user has gone or been killed."""
    @staticmethod
    def file(path: str | os.PathLike[str], *, writable: bool = False) -> Backing: ...
    @staticmethod
    def fd(fd: int) -> Backing:
        """The whole of an open file. The descriptor is duplicated."""

@final
class Chunk:
    """One registration's part of some memory. Other people's copies must stay within one."""

    @property
    def offset(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def host_address(self) -> int: ...
    @property
    def device_address(self) -> int | None:
        """Where kernels find it, if the memory is mapped."""

@final
class Unified(HostMemory):
    """Memory that kernels address in place. Keep it while they do, or give it their fence."""

    @property
    def kind(self) -> Literal["host-mapped", "managed"]: ...
    def chunks(self, accelerator: Accelerator | None = None) -> list[Chunk]: ...
    def advise(
        self, advice: str, location: _Location = "device", accelerator: Accelerator | None = None
    ) -> None:
        """Tells the vendor how managed memory will be used.

        ``advice`` is ``set-`` or ``unset-``, and then ``read-mostly``, ``preferred-location`` or
        ``accessed-by``.
        """
    def prefetch(self, stream: Stream, location: _Location = "device") -> None:
        """Puts a migration of managed memory in ``stream``."""

@final
class DeviceMemory:
    """The device's end of a copy."""

    @property
    def address(self) -> int | None:
        """``None`` where the driver's memory has only opaque handles."""
    @property
    def nbytes(self) -> int: ...
    @property
    def accelerator(self) -> Accelerator: ...

@final
class BorrowedHost:
    """The host's end of a copy, named by its address."""

    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

@final
class Stream:
    """A queue whose work runs in order, while the caller goes on.

    Pinned memory is copied asynchronously, and other memory is staged. A copy keeps both of its
    ends alive, but does not stop you from writing to them. If an array names a stream in its
    ``__cuda_array_interface__``, the copy is ordered with that stream's work too.
    """

    def upload(self, source: ReadableBuffer | BorrowedHost, to: _OnDevice) -> Transfer: ...
    def download(self, source: _OnDevice, to: WriteableBuffer | BorrowedHost) -> Transfer: ...
    def upload_parts(
        self, source: ReadableBuffer | BorrowedHost, to: _OnDevice, parts: _Parts
    ) -> Transfer:
        """Copies each ``(host_offset, device_offset, nbytes)``, in no order, with one fence."""
    def download_parts(
        self, source: _OnDevice, to: WriteableBuffer | BorrowedHost, parts: _Parts
    ) -> Transfer:
        """As ``upload_parts``, the other way."""
    def record(self) -> Event:
        """Marks the end of the work now in the stream."""
    def fence(self) -> StreamFence:
        """A fence for the work now in the stream. It cannot fail, even in a captured stream."""
    def wait_for(self, event: Event) -> None:
        """Makes later work in the stream wait for ``event``. The caller does not wait."""
    def synchronize(self) -> None: ...
    def is_capturing(self) -> bool: ...
    @property
    def raw_handle(self) -> int | None:
        """The vendor's own handle, unless the driver's streams are its own invention."""
    @property
    def accelerator(self) -> Accelerator: ...

@final
class Transfer:
    """A copy that may not have ended. Dropping it never blocks, and is safe."""

    def is_done(self) -> bool: ...
    def wait(self) -> None: ...
    def precede(self, stream: Stream) -> None:
        """Makes later work in ``stream`` wait for the copy. The caller does not wait."""
    def fence(self) -> StreamFence: ...

@final
class Event:
    """A point in a stream's work."""

    def is_done(self) -> bool: ...
    def wait(self) -> None: ...

@final
class StreamFence:
    """The end of the work that was in a stream."""

    def has_passed(self) -> bool: ...

@final
class Gate:
    """A fence that passes once it is opened. It is for this package's own use."""

    def open(self) -> None: ...

@final
class Plan:
    """How to run a graph, and the memory that this takes. The fields are ``hostpin plan``'s."""

    @property
    def peak_bytes(self) -> int: ...
    @property
    def timeline(self) -> list[int]: ...
    @property
    def order(self) -> list[int]: ...
    @property
    def reuse(self) -> list[tuple[str, str]]: ...
    @property
    def offloads(self) -> list[_Offload]: ...
    @property
    def host_bytes(self) -> int: ...
    @property
    def moved_bytes(self) -> int: ...
    @property
    def stall_seconds(self) -> float: ...
    def to_json(self) -> str: ...
    def summary(self) -> str: ...
    def svg(self) -> str: ...

@final
class Report:
    """What can be pinned here. ``str`` gives the text of ``hostpin doctor``."""

    @property
    def selected(self) -> str | None: ...
    @property
    def budget_bytes(self) -> int: ...
    @property
    def is_satisfied(self) -> bool:
        """Whether ``need`` and ``require`` are both met."""
    @property
    def unmet(self) -> list[str]:
        """A sentence for each that is not."""
    def to_dict(self) -> dict[str, Any]:
        """Everything, with the keys of ``hostpin doctor --json``."""

@final
class Engine:
    """Puts device memory away in host memory, and brings it back, while the device computes."""

    def __new__(cls, accelerator: Accelerator, **options: Unpack[_EngineOptions]) -> Self: ...
    def offload(self, memory: _OnDevice, stream: Stream) -> Ticket:
        """Starts copying ``memory`` to the host, after the work now in ``stream``.

        Later work in ``stream`` does not wait, and must not write the memory. The engine keeps a
        reference to it until one of its calls finds that the copy has ended.
        """
    def collect(self) -> None:
        """Lets go of the device memory of every offload that has ended. It waits for no copy."""
    def synchronize(self) -> None:
        """Waits for every copy started so far, and collects."""
    def stats(self) -> dict[str, Any]: ...
    def pool(self) -> Pool: ...
    @property
    def options(self) -> dict[str, Any]: ...
    @property
    def accelerator(self) -> Accelerator: ...

@final
class Ticket:
    """The data of one offloaded buffer. After any error it still has the data.

    ``allocate`` gives device memory for a number of bytes. It is not called if the ticket still
    holds the memory that was offloaded. The default is ``Accelerator.alloc_device``.
    """

    @property
    def nbytes(self) -> int: ...
    @property
    def host_state(self) -> _State | None:
        """The state of its host buffer, or ``None`` if it was too small to leave."""
    def place(self) -> Literal["device", "leaving", "host", "returning"]: ...
    def wait(self) -> None:
        """Sleeps until its copy, in either direction, has ended."""
    def release_in_stream(self, stream: Stream) -> None:
        """Lets go of the offloaded memory at once, and makes ``stream`` wait for its copy.

        Its allocator must not reuse it before the work now in ``stream`` has ended, which is what
        PyTorch's ``record_stream`` arranges.
        """
    def prefetch(self, stream: Stream, allocate: _Allocate | None = None) -> None:
        """Starts bringing the data back, after the work now in ``stream``."""
    def restore(self, stream: Stream, allocate: _Allocate | None = None) -> Any:
        """Sleeps until the data is on the device, and gives the object that holds it."""
    def restore_in_stream(self, stream: Stream, allocate: _Allocate) -> Any:
        """As ``restore``, but ``stream`` waits in place of the caller.

        The result must be used and freed in the order of ``stream``, as PyTorch's allocator does.
        """

def doctor(
    *,
    need: _Size | None = None,
    ranks: int | None = None,
    require: str | None = None,
    driver: str | None = None,
) -> Report:
    """Examines the machine: can each of ``ranks`` pin ``need``, and does ``require`` work?

    ``driver`` selects a device, in place of the one that ``Accelerator.auto`` chooses.
    """

def drivers() -> list[DriverInfo]:
    """Every known driver, in the order in which ``Accelerator.auto`` tries them. None starts."""

def config() -> dict[str, Any]:
    """The settings in force."""

def stats() -> dict[str, Any]:
    """The whole process's ``budget``, ``pageable``, ``drivers``, ``pools`` and ``tags``."""

def node_stats() -> dict[str, Any]:
    """The node's ``processes``, totals and limit, as ``hostpin ps --json`` gives them."""

def reset_peaks() -> None:
    """Sets every peak to its current value."""

def trim() -> None:
    """Returns to the system all the memory that hostpin holds and nobody uses."""

def release_captured() -> None:
    """Lets go of memory kept for captured graphs. No earlier graph may run again."""

def unlink_shared(name: str) -> None:
    """Removes the name of a ``Backing.shared``."""

def parse_size(text: _Size) -> int: ...
def format_size(nbytes: _Size) -> str: ...
def c_api() -> object: ...
def apply_settings(text: str) -> None: ...
def plan_file(path: str | os.PathLike[str], options: Mapping[str, object]) -> Plan: ...
def plan_json(json: bytes, options: Mapping[str, object]) -> Plan: ...
def run_command(arguments: list[str], this_program: list[str]) -> int: ...
def on_collection(phase: str, info: Mapping[str, int]) -> None: ...
def hurry_fences_with(hurry: Callable[[], object]) -> None: ...
def page_out_of_file(address: int, nbytes: int) -> bool: ...
def shut_down() -> None: ...
