"""Records what the data pipeline offers, and has a pass traced when a batch brings an id out of range."""

from __future__ import annotations

from typing import Any

from torch.utils.data import RandomSampler, Subset, default_collate

from hyperhooks import events
from hyperhooks.capture.values import extremes, is_dense, read_field
from hyperhooks.collector.context import Context
from hyperhooks.events import Hook
from hyperhooks.events.examples import Examples
from hyperhooks.rules.runner import Runner
from hyperhooks.tensors.nested import flatten
from hyperhooks.trace import Batch, Field

_MOST_FIELDS = 32
_MOST_BATCHES_IN_A_PASS = 64
"""A loop that never runs backward must not be recorded for ever."""
_MOST_ALERTS = 8


class BatchRecorder(Hook):
    optional = ("on_examples",)

    def __init__(self, runner: Runner) -> None:
        self.batch = Batch()
        self.table_sizes: set[int] = set()
        self._runner = runner
        self._example_fields: dict[str, Field] = {}
        self._removed_columns: set[str] = set()
        self._columns: set[str] | None = None
        self._collated: int | None = None
        self._bounds: dict[str, tuple[int, int]] = {}
        self._alerts = self._recorded = self._backwards = 0

    def on_examples(self, event: Examples, context: Context) -> None:
        self._collated = event.count
        if self._records(context):
            self._note_example(event.fields)

    def _records(self, context: Context) -> bool:
        if self._backwards != context.run.backwards:
            self._backwards, self._recorded = context.run.backwards, 0
        is_wanted = self._runner.schedule.plan.passes or not context.run.backwards
        return is_wanted and self._recorded < _MOST_BATCHES_IN_A_PASS

    def _note_example(self, fields: dict[str, Any]) -> None:
        for name, value in fields.items():
            is_array = is_dense(value) or type(value).__module__ == "numpy"
            floating = is_array and "float" in str(value.dtype)
            self._example_fields[name] = Field(name, (1, *value.shape) if is_array else (), floating)

    def on_batch(self, event: events.Batch, context: Context) -> None:
        samples, self._collated = self._collated, None
        watches_ids = self._alerts < _MOST_ALERTS and bool(self.table_sizes or not context.run.backwards)
        if not (watches_ids or self._records(context)):
            return
        tensors = {
            slot if slot and not slot[0].isdigit() else f"batch.{slot}".rstrip("."): tensor
            for slot, tensor in flatten(event.batch, _MOST_FIELDS)
            if is_dense(tensor)
        }
        if watches_ids:
            self._watch_ids(tensors, context)
        if not self._records(context):
            return
        self._recorded += 1
        fields = {name: read_field(name, tensor) for name, tensor in tensors.items()}
        batch = self.batch = Batch(fields, self._example_fields, self._removed_columns, samples)
        if (loader := event.loader) is None:
            return
        batch.stacked = loader.collate_fn is default_collate
        batch.shuffled = (
            isinstance(loader.sampler, RandomSampler) or getattr(loader.sampler, "shuffle", None) is True
        )
        if batch.stacked and tensors:
            batch.samples = next((len(tensor) for tensor in tensors.values() if tensor.dim()), None)
        elif samples is None:
            batch.samples = getattr(loader.batch_sampler, "batch_size", None)
        if event.index == 0:
            self._peek(loader.dataset)

    def _watch_ids(self, tensors: dict[str, Any], context: Context) -> None:
        """Batches are still on the host, so this waits for no device."""
        for name, tensor in tensors.items():
            if tensor.is_cpu and (new := extremes(tensor)):
                low, high = self._bounds.get(name, new)
                self._bounds[name] = min(low, new[0]), max(high, new[1])
                if new[0] < 0 <= low or any(high < size <= new[1] for size in self.table_sizes):
                    self._alerts += 1
                    trainer = context.run.trainer
                    ahead = (trainer and trainer.accumulation) or 1  # loaders run ahead
                    self._runner.start_spot_audit(context, passes=2 + ahead)

    def _peek(self, dataset: Any) -> None:
        """Workers collate out of sight. A list and a table can be read without running the user's code."""
        while type(dataset) is Subset:
            dataset = dataset.dataset
        if type(dataset) is list and dataset and all(type(row) is dict for row in dataset[:64]):
            rows = dataset[:64]
            self._note_example(
                {k: v for k, v in rows[0].items() if all(row.get(k) is not None for row in rows)}
            )
        elif type(dataset).__module__ == "datasets.arrow_dataset":
            self._columns = set(dataset.column_names)

    def for_trace(self, context: Context) -> Batch:
        """The trainer is known only once training has begun, which is after the first batch."""
        if context.run.trainer is not None and self._columns is not None:
            self._removed_columns.update(set(context.run.trainer.columns) - self._columns)
        self.batch.columns = self._columns or set()
        return self.batch
