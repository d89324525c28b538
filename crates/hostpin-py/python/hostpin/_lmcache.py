"""LMCache's device plugin, which ``LMCACHE_DEVICE_BACKEND=hostpin`` asks for.

It is the spec that LMCache would have chosen, with hostpin's pinning and pinned allocations.
LMCache loads every installed plugin while it is itself being imported, whether or not it is named.
"""

import contextlib
import functools
import importlib.metadata
import os
from collections.abc import Callable
from typing import Any

from lmcache.v1.platform.base.device_spec import DeviceSpec
from lmcache.v1.platform.base.pin_memory import PinMemoryBackend

from . import _adapters, _summary
from ._errors import Error, OsError
from ._native import Accelerator, Backing, Region, unlink_shared

_NAME, _TAG, _TESTED = "hostpin", "lmcache", "0.5.7"

_PIN_CALLS = {"pin_memory": "ptr size flags", "unpin_memory": "ptr"}
_ALLOCATION_CALLS = {
    "alloc_pinned_ptr": "size device_id",
    "alloc_pinned_numa_ptr": "size numa_id",
    "alloc_hugepage_pinned_ptr": "size device_id",
    "alloc_hugepage_pinned_numa_ptr": "size numa_id",
    "alloc_shm_pinned_ptr": "size shm_name",
    "free_pinned_ptr": "ptr",
    "free_pinned_numa_ptr": "ptr size",
    "free_hugepage_pinned_ptr": "ptr size",
    "free_hugepage_pinned_numa_ptr": "ptr size",
    "free_shm_pinned_ptr": "ptr size shm_name",
}


class _Memory:
    """The pinning back end and the allocation calls, under LMCache's names."""

    def __init__(self, device_type: str, may_be_pageable: bool) -> None:
        from .torch import _in_place

        if device_type != "cpu":
            _in_place.require_driver(device_type)
        self._device_type, self._may_be_pageable = device_type, may_be_pageable
        self._registrations = _in_place.Registrations(_TAG)
        self._regions: dict[int, tuple[Region, str]] = {}

    @functools.cached_property
    def _accelerator(self) -> Accelerator:
        """The first caller's device. LMCache goes on pinning from a thread that has chosen none."""
        from .torch._in_place import current_accelerator

        return current_accelerator(self._device_type)

    @functools.cached_property
    def _has_driver(self) -> bool:
        from .torch._in_place import NO_DRIVER

        try:
            return self._accelerator is not None
        except NO_DRIVER as why:
            _adapters.decline("LMCache", why)
            return False

    def serve(self, name: str, theirs: Callable[..., Any]) -> Callable[..., Any]:
        """LMCache's call ``name``. Whether the driver starts is known only at the first one."""
        ours = self.free if name.startswith("free") else getattr(self, name)
        return lambda *args, **kwargs: (ours if self._has_driver else theirs)(*args, **kwargs)

    def pin_memory(self, ptr: int, size: int, flags: int = 0) -> bool:
        # LMCache's one flag asks for a mapping, which is made wherever the driver can.
        try:
            self._registrations.pin(self._accelerator, ptr, size)
        except Error as error:
            self._registrations.explain(error)
            return False
        return True

    def unpin_memory(self, ptr: int) -> bool:
        try:
            return self._registrations.unpin(ptr)
        except Error as error:
            self._registrations.explain(error)
            return False

    def alloc_pinned_ptr(self, size: int, device_id: int = 0) -> int:
        return self._allocate(Backing.anonymous(size))

    def alloc_pinned_numa_ptr(self, size: int, numa_id: int = 0) -> int:
        return self._allocate(Backing.anonymous(size), numa=numa_id)

    def alloc_hugepage_pinned_ptr(self, size: int, device_id: int = 0) -> int:
        return self._allocate(Backing.huge_pages(size))

    def alloc_hugepage_pinned_numa_ptr(self, size: int, numa_id: int = 0) -> int:
        return self._allocate(Backing.huge_pages(size), numa=numa_id)

    def alloc_shm_pinned_ptr(self, size: int, shm_name: str = "") -> int:
        if not shm_name:
            return self._allocate(Backing.memfd(size))
        # As in LMCache, what a killed server has left under the name is replaced.
        _unlink(shm_name)
        try:
            return self._allocate(Backing.shared(shm_name, size), shm_name)
        except BaseException:
            _unlink(shm_name)
            raise

    def _allocate(self, backing: Backing, name: str = "", **options: Any) -> int:
        from .torch._in_place import strict_options

        if not self._may_be_pageable:
            options |= strict_options(self._accelerator)
        region = self._accelerator.region(backing, tag=_TAG, **options)
        self._regions[region.address] = region, name
        for note in region.notes:
            _adapters.warn_once(f"LMCache's memory: {note}")
        _summary.note_peaks()
        return region.address

    def free(self, ptr: int, size: int | None = None, shm_name: str = "") -> None:
        # LMCache's own calls pass over an address that they do not know.
        if ptr in self._regions:
            region, name = self._regions[ptr]
            region.close()
            del self._regions[ptr]
            if name:
                _unlink(name)


