"""The mixture file, with every number as the exact decimal that was typed."""

from __future__ import annotations

import re
import sys
from fractions import Fraction
from numbers import Integral, Real
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, PlainValidator, field_validator, model_validator

_DECIMAL = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")


def _number(value: Any) -> Fraction:
    if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"expected a number such as 1500 or 0.7, but found {value!r:.80}.")
    magnitude: Any = abs(value)
    if not magnitude <= sys.float_info.max:  # NaN too
        raise ValueError(f"must be finite, but is {value!s:.80}.")
    if isinstance(value, Fraction):
        return value
    return Fraction(int(value)) if isinstance(value, Integral) else Fraction(str(value))


def _non_negative(value: Any) -> Fraction:
    if (number := _number(value)) < 0:
        raise ValueError(f"must not be negative, but is {value}.")
    return number


def _positive(value: Any) -> Fraction:
    if (number := _number(value)) <= 0:
        raise ValueError(f"must be positive, but is {value}.")
    return number


def _whole(value: Any) -> int:
    if (number := _positive(value)).denominator != 1:
        raise ValueError(f"must be a whole number, but is {value}.")
    return int(number)


def as_list(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else [value]


Number = Annotated[Fraction, PlainValidator(_number)]
NonNegative = Annotated[Fraction, PlainValidator(_non_negative)]
Positive = Annotated[Fraction, PlainValidator(_positive)]
Whole = Annotated[int, PlainValidator(_whole)]
PerSource = Annotated[list[NonNegative], BeforeValidator(as_list)]


class _Inherited(BaseModel, extra="forbid"):
    """Keys that a task takes from the top of the file, unless it has its own."""

    batch_size: Whole | None = None
    """The samples in a batch, over all ranks."""
    sequence_length: Whole | None = None
    """The tokens in a sample. Without it, `batch_size` counts tokens."""
    max_epochs: Positive | None = None
    """A cap on a task's epochs."""


class Task(_Inherited):
    batches: PerSource | None = None
    """The task's size: a number, or a list with one for each source. The total must be positive."""
    samples: PerSource | None = None
    """The size in samples, in place of `batches`."""
    tokens: PerSource | None = None
    """The size in tokens, in place of `batches`."""
    source_weights: PerSource | None = None
    """One for each source. By default, their sizes."""
    paths: Annotated[list[str], BeforeValidator(as_list)] | None = None
    """The sources' names or file prefixes."""
    weight: NonNegative | None = None
    """The task's share of the steps. Give it for every task or for none, with a positive sum."""
    epochs: Positive | None = None
    """How often the task is gone through, in place of `weight`. Give it for every task or for none."""

    @model_validator(mode="after")
    def _check_sources(self) -> Task:
        units = [key for key in ("batches", "samples", "tokens") if getattr(self, key) is not None]
        if len(units) != 1:
            raise ValueError("give its size as exactly one of 'batches', 'samples' and 'tokens'.")
        if sum(self.amounts) == 0:
            raise ValueError(f"'{units[0]}' must have a positive total.")
        for key, entries in (("source_weights", self.source_weights), ("paths", self.paths)):
            if entries is not None and len(entries) != len(self.amounts):
                raise ValueError(
                    f"'{key}' has {len(entries)} entries, but '{units[0]}' has {len(self.amounts)}."
                )
        if self.source_weights and sum(self.source_weights) == 0:
            raise ValueError("'source_weights' must have a positive sum.")
        if not any(map(min, self.amounts, self.source_weights or self.amounts)):
            raise ValueError(f"'source_weights' draws only from sources whose '{units[0]}' is 0.")
        return self

    @property
    def amounts(self) -> list[Fraction]:
        return self.batches or self.samples or self.tokens or []

    @property
    def sizes(self) -> list[Fraction]:
        """Each source's size in batches."""
        per_batch = 1 if self.batches else self.batch_size or 1
        per_sample = (self.sequence_length or 1) if self.tokens else 1
        return [amount / (per_batch * per_sample) for amount in self.amounts]


class Mixture(_Inherited):
    tasks: dict[str, Task]
    """Each task by its name."""
    steps: Whole | None = None
    """The length of the run. Not with `epochs`. By default, until every source with a weight is finished."""
    temperature: Positive | None = None
    """Each weight is raised to `1 / temperature`. Not with `epochs`."""
    weight_by: Literal["size", "sources"] = "size"
    """Without weights or epochs, tasks follow their `size` or their number of `sources`."""
    warn_epochs: Positive = Fraction(10)
    """A source with more epochs than this gets a warning."""

    @field_validator("tasks", mode="before")
    @classmethod
    def _name_tasks(cls, tasks: Any) -> Any:
        if tasks == {}:
            raise ValueError("name at least one task.")
        return {str(name): task for name, task in tasks.items()} if isinstance(tasks, dict) else tasks

    @model_validator(mode="after")
    def _inherit(self) -> Mixture:
        for name, task in self.tasks.items():
            for key in _Inherited.model_fields:
                setattr(task, key, getattr(task, key) or getattr(self, key))
            if not task.batches and not task.batch_size:
                unit = "samples" if task.samples else "tokens"
                raise ValueError(f"tasks.{name}: '{unit}' needs a 'batch_size', here or at the top.")
        return self

    @model_validator(mode="after")
    def _check_shares(self) -> Mixture:
        weighted, timed = self._having("weight"), self._having("epochs")
        if weighted and timed:
            raise ValueError(
                f"tasks.{weighted[0]} has 'weight' and tasks.{timed[0]} has 'epochs'. Use one kind."
            )
        for key, having in (("weight", weighted), ("epochs", timed)):
            if 0 < len(having) < len(self.tasks):
                without = min(self.tasks.keys() - having)
                raise ValueError(f"tasks.{without}: '{key}' is missing. Give it for every task or for none.")
        if weighted and not any(task.weight for task in self.tasks.values()):
            raise ValueError(f"tasks: 'weight' must have a positive sum, but is 0 for {', '.join(weighted)}.")
        for key in ("steps", "temperature"):
            if timed and getattr(self, key):
                raise ValueError(f"'{key}' goes only with weights, but tasks.{timed[0]} has 'epochs'.")
        return self

    def _having(self, key: str) -> list[str]:
        return [name for name, task in self.tasks.items() if getattr(task, key) is not None]
