"""What has been read and loaded since the last step."""

from __future__ import annotations

import math
import re
import weakref
from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.events.optimizers import held_by
from hyperhooks.events.state import Contents
from hyperhooks.hooks.state.snapshots import moments_of
from hyperhooks.tensors.fingerprints import sample_checksums

_STEP_KEY = re.compile(r"(^|[._])(steps?|iter|iteration|iter_num|updates|num_updates)$")


@dataclass
class OptimizerLoad:
    optimizer: weakref.ref[Optimizer]
    kind: str
    tensors: frozenset[int]
    shapes: Counter[tuple[int, ...]]
    has_moments: bool
    source: str | None

    @classmethod
    def of(cls, optimizer: Optimizer, source: str | None = None) -> OptimizerLoad:
        tensors = held_by(optimizer)
        return cls(
            weakref.ref(optimizer),
            type(optimizer).__name__,
            frozenset(map(id, tensors)),
            Counter(tuple(tensor.shape) for tensor in tensors),
            any(moments_of(optimizer, tensor) for tensor in tensors),
            source,
        )


@dataclass
class Loads:
    read: bool = False
    """Whether a file has been read."""
    paths: list[str] = field(default_factory=list)
    moments: bool = False
    """Whether a file had an optimizer's moments."""
    optimizer_in_place: bool = False
    schedule: int = 0
    """The position of a scheduler in a file."""
    step: int = 0
    """What a file gives as its step, going by its keys. It may number steps, but must grade no finding."""
    scaler: bool = False
    samples: dict[int, set[int | None]] = field(default_factory=dict)
    """Of the files' weights, by their size, to know those that a script copies in by hand."""
    optimizers: list[OptimizerLoad] = field(default_factory=list)

    def note_file(self, path: str | None, contents: Contents, in_place: bool) -> None:
        self.read = True
        self.paths = [*self.paths[-7:], path] if path else self.paths
        self.moments |= any(entry.key.rpartition(".")[2] != "step" for entry in contents.moments)
        self.optimizer_in_place |= in_place and contents.optimizers > 0
        if contents.moments or contents.has_model:
            samples = sample_checksums(entry.tensor for entry in contents.weights)
        else:  # a dataset's files are too many to sample
            samples = [None] * len(contents.weights)
        for entry, sample in zip(contents.weights, samples, strict=True):
            self.samples.setdefault(math.prod(entry.shape or ()), set()).add(sample)
        for key, value in contents.numbers.items():
            self.scaler |= key.endswith("growth_factor")
            if type(value) is int and key.endswith("last_epoch"):
                self.schedule = max(self.schedule, value)
            elif type(value) is int and key.count(".") < 2 and _is_step(key.lower()):
                self.step = self.step or value

    def may_be_copies(self, weights: dict[str, Tensor | None]) -> list[str]:
        """Those with a file's values. Without a sample, as of a DTensor, a matching size is enough."""
        read = {
            name: self.samples[weight.numel()]
            for name, weight in weights.items()
            if weight is not None and weight.numel() in self.samples
        }
        samples = zip(read, sample_checksums(map(weights.get, read)), strict=True)
        return [name for name, sample in samples if sample is None or read[name] & {sample, None}]

    def of(self, optimizer: Optimizer) -> OptimizerLoad | None:
        return next((load for load in reversed(self.optimizers) if load.optimizer() is optimizer), None)

    @property
    def stated_step(self) -> int:
        """Some scripts save the number of the last step and some of the next. A scheduler tells which."""
        return self.schedule if self.step and abs(self.schedule - self.step) <= 1 else max(self.step, 0)


def _is_step(key: str) -> bool:
    is_setting = re.search(
        "max|total|warm|accum|save|log|eval|args|config|decay|train_steps|training_steps", key
    )
    return bool(_STEP_KEY.search(key)) and not is_setting
