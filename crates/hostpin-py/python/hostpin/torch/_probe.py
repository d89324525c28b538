"""Finds PyTorch's accelerator without starting CUDA.

``torch.cuda.is_available`` starts the driver, and no child forked after that can use the device.
"""

import contextlib
import functools
import os
import signal
import warnings

import torch

from . import _devices

_PATIENCE_SECONDS = 60


def accelerator_type() -> str | None:
    """As ``_devices.accelerator_type``, but a CUDA that works is left as it was found."""
    built_for = torch.accelerator.current_accelerator()
    is_cuda = built_for is not None and built_for.type == "cuda"
    if is_cuda and not torch.cuda.is_initialized() and _seen_from_outside():
        return "cuda"
    # Here either there is no driver to start, or it has been started already.
    return _devices.accelerator_type()


@functools.cache
def _seen_from_outside() -> bool:
    with warnings.catch_warnings(action="ignore"):
        # NVIDIA's management library counts devices without the driver, or else gives -1.
        count: int = torch.cuda._device_count_nvml() if torch.version.cuda else -1
        return count > 0 if count >= 0 else _seen_by_a_child()


def _seen_by_a_child() -> bool:
    with contextlib.suppress(OSError):
        child = os.fork()
        if child == 0:
            try:
                # Another thread may have held a lock that the driver needs.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_PATIENCE_SECONDS)
                os._exit(0 if torch.cuda.is_available() else 1)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0
    return False
