"""The pool's blocks behind DeepSpeed's tensors, from allocation until it is safe to reuse them.

A block lives as long as its storage, because DeepSpeed's unpins do not pair with its pins and come
while aliases are alive. PyTorch reports copies only to its host allocator, so unless that is
hostpin, a dead block then goes into quarantine.

Finalizers run between any two bytecodes, so there is no lock: each update is one atomic operation.
"""

import mmap
import os
import weakref
from dataclasses import dataclass

import torch

from .._native import Accelerator, Buffer, Pool, config
from ..torch import _install
from ..torch._quarantine import Lease
from ._devices import Devices


@dataclass(slots=True)
class Block:
    buffer: Buffer
    pool: Pool
    process: int
    lease: Lease | None = None
    first_tensor: int = 0
    """The ``id`` of the tensor that was handed out."""
    unpinned: bool = False

    @property
    def is_pinned(self) -> bool:
        return not self.unpinned and self.buffer.is_pinned


live: dict[int, Block] = {}
"""By address."""
_pools: dict[tuple[Accelerator, bool | None], Pool] = {}


def allocate(
    devices: Devices, nbytes: int, wipe_on_fork: bool | None
) -> tuple[torch.Tensor, Block]:
    """A tensor of ``nbytes`` bytes, which is not zero, and its block."""
    _, accelerator = devices.current()
    pool = _pools.get((accelerator, wipe_on_fork))
    if pool is None:
        # The state is too large to copy at every fork, and a checkpoint's writer must read it.
        share = wipe_on_fork is None and not config()["wipe_on_fork"]
        pool = accelerator.new_pool("deepspeed", wipe_on_fork=wipe_on_fork, share_on_fork=share)
        pool = _pools.setdefault((accelerator, wipe_on_fork), pool)
    # Direct I/O to NVMe needs whole pages.
    align = mmap.PAGESIZE if nbytes >= mmap.PAGESIZE else None
    buffer = pool.alloc(nbytes, align=align, tag="deepspeed")
    block = live[buffer.address] = Block(buffer, pool, os.getpid())
    if _install.needs_lease():
        block.lease = Lease(devices.quarantine, buffer)
    # The storage holds this view, and nothing else does.
    view = buffer.view()
    weakref.finalize(view, _retire, buffer.address).atexit = False
    return torch.frombuffer(view, dtype=torch.uint8), block


def _retire(address: int) -> None:
    block = live.pop(address)
    pool, is_done_with = block.pool, block.unpinned and block.process == os.getpid()
    del block
    # DeepSpeed unpins only when it is done, so there is no point in keeping the memory for it.
    if is_done_with:
        pool.trim()
