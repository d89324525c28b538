"""The pool's blocks behind DeepSpeed's tensors, from allocation until it is safe to reuse them.

A block lives as long as its storage, because DeepSpeed's unpins do not pair with its pins and come
while aliases are alive. PyTorch does not track copies of memory that it did not allocate, so a dead
block then waits, with others, for one synchronisation of the device.

Finalizers run between any two bytecodes, so there is no lock: each update is one atomic operation.
"""

import logging
import mmap
import os
import weakref
from collections import deque
from dataclasses import dataclass

import torch

from .._native import Accelerator, Buffer, Pool
from ._devices import Devices

_MOST_WAITING_BYTES = 64 << 20
_MOST_WAITING_BLOCKS = 256

_log = logging.getLogger("hostpin")


@dataclass(slots=True)
class Block:
    buffer: Buffer
    pool: Pool
    devices: Devices
    process: int
    first_tensor: int = 0
    """The ``id`` of the tensor that was handed out."""
    unpinned: bool = False

    @property
    def is_pinned(self) -> bool:
        return not self.unpinned and self.buffer.is_pinned


live: dict[int, Block] = {}
"""By address."""
_dead: deque[Block] = deque()
_pools: dict[tuple[Accelerator, bool | None], Pool] = {}


def allocate(
    devices: Devices, nbytes: int, wipe_on_fork: bool | None
) -> tuple[torch.Tensor, Block]:
    """A tensor of ``nbytes`` bytes, which is not zero, and its block."""
    _, accelerator = devices.current()
    pool = _pools.get((accelerator, wipe_on_fork))
    if pool is None:
        pool = accelerator.new_pool("deepspeed", wipe_on_fork=wipe_on_fork)
        pool = _pools.setdefault((accelerator, wipe_on_fork), pool)
    # Direct I/O to NVMe needs whole pages.
    align = mmap.PAGESIZE if nbytes >= mmap.PAGESIZE else None
    buffer = pool.alloc(nbytes, align=align, tag="deepspeed")
    block = live[buffer.address] = Block(buffer, pool, devices, os.getpid())
    # The storage holds this view, and nothing else does.
    view = buffer.view()
    weakref.finalize(view, _retire, buffer.address).atexit = False
    return torch.frombuffer(view, dtype=torch.uint8), block


def _retire(address: int) -> None:
    block = live.pop(address)
    if block.process != os.getpid():
        return
    devices, pool, unpinned = block.devices, block.pool, block.unpinned
    if devices.copies_can_be_running():
        _dead.append(block)
    del block
    if _dead and (unpinned or _too_much_waits(pool)):
        _release_dead(devices)
    # DeepSpeed unpins only when it is done, so there is no point in keeping the memory for it.
    if unpinned:
        pool.trim()


def _too_much_waits(pool: Pool) -> bool:
    waiting = _dead.copy()
    most = min(_MOST_WAITING_BYTES, pool.accelerator.pin_limit() // 16)
    return len(waiting) > _MOST_WAITING_BLOCKS or sum(it.buffer.nbytes for it in waiting) > most


def _release_dead(devices: Devices) -> None:
    # Blocks that die during the wait may have later copies, and so are not among these.
    taken = []
    try:
        if devices.is_capturing():
            return
        while True:
            try:
                taken.append(_dead.popleft())
            except IndexError:
                break
        for each in {block.devices for block in taken}:
            each.synchronize()
    except BaseException as error:
        _dead.extend(taken)
        if not isinstance(error, Exception):
            raise
        _log.warning("cannot wait for the device, so freed pinned memory is kept: %s", error)
