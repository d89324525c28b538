"""The record of one training step, and the plan that ``hostpin-plan`` makes from it.

Time is counted in calls of autograd's hooks, which are the only moments at which a copy can start.
Each call is a node of the planner's graph, and reads every storage that is in use at that moment.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._errors import PlanBudgetError
from ..._plan import plan

UNPACK = -1
# A graph with more reads than this would take seconds to plan.
_MOST_READS = 1 << 21

Call = tuple[int, int]
"""A storage's index, and its size if it is saved or else ``UNPACK``."""


@dataclass(slots=True)
class Life:
    """What happened to one storage."""

    index: int
    nbytes: int
    can_move: bool
    # A tensor with no history that the program keeps to the end is a buffer, a cache or an input.
    is_activation: bool
    calls: list[int] = field(default_factory=list)
    # During these, the program or a backward function held it. The last may still be open.
    uses: list[range] = field(default_factory=list)
    in_use_since: int | None = None
    end: int | None = None

    def all_uses(self, end: int) -> list[range]:
        return self.uses + ([] if self.in_use_since is None else [range(self.in_use_since, end)])

    def end_use(self, now: int) -> None:
        if self.in_use_since is not None:
            self.uses.append(range(self.in_use_since, now))
            self.in_use_since = None


class Fetch(NamedTuple):
    start: int
    needed: int
    storage: int


class Schedule(NamedTuple):
    # A storage leaves as soon as it is idle, if its index and its latest call are in this set.
    departures: frozenset[tuple[int, int]]
    # These are in the order in which they start.
    fetches: list[Fetch]


class Step:
    def __init__(self, budget: int):
        self.budget = budget
        self.calls: list[Call] = []
        self.lives: list[Life] = []
        self.alive = 0
        self.has_unpacked = False
        # Its first calls were noted late, so it does not tell when those storages became idle.
        self.is_rough = False

    def activation_bytes(self) -> int:
        return sum(life.nbytes for life in self.lives if life.is_activation)

    def can_be_planned(self) -> bool:
        uses = (use for life in self._movable() for use in life.all_uses(self._end(life)))
        return sum(map(len, uses)) <= _MOST_READS

    def unpacked_with(self, index: int, call: int) -> set[int]:
        """The storages that are unpacked from ``call`` on, for as long as this one is in use."""
        life = self.lives[index]
        stop = next((use.stop for use in life.all_uses(self._end(life)) if call in use), call)
        return {other for other, what in self.calls[call:stop] if what == UNPACK}

    def _movable(self) -> list[Life]:
        return [life for life in self.lives if life.is_activation and life.can_move and life.calls]

    def _end(self, life: Life) -> int:
        return len(self.calls) if life.end is None else life.end

    @functools.cached_property
    def schedule(self) -> Schedule:
        """The plan for a step like this one, which has ended."""
        lives = self._movable()
        fixed = self.activation_bytes() - sum(life.nbytes for life in lives)
        reads, call_at = self._nodes(lives)
        writes = {life.calls[0]: str(life.index) for life in lives}
        graph = {
            "buffers": [
                {"name": str(life.index), "bytes": life.nbytes, "kind": "intermediate"}
                for life in lives
            ],
            "nodes": [
                {"name": str(at), "reads": names}
                | ({"writes": [writes[call]]} if is_call and call in writes else {})
                for at, (names, (call, is_call)) in enumerate(zip(reads, call_at, strict=True))
            ],
        }
        try:
            planned = plan(graph, budget=max(self.budget - fixed, 0))
        except PlanBudgetError as why:
            planned = plan(graph, budget=why.lowest)
        departures, fetches = set(), []
        for trip in planned.offloads:
            life, gone = self.lives[int(trip["buffer"])], call_at[trip["away_from"]][0]
            departures.add((life.index, max(call for call in life.calls if call < gone)))
            if later := [call for call in life.calls if call >= gone]:
                fetches.append(Fetch(call_at[trip["away_until"]][0], later[0], life.index))
        return Schedule(frozenset(departures), sorted(fetches))

    def _nodes(self, lives: list[Life]) -> tuple[list[list[str]], list[tuple[int, bool]]]:
        """Gives what each node reads, and its call. A node that is no call names the next one."""
        nodes: dict[tuple[int, bool, int], list[str]]
        nodes = {(call, True, 0): [] for call in range(len(self.calls))}
        for life in lives:
            name, end = str(life.index), self._end(life)
            uses = life.all_uses(end)
            for call in (call for use in uses for call in use if call != life.calls[0]):
                nodes[call, True, 0].append(name)
            # The planner frees a buffer at its last read, but autograd may keep one for longer.
            if uses[-1].stop < end:
                nodes[end, False, life.index] = [name]
        order = sorted(nodes)
        return [nodes[key] for key in order], [key[:2] for key in order]