def _unlink(name: str) -> None:
    with contextlib.suppress(OsError):
        unlink_shared(name)


class _Unasked(DeviceSpec):
    """A device that no machine has, so that LMCache chooses as if there were no plugin."""

    device_type = torch_module_name = backend_name = _NAME


def _built_in_spec() -> Any:
    """The spec that LMCache would have chosen."""
    from lmcache.v1.utils.subclass_discovery import discover_subclasses

    found = discover_subclasses(
        "lmcache.v1.platform.devices",
        DeviceSpec,
        require_defined_in_module=True,
        on_import_error=lambda name, error: None,
    )
    wanted = os.environ.get("DEVICE_TYPE", "").strip().lower()
    specs = sorted((spec() for spec in found), key=lambda spec: spec.device_type != wanted)
    cpu = next(spec for spec in specs if spec.device_type == "cpu")
    return next((spec for spec in specs if spec.is_available()), cpu)


def _asked() -> type:
    version = importlib.metadata.version("lmcache")
    members: dict[str, Any] = {"backend_name": _NAME, "is_available": lambda self: True}
    base: type = _Unasked
    try:
        built_in = _built_in_spec()
        members |= _stand_in_members(built_in)
        base = type(built_in)
        members |= _pinning_members(built_in)
        _adapters.check_version("LMCache", version, _TESTED)
    except (Error, ImportError, AttributeError) as why:
        _adapters.decline(f"LMCache {version}", why)
    return base if base is _Unasked else type("HostpinDeviceSpec", (base,), members)


def _stand_in_members(built_in: Any) -> dict[str, Any]:
    """LMCache uses a stand-in where it finds no device, but a named spec's must be in torch."""
    if built_in.device_type != "cpu":
        return {}
    from lmcache.v1.platform.devices.cpu.stub_cpu_device import StubCPUDevice

    import torch

    torch._hostpin_lmcache_cpu = StubCPUDevice("cpu")
    return {"torch_module_name": "_hostpin_lmcache_cpu"}


def _pinning_members(built_in: Any) -> dict[str, Any]:
    _adapters.require_signatures(DeviceSpec, {"get_ops": ""} | _PIN_CALLS)
    _adapters.require_signatures(PinMemoryBackend, _PIN_CALLS)
    _adapters.require_signatures(built_in.ops_cls, {"ensure_native": ""} | _ALLOCATION_CALLS)
    # Where LMCache can pin by itself, its kernels may read the cache in place.
    memory = _Memory(built_in.device_type, may_be_pageable=built_in.pin_memory_backend is None)
    _adapters.default_node_budget()

    class Ops(built_in.ops_cls):
        def ensure_native(self) -> None:
            # This binds the vendor's compiled calls over the class's, so ours must come after.
            super().ensure_native()
            for name in _ALLOCATION_CALLS:
                setattr(self, name, memory.serve(name, getattr(self, name)))

    class Backend(PinMemoryBackend):
        is_pin_supported = True

        def __init__(self) -> None:
            theirs = (built_in.pin_memory_backend or PinMemoryBackend)()
            for name in _PIN_CALLS:
                setattr(self, name, memory.serve(name, getattr(theirs, name)))

    return {"pin_memory_backend": Backend, "ops_cls": Ops}


_is_asked = os.environ.get("LMCACHE_DEVICE_BACKEND", "").strip().lower() == _NAME
Spec = _asked() if _is_asked else _Unasked
