"""A model's layers and parameters, and what training has done to each so far."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from hyperhooks.names import in_words, top_part

Shape = tuple[int, ...]


class Start(NamedTuple):
    """A sample of a parameter's values, before we saw any update of it."""

    peak: float
    rms: float
    constant: float | None
    """Their value, if they are all the same."""


@dataclass(eq=False)
class Parameter:
    name: str
    shape: Shape
    model: Model | None = field(default=None, repr=False)
    """None for a tensor that an optimizer holds, but no watched model does."""
    dtype: str = "float32"
    trainable: bool = True
    sharded: bool = False
    is_adapter: bool = False
    """It belongs to an active PEFT adapter."""
    was_frozen: bool = False
    in_optimizer: bool = False
    ran: bool = False
    """A traced operator has read it."""
    start: Start | None = None
    was_sampled: bool = False

    zero_filled: bool = False
    """Its gradient is only the zeros that DataParallel gives a weight which no replica has used."""
    has_gradient: bool = False
    """At the latest audited backward pass or update."""
    first_gradient: int | None = None
    """The step in which it first had a gradient."""
    has_signal: bool = False
    """It has had a gradient that is not zero."""
    zero_updates: int = 0
    """Updates in which its gradient was zero, before any signal."""
    starved_updates: int = 0
    """Updates of its optimizer in which it had no gradient, before its first."""

    # The values are read only while a rule waits for them: see `Wait.weights`.
    readings: int = 0
    """In how many steps they have been read."""
    first_checksum: int | None = None
    checksums: frozenset[int | None] = frozenset()
    """The latest checksum. A master weight also has those of its casts to 16 bits."""
    moved: bool = False
    all_zero: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.shape) > 1

    @property
    def is_frozen(self) -> bool:
        """It has been so for the whole run."""
        return not self.trainable and self.first_gradient is None

    @property
    def layer_name(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def in_train_mode(self) -> bool:
        layer = self.model.layers.get(self.layer_name) if self.model else None
        return layer is not None and layer.training


@dataclass(eq=False)
class Layer:
    name: str
    kind: str
    """Its class."""
    training: bool = True
    is_leaf: bool = True
    dropout: str | None = None
    """Words for its dropout, if it has one with a rate above zero."""
    running_mean: Parameter | None = None
    """Set if it keeps running statistics, as batch norm does."""
    batch_first: bool | None = None

    def __str__(self) -> str:
        return f"{in_words(self.name)} ({self.kind})" if self.name else self.kind


class Tie(NamedTuple):
    """An embedding and a head that a setting says are one tensor."""

    setting: str
    embedding: str
    head: str
    shared: bool
    """They are one tensor, or both are frozen."""
    equal: bool


class Stray(NamedTuple):
    """A module or parameter that a model uses, but that is missing from its tree and from every optimizer."""

    path: str
    kind: str
    source: str | None
    in_eval_mode: bool
    checksum: int | None
    short_lived: bool
    """It was gone by the end of the pass."""


@dataclass(eq=False)
class Model:
    name: str
    kind: str = ""
    layers: dict[str, Layer] = field(default_factory=dict, repr=False)
    """In the model's order. The model itself has the empty name."""
    parameters: list[Parameter] = field(default_factory=list, repr=False)
    trunk: str = ""
    """A shell that all parameters lie under, with its final dot, such as `base_model.model.`."""
    called: bool = True
    """It has run in a training pass."""
    trained: bool = True
    """A gradient has reached it."""
    gone: bool = False
    model_type: str | None = None
    """From the config, if it is or holds a transformers model."""
    holds_several_models: bool = False
    shifts_labels: bool = False
    """It is a causal model of transformers, whose loss shifts the labels by itself."""
    ties: list[Tie] = field(default_factory=list)

    def part_of(self, name: str) -> str:
        """The top-level part that holds a layer or parameter."""
        return top_part(name, self.trunk)
