"""Takes a tensor subclass apart into the plain tensors that hold its bytes, and builds it again."""

from collections.abc import Callable
from typing import Any

import torch

from .._errors import InvalidInputError

plain_operations = torch._C.DisableTorchFunctionSubclass


def payload(tensor: torch.Tensor, verb: str) -> list[torch.Tensor]:
    """Plain aliases of the dense tensors that it is made of. It raises if there are none such."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"cannot {verb} a {type(tensor).__name__}: it is not a tensor")
    with plain_operations():
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            raise InvalidInputError(f"cannot {verb} a sparse, nested or meta tensor")
    if not _is_wrapper(tensor):
        return [_plain(tensor)]
    if not hasattr(tensor, "__tensor_flatten__"):
        raise InvalidInputError(
            f"cannot {verb} a {type(tensor).__name__}: it has no __tensor_flatten__ to name the "
            f"tensors that it wraps; {verb} those yourself"
        )
    inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    return [part for it in inner if isinstance(it, torch.Tensor) for part in payload(it, verb)]


def rebuilt(tensor: Any, copy: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A tensor of the same class and attributes, around a `copy` of each part of its payload."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    if _is_wrapper(tensor):
        return _Rewrap.apply(tensor, copy)
    made = _plain(copy(_plain(tensor)))
    if type(tensor) is not torch.Tensor:
        made = made.as_subclass(type(tensor))
        # This is the state that pickling keeps, which includes slots.
        torch._utils._set_obj_state(made, torch._utils._get_obj_state(tensor) or {})
    return made


class _Rewrap(torch.autograd.Function):
    """A wrapper's gradient belongs to the whole, and does not flow through its parts."""

    @staticmethod
    def forward(context: Any, wrapper: Any, copy: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        context.device = wrapper.device
        names, state = wrapper.__tensor_flatten__()
        inner = {name: rebuilt(getattr(wrapper, name), copy) for name in names}
        return type(wrapper).__tensor_unflatten__(inner, state, wrapper.size(), wrapper.stride())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(context.device), None


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class runs its operations itself, so that its own storage may be a pretence."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A subclass may override anything, its shape too."""
    if type(tensor) is torch.Tensor:
        return tensor
    with plain_operations():
        return torch.Tensor.as_subclass(tensor, torch.Tensor)
