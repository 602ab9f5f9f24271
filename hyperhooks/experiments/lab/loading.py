"""What the latest batches of the script's loaders tell of a model's inputs."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from torch.utils.data.dataloader import default_collate

from hyperhooks.experiments.lab.graph import Value, ancestors
from hyperhooks.experiments.lab.nested import members
from hyperhooks.experiments.lab.numbers import sample

_SHUFFLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_COMPARED = 256


class _Field(NamedTuple):
    """A tensor of a batch, whose first axis counts the samples."""

    shape: torch.Size
    values: Tensor
    is_shuffled: bool

    def equals(self, tensor: Tensor) -> bool:
        """In float32, since the loop may have cast it to that."""
        return torch.equal(self.values.float(), sample(tensor, _COMPARED).float())


class Loading:
    def __init__(self) -> None:
        self._fields: deque[_Field] = deque(maxlen=512)

    def note(self, batch: Any, loader: DataLoader[Any]) -> None:
        sampler: Any = loader.batch_sampler
        while hasattr(sampler, "batch_sampler"):  # Accelerate wraps it
            sampler = sampler.batch_sampler
        size, order = getattr(sampler, "batch_size", None), getattr(sampler, "sampler", None)
        shuffles = isinstance(order, _SHUFFLERS) or getattr(order, "shuffle", None) is True
        for _, tensor in members(batch, objects=True):
            # The user's own collator may put time first.
            is_stacked = loader.collate_fn is default_collate or tensor.shape[:2].count(size) == 1
            if tensor.layout is torch.strided and tensor.shape[:1] == (size,) and is_stacked:
                self._fields.append(_Field(tensor.shape, sample(tensor, _COMPARED), shuffles))

    def axis_of_samples(self, value: Value, shuffled: bool = False) -> int | None:
        """If it was made from a loader's batch, and with `shuffled`, from one that shuffles."""
        for source in reversed(ancestors([value])):
            alike = (
                it for it in self._fields if it.shape == source.shape and (it.is_shuffled or not shuffled)
            )
            if source.data is None or not any(it.equals(source.data) for it in alike):
                continue
            places = [axis for axis, size in enumerate(value.shape[:2]) if size == source.shape[0]]
            return 0 if source is value else places[0] if len(places) == 1 else None
        return None
