"""What the data pipeline has offered: the examples' fields, and the latest batch."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import RandomSampler, Subset, default_collate

from hyperhooks.events import Batch
from hyperhooks.hooks.audit.data.evidence.values import grid, is_dense
from hyperhooks.tensors.nested import flatten

_MOST_FIELDS = 32


def batch_fields(batch: Any) -> dict[str, Any]:
    """A batch's tensors, by key, or as `batch.0` where it has no keys."""
    return {
        slot if slot and not slot[0].isdigit() else f"batch.{slot}".rstrip("."): tensor
        for slot, tensor in flatten(batch, _MOST_FIELDS)
        if is_dense(tensor)
    }


@dataclass
class Feed:
    example_names: set[str] = field(default_factory=set)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """Of each field that a batch has had."""
    grids: dict[str, Any] = field(default_factory=dict)
    """Copies of the latest batch's matrices of whole numbers."""
    columns: set[str] | None = None
    """Of the dataset that the loader reads, if it is a table."""
    samples: int | None = None
    """How many examples the latest batch has."""
    stacked: bool = False
    """The stock collator made it, so its first axis counts the examples."""
    shuffled: bool = False
    collated: int | None = None

    def add(self, event: Batch) -> None:
        fields = batch_fields(event.batch)
        self.shapes.update({name: tuple(tensor.shape) for name, tensor in fields.items()})
        self.grids = {name: values for name, tensor in fields.items() if (values := grid(tensor)) is not None}
        self.samples, self.collated = self.collated, None
        loader = event.loader
        if loader is None:
            return
        self.stacked = loader.collate_fn is default_collate
        self.shuffled = (
            isinstance(loader.sampler, RandomSampler) or getattr(loader.sampler, "shuffle", None) is True
        )
        if self.stacked and fields:
            self.samples = next((len(tensor) for tensor in fields.values() if tensor.dim()), None)
        elif self.samples is None:
            self.samples = getattr(loader.batch_sampler, "batch_size", None)
        if event.index == 0:
            self._peek(loader.dataset)

    def _peek(self, dataset: Any) -> None:
        """Workers collate out of sight. A list and a table can be read without running the user's code."""
        while type(dataset) is Subset:
            dataset = dataset.dataset
        if type(dataset) is list and dataset and all(type(row) is dict for row in dataset[:64]):
            rows: list[Mapping[Any, Any]] = dataset[:64]
            self.example_names.update(
                name for name in rows[0] if all(row.get(name) is not None for row in rows)
            )
        elif type(dataset).__module__ == "datasets.arrow_dataset":
            self.columns = set(dataset.column_names)
