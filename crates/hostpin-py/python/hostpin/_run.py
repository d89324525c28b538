"""Installs the adapters of the frameworks that a process under ``hostpin run`` has imported."""

import importlib
import importlib.util
import threading
from collections.abc import Callable

from _hostpin_run import BACK_ENDS, is_imported

from . import _adapters, _summary

_adopting = threading.Lock()
_tried: set[str] = set()


def adopt() -> None:
    """Called whenever a framework, a vendor's back end or a part of hostpin has been imported."""
    # The adapters' own imports lead back here.
    if not _adopting.acquire(blocking=False):
        return
    try:
        _summary.start()
        if is_imported("torch"):
            _once("PyTorch's pinning in place", _in_place)
            if not _awaits_a_back_end():
                _once("PyTorch's pinned memory", _allocator)
        if is_imported("deepspeed"):
            _once("DeepSpeed", _deepspeed)
    finally:
        _adopting.release()


def _once(what: str, install: Callable[[], None]) -> None:
    if what not in _tried:
        _tried.add(what)
        try:
            install()
        except Exception as why:
            _adapters.decline(what, why)


def _awaits_a_back_end() -> bool:
    """Whether PyTorch has no devices yet, and a vendor's package could still give it some."""
    import torch

    has_devices = torch.backends.cuda.is_built() or any(map(is_imported, BACK_ENDS))
    return not has_devices and any(map(importlib.util.find_spec, BACK_ENDS))


def _in_place() -> None:
    importlib.import_module("hostpin.torch").install_in_place()


def _allocator() -> None:
    from .torch import _probe, install

    # With no accelerator PyTorch pins nothing, so nothing is lost, whatever the policy.
    if _probe.accelerator_type() is None:
        _adapters.warn_once("PyTorch has no accelerator, so it pins nothing through hostpin")
    else:
        install()


def _deepspeed() -> None:
    importlib.import_module("hostpin.deepspeed").install()
