"""Decides which of one context's saved storages leave one device, and when they return.

A storage can leave only while it is idle, which means that saved tensors alone keep it alive.
Nothing announces that moment, so each hook looks at the storages that are in use. Without a budget,
every one leaves when it is seen to be idle.

With a budget, two things decide. A step that repeats an earlier one, call for call, follows the
plan that was made from that one. And at each hook, whatever the plan says, the oldest idle storages
leave until the rest fit. So a wrong plan costs time, and never the budget. After a step that fitted
whole, only a tally is kept, until that passes the budget.

One lock for each device guards all of this. Callbacks of weak references only append to a queue.
"""

import bisect
import collections
import contextlib
import functools
import logging
import threading
import weakref
from collections.abc import Callable, Container
from operator import attrgetter
from typing import Any

import torch

from ..._native import Engine, format_size
from .. import _devices
from .saved import Saved, Storage, Streams, current_stream, is_capturing
from .step import UNPACK, Call, Life, Step
from .tally import Tally

# A model's buffers are in use for ever, so a hook looks only at the latest storages and a few more.
_LATEST, _OTHERS = 16, 4
# This many different steps are remembered, and none is longer than this many calls.
_STEPS, _LONGEST_STEP = 8, 1 << 17
# Without a plan, copies that overlap other work may take one part in this many of the room.
_OVERLAP = 8

_log = logging.getLogger("hostpin")
_by_position = attrgetter("position")


class Entry(weakref.ref[Storage]):
    """A tracker's record of a storage, which outlives it until the next hook."""

    # A weak reference would compare by its target, which may have gone.
    __hash__, __eq__, __ne__ = object.__hash__, object.__eq__, object.__ne__
    tracker: "Tracker"
    step: Step
    life: Life
    memory: weakref.ref[torch.UntypedStorage]
    # This is the position of its latest saved tensor.
    position = 0
    # It counts for this many bytes while it is on the device.
    charge = 0
    is_away = False


