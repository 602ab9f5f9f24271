"""Follows the passes that DataLoaders make, and tells those that feed training from the rest."""

from __future__ import annotations

import weakref
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler

from hyperhooks._torch.training import requested_samples
from hyperhooks.events import BackwardEnd, Batch, LoaderEnd, Mode, RootCall
from hyperhooks.samplers import batch_count, samplers_of
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.samples import SampledFingerprints, Samples
from hyperhooks.tensors.unwrap import PLAIN_TYPES

_MOST_FIELDS = 16
_MOST_ROWS, _MOST_HASHED_BATCHES, _MOST_COLUMNS = 4096, 128, 256


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in flatten(value, _MOST_FIELDS) if not tensor.is_nested]


def _number(holder: Any, *names: str) -> int | None:
    values = (getattr(holder, name, None) for name in names)
    return next((int(value) for value in values if isinstance(value, int)), None)


def _draws_a_part(sampler: Any) -> bool:
    return isinstance(sampler, WeightedRandomSampler) or (
        isinstance(sampler, RandomSampler) and (sampler.replacement or requested_samples(sampler) is not None)
    )


def _row_hashes(batch: Any) -> list[int]:
    """One hash for each example, from the batch's largest field."""
    fields = [t for t in tensors_in(batch) if type(t) in PLAIN_TYPES and t.is_cpu and t.dim() > 1]
    largest = max(fields, key=torch.Tensor.numel, default=None)
    if largest is None or largest.layout is not torch.strided:
        return []
    samples = Samples(largest[:_MOST_ROWS].contiguous().unbind(), _MOST_COLUMNS).values()
    return [zlib.crc32(values.tobytes()) for values in samples if len(values)]


@dataclass(eq=False)
class LoaderPass:
    """One pass of a loader over its data."""

    dataset: Any
    """A weak reference that tells datasets apart."""
    batches: int | None
    """With a sampler of the user's own, it is known only once the pass has ended."""
    sampler: str = ""
    """The class of the sampler that has an epoch to set, if there is one."""
    stock: bool = False
    """It is torch's DistributedSampler, whose order follows from its settings."""
    settings: dict[str, Any] = field(default_factory=dict)
    shares: int = 1
    """Between how many ranks the loader says that it splits the data."""
    independent: bool = False
    """It draws at random, with no regard for other ranks."""
    first_batch: int | None = None
    seen: int = 0
    trained: int = 0
    """How many backward passes it has fed."""
    rows: list[int] | None = None
    last_rows: int = 0

    @property
    def complete(self) -> bool:
        return self.seen == self.batches

    @classmethod
    def of(cls, loader: Any) -> LoaderPass:
        try:
            dataset: Any = weakref.ref(loader.dataset)
        except TypeError:  # a list
            dataset = weakref.ref(loader)
        made = cls(dataset, batch_count(loader))
        for sampler in (*samplers_of(loader), loader.dataset):
            made.shares = max(made.shares, _number(sampler, "num_replicas", "num_processes") or 1)
            made.independent |= _draws_a_part(sampler)
            if sampler is not loader.dataset and hasattr(sampler, "set_epoch") and not made.sampler:
                made._read_sampler(sampler)
        return made

    def _read_sampler(self, sampler: Any) -> None:
        if _number(sampler, "epoch") is not None:
            self.sampler = type(sampler).__name__
            self.stock = type(sampler).__iter__ is DistributedSampler.__iter__
            self.settings = {name: _number(sampler, name) for name in ("epoch", "seed", "rank", "total_size")}
            self.settings["shuffle"] = getattr(sampler, "shuffle", self.settings["seed"] is not None) is True

    def add(self, event: Batch) -> None:
        self.seen = event.index + 1
        if self.rows is not None and len(self.rows) < _MOST_ROWS and event.index < _MOST_HASHED_BATCHES:
            hashes = _row_hashes(event.batch)
            self.rows += hashes
            self.last_rows = len(hashes)


class LoaderTracker:
    """Keeps the current pass of each loader."""

    def __init__(self, hash_rows: bool = False) -> None:
        self.first: LoaderPass | None = None
        """The first pass that was trained on for more than a batch."""
        self.latest: LoaderPass | None = None
        self._hash_rows = hash_rows
        self._passes: weakref.WeakKeyDictionary[Any, LoaderPass] = weakref.WeakKeyDictionary()
        self._candidates: list[LoaderPass] = []
        self._fresh = False

    def add_batch(self, event: Batch) -> LoaderPass | None:
        if event.loader is None:
            return None
        if event.index == 0:
            current = self._passes[event.loader] = LoaderPass.of(event.loader)
            current.rows = [] if self._hash_rows and self.first is None else None
            if current.sampler and not current.stock:
                current.first_batch = SampledFingerprints(tensors_in(event.batch)).checksum()
        elif (current := self._passes.get(event.loader)) is None:  # type: ignore[assignment]
            return None
        current.add(event)
        if not self._fresh:
            self._candidates, self._fresh = [], True
        if current not in self._candidates:
            self._candidates = [*self._candidates[-7:], current]
        return current

    def add_end(self, event: LoaderEnd) -> None:
        """A pass that has run out shows its length. That of a stream says nothing of the dataset's size."""
        current = self._passes.get(event.loader)
        if current is not None and not issubclass(type(event.loader.dataset), IterableDataset):
            current.batches = current.batches or current.seen

    def add_call(self, event: RootCall) -> None:
        """An evaluation of the trained model uses up the batches since the last backward."""
        root = event.call.root
        if event.mode is not Mode.EVAL or event.module.training or not (self._fresh and self._candidates):
            return
        if root.trained or any(param.trainable for param in root.parameters):
            self._candidates.pop()
            self._fresh = bool(self._candidates)

    def add_backward(self, event: BackwardEnd) -> LoaderPass | None:
        """The pass that fed this backward, if just one can have."""
        fresh, self._fresh = self._fresh, False
        # A loop may fetch several batches ahead, so with no new batch the last feeder still stands.
        self.latest = self._candidates[0] if len(self._candidates) == 1 else None
        if self.latest is None or (not fresh and self.latest.trained >= self.latest.seen):
            return None
        self.latest.trained += 1
        if self.first is None and self.latest.trained > 1:
            self.first = self.latest
        return self.latest
