"""Pinned host memory for any accelerator.

Start from ``Accelerator.auto()``. Importing this package touches no device and imports no
framework: those are in ``hostpin.torch`` and ``hostpin.deepspeed``.
"""

import atexit as _atexit
import gc as _gc
import importlib as _importlib
from typing import Any as _Any

from . import _native, offload
from ._errors import (
    CancelledError,
    DriverError,
    Error,
    ExitingError,
    ForkedError,
    InUseError,
    InvalidInputError,
    InvalidSettingError,
    MemlockLimitError,
    NotRegisteredError,
    OsError,
    OutOfMemoryError,
    OverBudgetError,
    OverlapError,
    PlanBudgetError,
    UnavailableError,
    UnknownDriverError,
    UnsupportedError,
)
from ._native import (
    Accelerator,
    AddressInfo,
    Backing,
    BorrowedHost,
    Buffer,
    Chunk,
    DeviceInfo,
    DeviceMemory,
    DriverInfo,
    Event,
    HostMemory,
    Plan,
    Pool,
    Region,
    Report,
    Stream,
    StreamFence,
    Transfer,
    Unified,
    __version__,
    config,
    doctor,
    drivers,
    format_size,
    node_stats,
    parse_size,
    release_captured,
    reset_peaks,
    stats,
    trim,
    unlink_shared,
)
from ._plan import plan
from ._settings import configure

__all__ = [
    "Accelerator",
    "AddressInfo",
    "Backing",
    "BorrowedHost",
    "Buffer",
    "CancelledError",
    "Chunk",
    "DeviceInfo",
    "DeviceMemory",
    "DriverError",
    "DriverInfo",
    "Error",
    "Event",
    "ExitingError",
    "ForkedError",
    "HostMemory",
    "InUseError",
    "InvalidInputError",
    "InvalidSettingError",
    "MemlockLimitError",
    "NotRegisteredError",
    "OsError",
    "OutOfMemoryError",
    "OverBudgetError",
    "OverlapError",
    "Plan",
    "PlanBudgetError",
    "Pool",
    "Region",
    "Report",
    "Stream",
    "StreamFence",
    "Transfer",
    "UnavailableError",
    "Unified",
    "UnknownDriverError",
    "UnsupportedError",
    "__version__",
    "config",
    "configure",
    "doctor",
    "drivers",
    "format_size",
    "node_stats",
    "offload",
    "parse_size",
    "plan",
    "release_captured",
    "reset_peaks",
    "stats",
    "trim",
    "unlink_shared",
]

_atexit.register(_native.shut_down)
_gc.callbacks.append(_native.on_collection)


def __getattr__(name: str) -> _Any:
    if name in ("deepspeed", "torch"):
        return _importlib.import_module(f"{__name__}.{name}")
    if name == "_C_API":
        return _native.c_api()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
