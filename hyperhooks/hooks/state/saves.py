"""Keeps the fingerprints of this launch's saves in its record, and finds a save again by them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from hyperhooks.collector.context import Context
from hyperhooks.hooks.state.snapshots import OptimizerState, Origin, Snapshot, search_keys

INDEX_NOTE = "checkpoints"
KEPT = 64


def note_name(place: int) -> str:
    return f"checkpoint-{place}"


def _as_json(snapshot: Snapshot) -> dict[str, Any]:
    """Not `asdict`, which copies every value."""
    optimizers = [
        {
            **vars(optimizer),
            "parameters": list(map(vars, optimizer.parameters)),
            "schedule": optimizer.schedule and vars(optimizer.schedule),
        }
        for optimizer in snapshot.optimizers
    ]
    return {**vars(snapshot), "optimizers": optimizers, "position": vars(snapshot.position)}


class Candidate(NamedTuple):
    search_keys: Sequence[int]
    read: Callable[[], Origin | None]


Earlier = Callable[[], Iterable[Candidate]]
"""The saves of earlier launches, the newest first."""


class Saves:
    def __init__(self, earlier: Earlier, flush: Callable[[], None]) -> None:
        self._earlier = earlier
        self._flush = flush
        self._kept: dict[int, Snapshot] = {}
        self._index: dict[int, dict[str, Any]] = {}
        self._count = 0
        self.last: Snapshot | None = None

    def add(self, snapshot: Snapshot) -> None:
        place, self._count = self._count % KEPT, self._count + 1
        self._index.pop(place, None)
        self._index[place] = {"note": place, "step": snapshot.step, "marks": search_keys(snapshot.optimizers)}
        self.last = self._kept[place] = snapshot

    def store_last(self, context: Context, at_once: bool) -> None:
        """With `at_once` it is on disk on return, since a job is often killed right after it has saved."""
        assert self.last is not None
        context.note(note_name((self._count - 1) % KEPT), _as_json(self.last))
        context.note(INDEX_NOTE, list(self._index.values()))
        if at_once:
            self._flush()

    def _candidates(self) -> Iterator[Candidate]:
        for place in reversed(self._index):
            yield Candidate(self._index[place]["marks"], partial(Origin, self._kept[place]))
        yield from self._earlier()

    def find(self, optimizers: Sequence[OptimizerState]) -> Origin | None:
        parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
        weights = {parameter.weights for parameter in parameters if parameter.distinct}
        moments = {parameter.moments for parameter in parameters if parameter.moments}
        best: tuple[int, Candidate] | None = None
        for candidate in self._candidates():
            by_weights = len(weights.intersection(candidate.search_keys))
            by_moments = len(moments.intersection(candidate.search_keys))
            # A few equal weights may be some that never move.
            if by_moments or 4 * by_weights > len(candidate.search_keys):
                if best is None or by_weights + by_moments > best[0]:
                    best = by_weights + by_moments, candidate
                if by_weights + by_moments == len(candidate.search_keys):
                    break
        return None if best is None else best[1].read()
