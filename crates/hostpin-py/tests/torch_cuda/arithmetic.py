"""Arithmetic for CUDA tensors on the simulator, which runs no real kernel.

An operation fetches its operands and runs on the CPU. Its result reaches the device later, by a
copy in the current stream, so a missing wait shows as wrong numbers. Allocation, views and plain
copies stay PyTorch's own. As a command, this runs a script under it.
"""

import ctypes
import importlib
import mmap
import runpy
import sys

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import torch

aten = torch.ops.aten
_ARENA = 32 << 20
_NEED_NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten.set_, aten.resize_, aten.record_stream, aten._unsafe_view, aten._local_scalar_dense),
    *(aten.is_pinned, aten._pin_memory),
}
_COPIES_AND_FILLS = {aten.copy_, aten._to_copy, aten.fill_, aten.zero_, aten.zeros}


def _is_cuda(leaf):
    return getattr(leaf, "is_cuda", False) or (
        isinstance(leaf, torch.device) and leaf.type == "cuda"
    )


def _is_plain(tensors, dtype):
    """Whether a copy between them, or a fill, moves bytes in one piece."""
    return all(
        t.is_contiguous() and (t.shape, t.dtype) == (tensors[0].shape, dtype or tensors[0].dtype)
        for t in tensors
    )


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _laid_out_as(tensor, data):
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return data.new_empty(0, dtype=tensor.dtype).set_(data.untyped_storage(), *layout)


class OnTheHost(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._arena, self._used = None, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if (
            not any(map(_is_cuda, leaves))
            or func.is_view
            or func.overloadpacket in _NEED_NO_KERNEL
            or (
                func.overloadpacket in _COPIES_AND_FILLS and _is_plain(tensors, kwargs.get("dtype"))
            )
        ):
            return func(*args, **kwargs)
        return self._compute(func, args, kwargs)

    def _compute(self, func, args, kwargs):
        originals = {}

        def fetch(leaf):
            if not _is_cuda(leaf):
                return leaf
            if isinstance(leaf, torch.device):
                return torch.device("cpu")
            mirror = _laid_out_as(leaf, _bytes_of(leaf).cpu())
            originals[id(mirror)] = leaf
            return mirror

        def place(result):
            if id(result) in originals:
                self._store(_bytes_of(originals[id(result)]), _bytes_of(result))
                return originals[id(result)]
            if func._schema.is_mutable or not _is_cuda(kwargs.get("device", torch.device("cuda"))):
                return result
            data = _bytes_of(result)
            return _laid_out_as(result, self._store(torch.empty_like(data, device="cuda"), data))

        mirrored, options = tree_map(fetch, (args, kwargs))
        result = func(*mirrored, **options)
        assert result is not None, f"{func} writes to its operands without returning them"
        return tree_map_only(torch.Tensor, place, result)

    def _store(self, to, data):
        """Queues the upload from pinned memory that neither PyTorch nor hostpin manages."""
        if self._arena is None:
            self._arena = torch.frombuffer(mmap.mmap(-1, _ARENA), dtype=torch.uint8)
            # It stays registered, so it must outlive the interpreter.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._arena))
            where = map(ctypes.c_size_t, (self._arena.data_ptr(), _ARENA))
            assert ctypes.CDLL("libcuda.so.1").hostpin_sim_register(*where) == 0
        if self._used + len(data) > _ARENA:
            torch.cuda.synchronize()
            self._used = 0
        staged = self._arena[self._used :][: len(data)].copy_(data)
        self._used += len(data)
        return to.copy_(staged, non_blocking=True)


if __name__ == "__main__":
    # PyTorch would import this at a mode's first operation, again in each forked process.
    importlib.import_module("torch._dynamo")
    del sys.argv[0]
    with OnTheHost():
        runpy.run_path(sys.argv[0], run_name="__main__")
