"""SGLang's plugin, which pins HiCache's host pools when ``SGLANG_PLUGINS`` names ``hostpin``.

SGLang runs every installed plugin while that variable is unset.
"""

import importlib
import math
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

from . import _adapters
from ._errors import Error

_TESTED = "1.0.1"
_MODULE = "sglang.srt.mem_cache.pool_host.common"
_FUNCTIONS = {
    "_cuda_host_register": "buffer registration_granularity_bytes",
    "_cuda_host_unregister": "buffer",
    "alloc_with_host_register": (
        "dims dtype device pin_memory allocator registration_granularity_bytes"
    ),
    "_mlock_host_buffer": "buffer",
    "_munlock_host_buffer": "buffer",
    "hip_host_memory_is_gtt": "allocator",
    "hugepage_size_requested": "",
    "tensor_uses_hugepage": "tensor",
}


def load() -> None:
    if "hostpin" not in map(str.strip, os.environ.get("SGLANG_PLUGINS", "").split(",")):
        return
    from sglang import __version__
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    try:
        hooks = _Hooks(importlib.import_module(_MODULE))
    except (Error, ImportError, AttributeError) as why:
        _adapters.decline(f"SGLang {__version__}", why)
        return
    _adapters.check_version("SGLang", __version__, _TESTED)
    _adapters.default_node_budget()
    HookRegistry.register(f"{_MODULE}._cuda_host_register", hooks.register, HookType.AROUND)
    HookRegistry.register(f"{_MODULE}._cuda_host_unregister", hooks.unregister, HookType.AROUND)
    if hooks.may_allocate():
        HookRegistry.register(
            f"{_MODULE}.alloc_with_host_register", hooks.allocate, HookType.AROUND
        )


class _Hooks:
    def __init__(self, common: Any) -> None:
        from .torch._in_place import Registrations

        _adapters.require_signatures(common, _FUNCTIONS)
        self._common = common
        self._ranges: str = common._CUDA_HOST_REGISTERED_RANGES_ATTR
        self._chunk_gib = common.envs.SGLANG_HICACHE_HOST_REGISTER_CHUNK_GB
        self._own_threads = common.envs.SGLANG_HICACHE_HOST_PARALLEL_ALLOC_THREADS
        self._huge_page_mode = common.envs.SGLANG_HUGEPAGE_MODE
        self._registrations = Registrations("sglang")
        self._at_death: dict[int, list[weakref.finalize[..., Any]]] = {}

    def may_allocate(self) -> bool:
        """SGLang compares its table's entries with this function, and no hook reaches those."""
        common = self._common
        return common.alloc_with_host_register not in common.ALLOC_MEMORY_FUNCS.values()

    def register(
        self,
        original: Callable[..., None],
        buffer: Any,
        registration_granularity_bytes: int | None = None,
    ) -> None:
        from .torch import _devices, _in_place

        try:
            accelerator = _in_place.current_accelerator(_devices.accelerator_type())
        except _in_place.NO_DRIVER as why:
            _adapters.decline("SGLang", why)
            original(buffer, registration_granularity_bytes)
            return
        common, record = self._common, registration_granularity_bytes
        # The runtime takes only whole pages of the kernel's reserve.
        page = common.hugepage_size_requested() if common.tensor_uses_hugepage(buffer) else 1
        address, nbytes = buffer.data_ptr(), -(-buffer.nbytes // page) * page
        # One of SGLang's copies must not span two registrations, so it is split only by records.
        options = {}
        if record is not None:
            if record <= 0:
                raise ValueError(f"registration_granularity_bytes must be positive, got {record}")
            options = {
                "record": math.lcm(record, page),
                "chunk": max(self._chunk_gib.get(), 1) << 30,
            }
        if nbytes == 0:
            setattr(buffer, self._ranges, [])
            return
        self._registrations.pin(accelerator, address, nbytes, **options)
        setattr(buffer, self._ranges, [(address, nbytes)])
        # On some devices SGLang never unregisters, and the budget must still get its bytes back.
        at_death = weakref.finalize(buffer.untyped_storage(), self._unpin, address)
        at_death.atexit = False
        self._at_death.setdefault(address, []).append(at_death)
        # A driver's pin does not keep the kernel from aging the pages, which slows some GPUs.
        common._mlock_host_buffer(buffer)

    def unregister(self, original: Callable[[Any], None], buffer: Any) -> None:
        address = buffer.data_ptr()
        if address not in self._at_death:
            original(buffer)
        elif self._unpin(address) and address not in self._at_death:
            setattr(buffer, self._ranges, [])
            self._common._munlock_host_buffer(buffer)

    def _unpin(self, address: int) -> bool:
        try:
            self._registrations.unpin(address)
        except Error as error:
            self._registrations.explain(error)
            return False
        self._at_death[address].pop().detach()
        if not self._at_death[address]:
            del self._at_death[address]
        return True

    def allocate(
        self,
        original: Callable[..., Any],
        dims: tuple[int, ...],
        dtype: Any,
        device: str,
        pin_memory: bool,
        allocator: Any,
        registration_granularity_bytes: int | None = None,
    ) -> Any:
        """Leaves a plain pool's pages untouched, for ``register`` to pay for and fault in."""
        import torch

        common, count = self._common, math.prod(dims)
        is_plain = (
            type(allocator) is common.HostTensorAllocator
            and not common.hip_host_memory_is_gtt(allocator)
            and not common.hugepage_size_requested()
            and not self._huge_page_mode.get()
            and not self._own_threads.get()
        )
        if not (is_plain and pin_memory and device == "cpu" and count):
            arguments = (dims, dtype, device, pin_memory, allocator, registration_granularity_bytes)
            return original(*arguments)
        pages = mmap.mmap(-1, count * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # SGLang's own private pools are left out of forks too, which would otherwise copy them.
        pages.madvise(mmap.MADV_DONTFORK)
        allocator.dims, allocator.dtype = dims, dtype
        buffer = torch.frombuffer(pages, dtype=dtype, count=count).reshape(dims)
        common._cuda_host_register(buffer, registration_granularity_bytes)
        return buffer
