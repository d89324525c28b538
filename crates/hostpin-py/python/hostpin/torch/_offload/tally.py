"""Adds up the saved bytes of steps that fit their budget, at the least cost for each tensor."""

import weakref
from collections.abc import Mapping

import torch

from .saved import Saved

# The list is cleaned at this length, for a context that is never entered again.
_LONGEST = 1 << 16


class Tally:
    """Its total may be too high, since it learns of frees only when it counts again."""

    def __init__(self, limit: int, kept: Mapping[int, torch.UntypedStorage]):
        self.limit, self._kept = limit, kept
        self._saves: list[weakref.ref[Saved]] = []
        self._sizes: dict[int, int] = {}
        self._longest = _LONGEST
        self.total = self.peak = 0
        self.recount()

    def add(self, saved: Saved) -> bool:
        """Notes ``saved``, and says whether everything still fits in the limit."""
        try:
            memory = saved.tensor.untyped_storage()
        except RuntimeError:
            # It is sparse, or the like, and never moves.
            return True
        key, nbytes = id(memory), memory.nbytes()
        self._saves.append(weakref.ref(saved))
        if self._sizes.get(key) != nbytes:
            self._sizes[key] = nbytes
            self.total += nbytes
        if self.total > self.limit or len(self._saves) > self._longest:
            self.recount()
            if self.total > self.limit:
                return False
        if self.total > self.peak:
            self.peak = self.total
        return True

    def alive(self) -> list[Saved]:
        return [saved for reference in self._saves if (saved := reference()) is not None]

    def begin_step(self) -> None:
        # While the latest tensor lives, the same forward pass is probably going on.
        if self._saves and self._saves[-1]() is None:
            self.recount()

    def recount(self) -> None:
        alive = self.alive()
        self._saves, self._longest = list(map(weakref.ref, alive)), len(alive) + _LONGEST
        kept = {key: memory.nbytes() for key, memory in self._kept.items()}
        memories = (saved.tensor.untyped_storage() for saved in alive)
        self._sizes = {id(memory): memory.nbytes() for memory in memories} | kept
        self.total = sum(self._sizes.values()) - sum(kept.values())
