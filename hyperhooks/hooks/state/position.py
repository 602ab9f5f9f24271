"""Follows where the training data stands, at next to no cost for each batch."""

from __future__ import annotations

import weakref
from dataclasses import replace
from typing import Any

from hyperhooks.events import Batch
from hyperhooks.hooks.state.snapshots import Position
from hyperhooks.samplers import batch_count
from hyperhooks.tensors.fingerprints import fingerprints_of, joint_checksum
from hyperhooks.tensors.nested import flatten

_MOST_TENSORS = 4
_SHUFFLERS = ("RandomSampler", "SeedableRandomSampler")


def batch_checksum(batch: Any) -> int:
    return joint_checksum(fingerprints_of(tensor for _, tensor in flatten(batch, _MOST_TENSORS)))


def _shuffles(loader: Any) -> bool:
    """Whether every pass is a new permutation of all the data, and so cannot go on from another's middle."""
    sampler = getattr(loader, "batch_sampler", None)
    sampler = (
        getattr(sampler, "batch_sampler", sampler)
        if type(sampler).__name__ == "BatchSamplerShard"
        else sampler
    )
    inner = getattr(sampler, "sampler", None) if type(sampler).__name__ == "BatchSampler" else None
    return type(inner).__name__ in _SHUFFLERS and not getattr(inner, "replacement", False)


class DataPosition:
    def __init__(self) -> None:
        self._position = Position()
        self._passes: weakref.WeakKeyDictionary[Any, Position] = weakref.WeakKeyDictionary()
        self._latest: tuple[Position, int] | None = None
        self._cut_at: int | None = None

    def note_batch(self, event: Batch) -> None:
        loader = event.loader
        if loader is None:
            return
        if event.index == 0 or loader not in self._passes:
            length = batch_count(loader)
            worth_it = event.index == 0 and (length is None or length > 2)
            opening = batch_checksum(event.batch) if worth_it else 0
            self._passes[loader] = Position(0, length, _shuffles(loader), opening)
        self._latest = self._passes[loader], event.index

    def note_training(self) -> None:
        """The last batch, of whichever loader, is being trained on."""
        if self._latest is not None:
            (current, index), self._latest, own = self._latest, None, self._position
            if own.index is not None and index < own.index:
                self._cut_at = own.index + 1  # a loop may end each pass early
            own.index, own.shuffled, own.opening = index, current.shuffled, current.opening
            own.length = current.length
            own.first_opening = own.first_opening or own.opening

    def note_first_input(self, checksum: int) -> None:
        self._position.first_input = self._position.first_input or checksum

    def read(self) -> Position:
        own = self._position
        at_cut = own.index is not None and own.index + 1 == self._cut_at
        return replace(own, length=self._cut_at if at_cut else own.length)
