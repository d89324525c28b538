"""Learns of the graph captures that PyTorch begins, on any thread.

Waiting for a device spoils a capture, and a graph goes on using the memory that it captured. Only a
host allocator is told of captures, so this wraps the methods of PyTorch's graph classes.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

# By then a wait has long been inside the driver, where a later capture is none of its concern.
_LONGEST_DELAY_SECONDS = 1

_underway: dict[int, weakref.ref[Any]] = {}
_waiting = threading.RLock()

after_capture: list[Callable[[], object]] = []
"""These are called when a capture has ended."""


def _is_capturing_here(kind: str) -> bool:
    """Whether this thread's current stream is being captured. Asking makes no context."""
    ask = getattr(getattr(torch, kind, None), "is_current_stream_capturing", None)
    return bool(ask and ask())


def any_underway() -> bool:
    """Whether any thread has one of PyTorch's captures under way."""
    return bool(_underway)


def is_capturing(kind: str) -> bool:
    """Whether any thread has one of PyTorch's captures under way, or this one has anyone's."""
    return bool(_underway) or _is_capturing_here(kind)


def capturing_here(kind: str) -> list[list[object]]:
    """For each of PyTorch's graphs that this thread may be capturing, a list that dies with it."""
    if not _underway or not _is_capturing_here(kind):
        return []
    graphs = [graph for reference in list(_underway.values()) if (graph := reference())]
    return [vars(graph).setdefault("_hostpin_kept", []) for graph in graphs]


def outside_captures(wait: Callable[[], object]) -> bool:
    """Calls `wait` and says so, unless a capture is under way. A new one is delayed meanwhile."""
    with _waiting:
        if _underway:
            return False
        wait()
        return True


def _beginning(method: Callable[..., Any]) -> Callable[..., Any]:
    def begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        key = id(graph)
        if key in _underway:
            return method(graph, *args, **kwargs)
        _underway[key] = weakref.ref(graph, functools.partial(_underway.pop, key))
        try:
            if _waiting.acquire(timeout=_LONGEST_DELAY_SECONDS):
                _waiting.release()
            return method(graph, *args, **kwargs)
        except BaseException:
            _end(graph)
            raise

    return begin


def _ending(method: Callable[..., Any]) -> Callable[..., Any]:
    def end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(graph, *args, **kwargs)
        finally:
            _end(graph)

    return end


def _resetting(method: Callable[..., Any]) -> Callable[..., Any]:
    def reset(graph: Any) -> None:
        _ending(method)(graph)
        vars(graph).pop("_hostpin_kept", None)

    return reset


def _end(graph: Any) -> None:
    if _underway.pop(id(graph), None):
        for callback in after_capture:
            callback()


def watch(kind: str) -> None:
    """Follows the captures on PyTorch's devices of this type from now on."""
    wrappers = {
        "capture_begin": _beginning,
        "capture_end": _ending,
        "capture_end_pre": _ending,
        "reset": _resetting,
    }
    own = getattr(getattr(torch, kind, None), f"{kind.upper()}Graph", None)
    for graph in filter(None, (own, getattr(torch.accelerator, "Graph", None))):
        if not hasattr(graph, "_hostpin_watched"):
            graph._hostpin_watched = True
            for name, wrap in wrappers.items():
                if method := getattr(graph, name, None):
                    setattr(graph, name, functools.wraps(method)(wrap(method)))


def _forget_the_parents() -> None:
    global _waiting
    _waiting = threading.RLock()
    _underway.clear()


os.register_at_fork(after_in_child=_forget_the_parents)
# The first pinned tensor may be made during a capture, which would be too late.
watch("cuda")
