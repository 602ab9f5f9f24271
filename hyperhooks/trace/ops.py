"""One operator of a pass, and the few facts about values that are kept with it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hyperhooks.trace.data import Field
from hyperhooks.trace.model import Layer, Model, Parameter, Shape

RESHAPES = frozenset(
    "view reshape flatten unflatten view_as reshape_as squeeze unsqueeze contiguous clone alias "  # noqa: SIM905
    "to type type_as float double half bfloat16 cpu cuda".split()
)
REORDERS = RESHAPES | {"transpose", "permute", "t", "T", "mT", "movedim", "swapaxes", "getitem", "narrow"}
REORDERS |= {"select", "index_select"}
SUMS = RESHAPES | {"sum", "mean", "neg"}
"""All that a hand-written loss does to its terms, if it weights none of them."""
MATRIX_LAYERS = frozenset(
    "linear addmm mm bmm matmul einsum embedding embedding_bag "  # noqa: SIM905
    "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d".split()
)
READS_ONLY_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
"""These take only a dtype, a device or a shape from their other tensor."""
LOSS_SUFFIXES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")
"""The name of each of torch's losses ends with one of these."""
OPAQUE = "opaque"
"""Stands for compiled code, whose operators cannot be seen."""

# The autograd nodes whose backward can turn a gradient into zeros.
FLAT = ("round", "sign", "sgn", "floor", "ceil", "trunc")
PRODUCTS = ("mm", "addmm", "convolution")
SATURATING = (
    "relu",
    "threshold",
    "hardtanh",
    "clamp",
    "softmax",
    "log_softmax",
    "native_layer_norm",
    "to_copy",
)


class Site(NamedTuple):
    """Where an operator ran. Without a model, that was in the loss code."""

    model: Model | None = None
    module: str | None = None
    line: str | None = None
    """`file:line` of the nearest caller outside torch."""
    own_line: str | None = None
    """The same, outside all installed packages."""

    @property
    def source(self) -> str | None:
        return self.own_line or self.line

    @property
    def layer(self) -> Layer | None:
        return self.model.layers.get(self.module or "") if self.model else None


_NOWHERE = Site()


@dataclass(eq=False)
class Lookup:
    """Ids that choose rows of a table, or labels that choose classes."""

    rows: int
    lowest: int
    highest: int
    ids: np.ndarray | None = None
    width: int = 0
    padding_idx: int | None = None


@dataclass(eq=False)
class Targets:
    """The class labels of a loss, flattened."""

    values: np.ndarray
    counted: np.ndarray
    ignore_index: int | None = None
    weighted_out: bool = False
    """Some count for nothing only because their loss is multiplied by zero."""


@dataclass(eq=False)
class Attention:
    """An attention or recurrent operator that mixes `length` positions, for each of `rows` sequences."""

    rows: int
    length: int
    visible: np.ndarray = field(default_factory=lambda: np.arange(0))
    """Whether a query sees a key, as [row, query, key], for the first rows and the sampled `queries`.

    Empty if that could not be read.
    """
    queries: np.ndarray = field(default_factory=lambda: np.arange(0))
    recurrent: bool = False
    one_way: bool = False
    """It is recurrent in one direction, or was given an order of positions."""

    @property
    def shape(self) -> Shape:
        return self.rows, self.length

    @property
    def causal(self) -> bool:
        """Whether many positions are kept from seeing the next one, which others do see."""
        if not self.visible.size:
            return self.one_way
        inner = np.flatnonzero(self.queries < self.length - 1)
        at = self.queries[inner]
        asked = self.visible[:, inner, at] & self.visible[:, :, at + 1].any(1)
        return bool(asked.any() and (asked & ~self.visible[:, inner, at + 1]).sum() >= 0.3 * asked.sum())


class Dropout(NamedTuple):
    rate: float
    active: bool


class Slice(NamedTuple):
    """How one axis was cut."""

    size: int
    start: int
    kept: int


@dataclass(eq=False, slots=True)
class Op:
    """A tensor, named after the torch function that made it. `x += y` and `x.add_(y)` are both `add`.

    One that no operator of the pass made is a `parameter`, an `input` or a `constant`.
    """

    name: str
    inputs: list[Op] = field(default_factory=list, repr=False)
    shape: Shape = ()
    needs_grad: bool = True
    site: Site = _NOWHERE
    settings: dict[int | str, Any] = field(default_factory=dict)
    """Its arguments that are no tensors, by position or keyword."""
    floating: bool = True
    grad_off: str | None = None
    """What had turned gradients off: `no_grad`, `reentrant checkpointing` or `an autograd.Function`."""
    traced: bool = True
    """False if it was read from the autograd graph, which shows no site and few constants."""

    parameter: Parameter | None = None
    given: Field | None = None
    lookup: Lookup | None = None
    targets: Targets | None = None
    attention: Attention | None = None
    dropout: Dropout | None = None
    slices: tuple[Slice, ...] = ()
    takes_probabilities: bool = False
    """It is a loss or a log-softmax, and its input's rows are non-negative and sum to one."""
    sampled: Mapping[str, np.ndarray] = field(default_factory=dict, repr=False)
    """The range of one tensor: some finite values, flat, of a `target`, `scores` or a first layer's `result`.

    `log_sums` has the log-sum-exp of some rows of scores. CTC has each sample's `frames` and `lengths`.
    """
    operands: tuple[np.ndarray, ...] = ()
    """How two tensors meet in loss code: the same few rows and columns of its first two inputs."""
    units: np.ndarray | None = None
    """For a layer's activation: the highest output of each unit, or for tanh and sigmoid a few outputs."""
    expert_tokens: np.ndarray | None = None
    """For a router's choice: how many tokens it gave to each expert."""

    def setting(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.settings.get(position, self.settings.get(keyword, default))

    @property
    def fixed_side(self) -> int | None:
        """0 or 1, if of its first two inputs only that one has no gradient, as a target or a weight."""
        if len(self.inputs) < 2 or self.inputs[0].needs_grad == self.inputs[1].needs_grad:
            return None
        return int(self.inputs[0].needs_grad)

    def chain(self, through: frozenset[str]) -> list[Op]:
        """This op and what it is made from, up to and with the first that is not one of `through`."""
        found = [self]
        while found[-1].name in through and found[-1].inputs:
            inputs = found[-1].inputs
            data = (op for op in inputs if op.needs_grad and op.name != "parameter")
            found.append(next(data, inputs[0]))
        return found

    def producer(self, through: frozenset[str] = REORDERS) -> Op:
        return self.chain(through)[-1]

    def __str__(self) -> str:
        """Such as `softmax in head (Linear) of Critic at train.py:12`."""
        model, module, line, own_line = self.site
        text = self.name
        if model is not None:
            text += f" in {self.site.layer or module} of {model.name}" if module else f" in {model.name}"
        if own_line and line not in (None, own_line):
            return f"{text} (reached from {own_line})"
        return f"{text} at {self.site.source}" if self.site.source else text
