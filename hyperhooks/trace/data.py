"""What the data pipeline has offered, and what a model was given."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyperhooks.trace.model import Shape

MODALITIES = ("image", "video", "audio")
"""The roles of special ids that stand in for another input."""
Fingerprint = frozenset[tuple[Any, ...]]
"""One entry for each tensor of a batch whose values vary, starting with its number of elements."""


@dataclass(eq=False)
class Field:
    name: str
    shape: Shape = ()
    """Empty also if it is no tensor, or if only its name is known."""
    floating: bool = False
    values: np.ndarray = field(default_factory=lambda: np.arange(0))
    """A copy, for whole numbers and for a mask that is written with 0.0 and 1.0. Otherwise empty."""
    contiguous: bool = True
    used: bool = False
    """A traced operator was given it."""

    @property
    def matrix(self) -> np.ndarray | None:
        return self.values if self.values.ndim == 2 else None

    @property
    def is_mask(self) -> bool:
        return self.values.ndim == 2 and self.values.min() >= 0 and self.values.max() <= 1

    @property
    def is_features(self) -> bool:
        return self.floating and len(self.shape) > 1 and not self.values.size

    @property
    def is_signal(self) -> bool:
        """Whether it has the form of images, video or audio features."""
        return self.floating and len(self.shape) > 2

    def is_shaped_like(self, shape: Shape) -> bool:
        """Apart from the number of samples."""
        return bool(shape and self.shape) and shape[1:] == self.shape[1:]


@dataclass
class Batch:
    """The latest batch from a DataLoader, and what is known of the examples behind it."""

    fields: dict[str, Field] = field(default_factory=dict)
    """By key, or as `batch.0` where it has no keys."""
    example_fields: dict[str, Field] = field(default_factory=dict)
    """What the examples had before they were collated, with a first axis of 1."""
    removed_columns: set[str] = field(default_factory=set)
    """Those that the Trainer took out of the dataset."""
    samples: int | None = None
    columns: set[str] = field(default_factory=set)
    """Those that the dataset still has, if it is a table."""
    stacked: bool = False
    """The stock collator made it, so its first axis counts the examples."""
    shuffled: bool = False

    def where_lost(self, name: str) -> str:
        """A sentence on a field that the model never got."""
        if name in self.fields:
            return "The batch has it, but the call leaves it out."
        if name in self.removed_columns:
            return (
                "The dataset has it, but remove_unused_columns takes it out, since forward does not name it."
            )
        if name in self.example_fields or name in self.columns:
            return "The examples have it, but it is lost when they are collated."
        return ""


@dataclass
class Draw:
    """A batch that a loader handed out."""

    position: int
    """Within its pass over the data."""
    fingerprint: Fingerprint
    source: str | None = None
    asked_by_script: bool = True
    """The user's own code took it, and not a trainer."""
    one_off: bool = False
    """It did not come from a running `for` loop, as with `next(iter(loader))`."""
    evaluated: bool = False
    """The next call of a model was an evaluation."""


@dataclass(eq=False)
class Loader:
    """A DataLoader, or a series of them that were each made for one batch of the same dataset."""

    dataset: str
    draws: list[Draw] = field(default_factory=list)
    model_inputs: list[Fingerprint] = field(default_factory=list)
    """What the models were given in each of the latest training passes."""
    workers: int = 0
    length: float = 0
    """In batches. It is read only once a pass has broken off."""
    batches_itself: bool = True
    """False if the dataset hands out whole batches."""
    may_repeat: bool = False
    """What repeats in a plain container was put there, and a sampler such as GRPO's repeats by design."""
    is_only_source: bool = True
    """No other loader and no evaluation has been seen."""
