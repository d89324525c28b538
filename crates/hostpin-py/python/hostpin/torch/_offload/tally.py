"""Adds up the saved bytes of steps that fit their budget, at the least cost for each tensor."""

import weakref
from collections import Counter
from collections.abc import Mapping

import torch

from .saved import Saved

# The list is cleaned at this length, for a context that is never entered again.
_LONGEST = 1 << 16


class Tally:
    """Its total may be too high, since it learns of frees only when it counts again."""

    def __init__(self, limit: int, kept: Mapping[int, torch.UntypedStorage], inputs: list[int]):
        """``kept`` does not count. Nor do new tensors with no history, of the sizes ``inputs``."""
        self.limit, self._kept, self._inputs = limit, kept, Counter(inputs)
        self._saves: list[weakref.ref[Saved]] = []
        self._sizes: dict[int, int] = {}
        self._inputs_due: Counter[int] = Counter()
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
            if not saved.has_history and self._inputs_due.get(nbytes):
                self._inputs_due[nbytes] -= 1
            else:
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
        sizes: dict[int, int] = {}
        leaves: dict[int, int] = {}
        for saved in alive:
            memory = saved.tensor.untyped_storage()
            if id(memory) not in kept:
                (sizes if saved.has_history else leaves)[id(memory)] = memory.nbytes()
        inputs = Counter(nbytes for key, nbytes in leaves.items() if key not in sizes)
        sizes |= leaves
        self._sizes, self._inputs_due = sizes | kept, self._inputs - inputs
        self.total = sum(sizes.values()) - sum((inputs & self._inputs).elements())