class _Device:
    """What all contexts share, so that each one moves what an earlier one could not yet."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.storages: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()
        # Here and in a tracker, a dictionary with no values is a set that keeps its order.
        self.in_use: dict[Entry, None] = {}
        self._turn = 0

    def poll(self, now: Streams, everything: bool = False) -> None:
        entries = list(self.in_use)
        if not everything and len(entries) > _LATEST + _OTHERS:
            self._turn = (self._turn + _OTHERS) % (len(entries) - _LATEST)
            storages = (entry() for entry in entries[self._turn : self._turn + _OTHERS])
            # Old storages tend to go together, as those of a cache or a compiled graph do.
            if all(storage is not None and not storage.is_idle() for storage in storages):
                entries = entries[-_LATEST:]
        for entry in entries:
            if (storage := entry()) is None:
                self.in_use.pop(entry, None)
            elif storage.is_idle():
                del self.in_use[entry]
                entry.tracker.found_idle(entry, now)


@functools.cache
def _shared(device: torch.device) -> _Device:
    return _Device()


class Tracker:
    def __init__(
        self,
        device: torch.device,
        open_engine: Callable[[], Engine],
        budget: int | None,
        min_bytes: int,
        prefetch: int,
    ):
        self.engine: Engine | None = None
        self._device, self._shared, self._open_engine = device, _shared(device), open_engine
        self._budget, self._min_bytes, self._prefetch = budget, min_bytes, prefetch
        self._capturing = _devices.capture_test(device)
        self._dead: collections.deque[Entry] = collections.deque()
        self._entries: dict[Entry, None] = {}
        self._idle: dict[Entry, None] = {}
        self._leaving: dict[Entry, None] = {}
        # These are leaving, away or returning, in the order of their positions.
        self._gone: list[Entry] = []
        # The second counts the part of the first that may yet turn out not to be activations.
        self._charged = self._unsure = self._peak = self._position = 0
        self._room: int | None = None
        self._moved = {way: {"count": 0, "bytes": 0} for way in ("offloads", "prefetches")}
        self._kept: weakref.WeakValueDictionary[int, torch.UntypedStorage]
        self._kept = weakref.WeakValueDictionary()
        self._tally: Tally | None = None
        self._known: list[Step] = []
        self._step = Step(budget or 0)
        self._step_entries: list[Entry] = []
        # This is a known step whose calls began as those of the current one have.
        self._model: Step | None = None
        self._fetched = 0
        self._entered = self._warned = False

    def enter(self) -> None:
        self._entered = True
        if self._tally is not None:
            self._tally.begin_step()

    def save(self, saved: Saved) -> None:
        tally = self._tally
        if tally is not None and (self._capturing() or tally.add(saved)):
            return
        with self._shared.lock:
            now = current_stream(self._device)
            if is_capturing(now):
                return
            self._forget_the_dead()
            if tally is None:
                self._end_step_if_due()
                if self._tally is None:
                    self._track(saved, now)
                else:
                    self.save(saved)
                return
            tally.limit = self._limit
            if tally.total <= tally.limit:
                return
            # The tally does not know in which streams its tensors were written.
            if self._device.type != "cpu":
                torch.accelerator.synchronize(self._device)
            self._tally, self._peak = None, max(self._peak, tally.peak)
            self._step.is_rough, self._entered = True, False
            for earlier in tally.alive():
                if earlier.storage is None:
                    self._track(earlier, now)

    def unpack(self, saved: Saved, storage: Storage) -> torch.Tensor:
        with self._shared.lock:
            entry, now = storage.entry, current_stream(self._device)
            can_move = self._budget is not None and not is_capturing(now)
            self._forget_the_dead()
            if can_move:
                self._shared.poll(now)
            if not entry.life.is_activation and storage.is_idle():
                self._count_as_activation(entry)
            # No later poll may send it away.
            self._shared.in_use.pop(entry, None)
            if entry in self._leaving:
                self._land(entry, wait=True)
            if can_move:
                self._make_room(entry.charge if entry.is_away else 0, now, entry)
            if entry.is_away:
                self._fetch(entry, storage, now)
            if storage.memory is None:
                self._restore(entry, storage, now)
            tensor = storage.view(saved, now)
            self._note(entry, UNPACK)
            entry.step.has_unpacked = True
            if self._budget is None:
                self._shared.in_use.pop(entry, None)
            # Being early is optional, so it must not be what runs the device out of memory.
            with contextlib.suppress(torch.OutOfMemoryError):
                if self._model is not None and entry.step is self._step:
                    self._fetch_as_planned(self._model, now)
                else:
                    self._fetch_earlier(saved.position, entry.step, now)
            self._note_peak()
            return tensor

    def settle(self) -> None:
        """Moves whatever has become idle since the last hook."""
        if self._tally is not None and not self._entries:
            return
        with self._shared.lock, torch.inference_mode(False):
            now = current_stream(self._device)
            self._forget_the_dead()
            if not is_capturing(now):
                self._shared.poll(now, everything=True)
                self._make_room(0, now)

    def found_idle(self, entry: Entry, now: Streams) -> None:
        life = entry.life
        life.end_use(len(entry.step.calls))
        self._count_as_activation(entry)
        if not life.can_move:
            return
        self._idle[entry] = None
        if self._budget is None or (
            self._model is not None
            and entry.step is self._step
            and (life.index, life.calls[-1]) in self._model.schedule.departures
        ):
            self._leave(entry, now)

    def stats(self) -> dict[str, Any]:
        with self._shared.lock:
            self._forget_the_dead()
            self._land_those_that_have_left()
            current, peak = self._charged - self._unsure, self._peak
            if self._tally is not None:
                self._tally.recount()
                current, peak = current + self._tally.total, max(peak, self._tally.peak)
            moved = {way: dict(figures) for way, figures in self._moved.items()}
            planned = self._model is not None or self._tally is not None
            on_device = {"current": current, "peak": max(peak, current)}
            return moved | {"on_device": on_device, "planned": planned}

    @property
    def _limit(self) -> int:
        return (self._budget or 0) - self._charged

    # Following the step.

    def _track(self, saved: Saved, now: Streams) -> None:
        if not saved.is_plain():
            return
        memory = saved.tensor.untyped_storage()
        nbytes = memory.nbytes()
        if self._budget is None and nbytes < self._min_bytes:
            return
        self.engine = self.engine or self._open_engine()
        storage = self._shared.storages.get(id(memory))
        if storage is None or storage.memory is not memory:
            storage = self._shared.storages[id(memory)] = Storage(memory)
            self._admit(storage, memory, saved.has_history)
        del memory
        # The context that first saved a storage looks after it.
        entry, owner = storage.entry, storage.entry.tracker
        self._shared.in_use.pop(entry, None)
        self._shared.poll(now)
        storage.add(saved, now)
        saved.position = entry.position = owner._position = owner._position + 1
        owner._room = None
        owner._note(entry, nbytes)
        if not entry.charge and owner._may_be_activation(entry):
            entry.charge = nbytes
            owner._charged += nbytes
            owner._unsure += 0 if entry.life.is_activation else nbytes
        if self._budget is not None and self._model is None:
            self._start_leaving(self._budget - self._budget // _OVERLAP, now)
        self._make_room(0, now)
        self._note_peak()

    def _admit(self, storage: Storage, memory: torch.UntypedStorage, has_history: bool) -> None:
        entry = storage.entry = Entry(storage, self._dead.append)
        step, nbytes = self._step, memory.nbytes()
        entry.tracker, entry.step, entry.memory = self, step, weakref.ref(memory)
        # A storage that cannot be resized is on loan, so dropping it frees nothing for sure.
        can_move = nbytes >= self._min_bytes and memory.resizable()
        entry.life = Life(len(step.lives), nbytes, can_move, has_history)
        step.lives.append(entry.life)
        step.alive += 1
        self._step_entries.append(entry)
        self._entries[entry] = None

    def _may_be_activation(self, entry: Entry) -> bool:
        if entry.life.is_activation:
            return True
        if self._model is not None and entry.step is self._step:
            return self._model.lives[entry.life.index].is_activation
        return id(entry.memory()) not in self._kept

    def _count_as_activation(self, entry: Entry) -> None:
        if not entry.life.is_activation:
            entry.life.is_activation = True
            self._unsure -= entry.charge
            self._charged += entry.life.nbytes - entry.charge
            entry.charge = entry.life.nbytes

    def _note(self, entry: Entry, what: int) -> None:
        """A hook has been called for ``entry``, which is in use from now on."""
        self._idle.pop(entry, None)
        self._shared.in_use.pop(entry, None)
        self._shared.in_use[entry] = None
        if entry.step is not self._step:
            return
        life, calls = entry.life, self._step.calls
        call: Call = life.index, what
        at = len(calls)
        life.calls.append(at)
        calls.append(call)
        if life.in_use_since is None:
            life.in_use_since = at
        if at == 0 or (self._model is not None and self._model.calls[at : at + 1] != [call]):
            alike = (known for known in self._known if known.calls[: at + 1] == calls)
            self._model, self._fetched = next(alike, None), 0

    def _end_step_if_due(self) -> None:
        step, entered, self._entered = self._step, self._entered, False
        is_over = step.alive == 0 or (entered and step.has_unpacked)
        if not step.calls or not (is_over or len(step.calls) > _LONGEST_STEP):
            return
        entries = self._step_entries
        self._step, self._step_entries, self._model = Step(step.budget), [], None
        if self._budget is None or not step.has_unpacked:
            return
        same = next((known for known in self._known if known.calls == step.calls), None)
        others = [known for known in self._known if known is not same]
        if same is not None and not same.is_rough:
            self._known = [same, *others]
        elif step.can_be_planned():
            self._known = [step, *others][:_STEPS]
        # A tally could not make room for what an older graph has to fetch.
        if step.activation_bytes() <= self._limit and not self._gone:
            gone = (it.life for it in entries if it.memory() is None)
            inputs = [life.nbytes for life in gone if not life.is_activation]
            self._tally = Tally(self._limit, self._kept, inputs)

    def _forget_the_dead(self) -> None:
        was_copying = False
        while self._dead:
            entry = self._dead.popleft()
            life, step = entry.life, entry.step
            for entries in (self._entries, self._idle, self._leaving, self._shared.in_use):
                entries.pop(entry, None)
            was_copying |= self._remove_from_gone(entry) and not entry.is_away
            self._charged -= 0 if entry.is_away else entry.charge
            life.end = len(step.calls)
            step.alive -= 1
            if not life.is_activation:
                self._unsure -= entry.charge
                if (memory := entry.memory()) is not None:
                    self._kept[id(memory)] = memory
        # A copy that nobody wants any more keeps its device memory until it has ended.
        if was_copying and self._budget is not None and self.engine and not self._capturing():
            self.engine.synchronize()

    def _note_peak(self) -> None:
        activations = self._charged - self._unsure
        self._peak = max(self._peak, activations)
        if self._budget is not None and activations > self._budget and not self._warned:
            self._warned = True
            _log.warning(
                "offload_activations is over its budget of %s: %s of saved activations are in use "
                "at once or under min_bytes, and cannot leave the device",
                *map(format_size, (self._budget, activations)),
            )

    # Moving.

    def _make_room(self, nbytes: int, now: Streams, wanted: Entry | None = None) -> None:
        """Waits until ``nbytes`` more fit in the budget, or nothing else can leave."""
        if self._budget is None or nbytes <= self._limit:
            return
        spared = set() if wanted is None else {wanted}
        if wanted is not None and self._model is not None and wanted.step is self._step:
            # Those that are unpacked with it would come straight back, and lower no peak.
            together = self._model.unpacked_with(wanted.life.index, len(self._step.calls))
            spared.update(self._step_entries[at] for at in together if at < len(self._step.lives))
        self._start_leaving(self._budget - nbytes, now, spared)
        self._wait_for_room(nbytes)

    def _wait_for_room(self, nbytes: int) -> bool:
        while nbytes > self._limit and self._leaving:
            self._land(next(iter(self._leaving)), wait=True)
        return nbytes <= self._limit

    def _staying(self) -> int:
        return self._charged - sum(entry.charge for entry in self._leaving)

    def _start_leaving(self, most: int, now: Streams, spared: Container[Entry] = ()) -> None:
        has_polled = False
        while self._staying() > most:
            if oldest := next((entry for entry in self._idle if entry not in spared), None):
                self._leave(oldest, now)
            elif has_polled:
                return
            else:
                self._shared.poll(now, everything=True)
                has_polled = True

    def _leave(self, entry: Entry, now: Streams) -> None:
        # After a failure it is not tried again, and stays on the device.
        del self._idle[entry]
        if (storage := entry()) is None:
            return
        if storage.memory is None:
            self._restore(entry, storage, now)
        assert self.engine is not None
        self._count("offloads", storage.leave(self.engine, now))
        self._leaving[entry] = None
        bisect.insort(self._gone, entry, key=_by_position)
        storage.hand_over()
        self._land_those_that_have_left()

    def _land(self, entry: Entry, wait: bool) -> bool:
        storage = entry()
        if storage is not None and not storage.has_left(wait):
            return False
        del self._leaving[entry]
        entry.is_away = True
        self._charged -= entry.charge
        return True

    def _land_those_that_have_left(self) -> None:
        while self._leaving and self._land(next(iter(self._leaving)), wait=False):
            pass

    def _fetch(self, entry: Entry, storage: Storage, now: Streams) -> None:
        self._count("prefetches", storage.prefetch(now))
        entry.is_away = False
        self._charged += entry.charge
        self._idle[entry] = None

    def _restore(self, entry: Entry, storage: Storage, now: Streams) -> None:
        storage.restore(now)
        self._shared.storages[id(storage.memory)] = storage
        self._remove_from_gone(entry)

    def _remove_from_gone(self, entry: Entry) -> bool:
        at = bisect.bisect_left(self._gone, entry.position, key=_by_position)
        if is_there := self._gone[at : at + 1] == [entry]:
            del self._gone[at]
        return is_there

    def _fetch_as_planned(self, model: Step, now: Streams) -> None:
        fetches, call = model.schedule.fetches, len(self._step.calls) - 1
        while self._fetched < len(fetches) and fetches[self._fetched].start <= call:
            fetch = fetches[self._fetched]
            entry = self._step_entries[fetch.storage]
            storage = entry()
            if storage is not None and fetch.needed > call:
                if entry in self._leaving and not self._land(entry, wait=False):
                    return
                if entry.is_away:
                    if not self._wait_for_room(entry.charge):
                        return
                    self._fetch(entry, storage, now)
            self._fetched += 1

    def _fetch_earlier(self, position: int, step: Step, now: Streams) -> None:
        """The backward pass wants tensors in roughly the reverse of the order of their saving."""
        stop = bisect.bisect_left(self._gone, position, key=_by_position)
        ahead = 0
        for entry in reversed(self._gone[max(stop - self._prefetch, 0) : stop]):
            ahead += entry.charge
            if self._room is None:
                self._room = _devices.free_bytes(self._device)
            if entry.step is not step or ahead > self._room // _OVERLAP:
                return
            if entry in self._leaving and not self._land(entry, wait=False):
                return
            if entry.is_away and (storage := entry()) is not None:
                if self._budget is not None and entry.charge > self._limit:
                    return
                self._fetch(entry, storage, now)

    def _count(self, way: str, nbytes: int) -> None:
        self._moved[way]["count"] += 1
        self._moved[way]["bytes"] += nbytes
