"""Keeps the tensors that autograd saves in host memory, between the forward and backward passes.

``saved`` moves bytes, ``tracker`` decides which and when, ``step`` plans, and ``tally`` stands in
for the tracker while everything fits.
"""

import contextlib
import functools
import logging
import types
from collections.abc import Callable
from typing import Any, Self

import torch

from ..._errors import InvalidInputError
from ..._native import Engine, parse_size
from .. import _devices
from .._deepspeed_config import Config, offload_settings
from .saved import Saved
from .tracker import Tracker


@functools.cache
def _engine(device: torch.device, **options: Any) -> Engine:
    """Engines outlive their contexts, so that each step finds the last one's pinned memory."""
    return Engine(_devices.accelerator_of(device), **options)


@functools.cache
def _untraced(function: Callable[..., Any]) -> Any:
    """``torch.compile`` would trace a hook that is called between two of its graphs."""
    frames = torch._C._dynamo.eval_frame
    if not hasattr(frames, "_FrameExecStrategy"):
        return torch.compiler.disable(function)
    # This marks its code, and all that it calls, without the cost of a wrapper at each call.
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, skip)
    return function


class offload_activations:
    """A context in which the tensors that autograd saves are moved to host memory.

    Put the forward pass inside it. A tensor leaves once nothing but autograd keeps it on the
    device, so parameters, buffers and caches stay. So do those under ``min_bytes``.

    ``budget`` is how many bytes of saved activations may stay on each device. Enter the same
    context at every step: it learns from the first, and then moves only what does not fit.

    With ``pin_memory`` off, nothing is pinned. The forward pass waits when ``max_in_flight_bytes``
    are being copied. Without a plan, the backward pass fetches ``prefetch`` tensors ahead. ``tag``
    names the host memory in hostpin's statistics.
    """

    @torch._disable_dynamo
    def __init__(
        self,
        pin_memory: bool = True,
        *,
        enabled: bool = True,
        budget: int | str | None = None,
        min_bytes: int | str = 1024,
        max_in_flight_bytes: int | str = "1GiB",
        prefetch: int = 2,
        tag: str = "offload",
    ):
        if not isinstance(pin_memory, bool) or not isinstance(enabled, bool):
            raise TypeError("pin_memory and enabled are True or False; see also from_deepspeed")
        if not isinstance(prefetch, int) or prefetch < 0:
            raise InvalidInputError(f"prefetch is a number of tensors, not {prefetch!r}")
        self.pin_memory, self.enabled = pin_memory, enabled
        budget = None if budget is None else parse_size(budget)
        self._policy = budget, max(parse_size(min_bytes), 1), prefetch
        self._warns_of_subclasses = budget is not None
        self._options = {
            "pin_memory": pin_memory,
            "min_bytes": 0,
            "max_in_flight_bytes": parse_size(max_in_flight_bytes),
            "tag": tag,
        }
        self._device_type = _devices.accelerator_type() or "cpu"
        # A device whose tensors stay has no tracker.
        self._trackers: dict[torch.device, Tracker | None] = {}
        self._entered: list[contextlib.ExitStack] = []

    @classmethod
    def from_deepspeed(cls, config: Config, **options: Any) -> Self:
        """Follows ``compile.offload_activation`` and ``compile.offload_activation_pin_memory``.

        ``config`` is a whole DeepSpeed configuration, or its file. ``options`` override it.
        """
        settings: dict[str, Any] = offload_settings(config) | options
        context: Self = cls(**settings)
        return context

    @torch._disable_dynamo
    def __enter__(self) -> Self:
        stack = contextlib.ExitStack()
        if self.enabled:
            pack = types.MethodType(_untraced(offload_activations._pack), self)
            hooks = torch.autograd.graph.saved_tensors_hooks(pack, _untraced(Saved.unpack))
            stack.enter_context(hooks)
        for tracker in filter(None, self._trackers.values()):
            tracker.enter()
        self._entered.append(stack)
        return self

    @torch._disable_dynamo
    def __exit__(self, *exception: object) -> None:
        self._entered.pop().close()
        for tracker, engine in self._in_use().values():
            if not any(exception):
                tracker.settle()
            engine.collect()

    @torch._disable_dynamo
    def synchronize(self) -> None:
        """Moves what is due, and waits for the copies, after which their device memory is free."""
        for tracker, engine in self._in_use().values():
            tracker.settle()
            engine.synchronize()

    def stats(self) -> dict[str, dict[str, Any]]:
        """``Engine.stats`` for each device. Contexts with equal options share their totals."""
        return {name: engine.stats() for name, (_, engine) in self._in_use().items()}

    def own_stats(self) -> dict[str, dict[str, Any]]:
        """For each device, what this context alone has moved, and what it has left there."""
        return {name: tracker.stats() for name, (tracker, _) in self._in_use().items()}

    def _in_use(self) -> dict[str, tuple[Tracker, Engine]]:
        trackers = list(self._trackers.items())
        return {str(device): (it, it.engine) for device, it in trackers if it and it.engine}

    def _pack(self, tensor: torch.Tensor) -> Saved:
        saved = Saved(tensor)
        if type(tensor) is torch.Tensor and not issubclass(type(tensor._base), torch.nn.Parameter):
            try:
                tracker = self._trackers[tensor.device]
            except KeyError:
                tracker = self._trackers.setdefault(tensor.device, self._tracker(tensor.device))
            if tracker is not None:
                tracker.save(saved)
        elif type(tensor) is not torch.Tensor and saved.has_history:
            self._cannot_count(tensor)
        return saved

    def _cannot_count(self, tensor: torch.Tensor) -> None:
        if self._warns_of_subclasses and tensor.device.type == self._device_type:
            self._warns_of_subclasses = False
            logging.getLogger("hostpin").warning(
                "offload_activations cannot move a %s, and its budget does not count them",
                type(tensor).__name__,
            )

    def _tracker(self, device: torch.device) -> Tracker | None:
        engine = functools.partial(_engine, device, **self._options)
        return Tracker(device, engine, *self._policy) if device.type == self._device_type else None
