"""A pass as a graph of torch calls and the tensors between them."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hyperhooks.tensors.autocast import AutocastState

Key = Hashable
RESHAPES = frozenset({"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten"})
MOVES = RESHAPES | {
    *("transpose", "permute", "t", "T", "mT", "movedim", "swapaxes", "squeeze", "unsqueeze", "expand"),
    *("getitem", "narrow", "chunk", "split", "unbind", "cat", "stack", "pad", "contiguous", "clone"),
    *("to", "float", "long", "type_as", "cuda", "cpu", "dropout"),
}
"""Calls that only carry values from one place to another."""


@dataclass(eq=False, repr=False)
class Value:
    """A tensor, as it was between two writes."""

    op: Op | None
    slot: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    needs_grad: bool
    learned: bool = False
    """It depends on a weight."""
    from_batch: bool = False
    is_weight: bool = False
    replayed: bool = False
    """A replay computes it again. All else that the loop's own code uses is a constant."""
    data: Tensor | None = None
    """The weight itself, or the values of what is not learned."""
    age: int = 0
    """How many backward passes came before it."""
    carried_from: Module | None = None
    """The model that returned it in an earlier pass."""
    original: weakref.ref[Tensor] | None = None
    """For a constant, the script's own tensor."""

    @property
    def key(self) -> Key:
        """The same in each replay of a pass."""
        return (self.op.key, self.slot) if self.op and self.is_from_replay else id(self)

    @property
    def is_from_replay(self) -> bool:
        """A call of a replay has made it, so it is no weight and no constant of the tape."""
        return self.op is not None and self.op.entry is not None

    @property
    def inputs(self) -> list[Value]:
        return [] if self.op is None else self.op.inputs

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def tensor(self) -> Tensor:
        assert self.data is not None
        return self.data


@dataclass(eq=False, repr=False)
class Op:
    """A call of a torch function or an `autograd.Function`, or a call of a module from outside any module."""

    name: str
    function: Any
    number: int
    module: str
    """The innermost running module's name. Empty in the loop's own code."""
    kind: str
    """That module's class."""
    line: str
    args: Any = ()
    kwargs: Any = field(default_factory=dict)
    inputs: list[Value] = field(default_factory=list)
    outputs: dict[str, Value] = field(default_factory=dict)
    within: Op | None = None
    entry: int | None = None
    """In a replay, the place on the tape that it belongs to."""
    count: int = 0
    """How often the module has made such a call before, within that entry."""
    custom: bool = False
    """Its backward is not torch's own."""
    autocast: AutocastState = ()
    forward: Any = None
    """What stood in for the module's `forward`, as Lightning's `training_step` does under DDP."""

    @property
    def key(self) -> Key:
        return self.entry, self.module, self.name, self.count

    @property
    def applies_weights(self) -> bool:
        """Whether it is a layer: a matrix of weights meets something from the batch."""
        has_matrix = any(item.learned and not item.from_batch and len(item.shape) > 1 for item in self.inputs)
        return has_matrix and any(item.from_batch for item in self.inputs)

    @property
    def takes_only_shape(self) -> bool:
        """As `zeros_like` and `new_ones` do, which read none of their input's values."""
        return self.name.endswith("_like") or self.name.startswith("new_")

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def __str__(self) -> str:
        inside = "" if not self.kind else f" in {self.kind}"
        inside = f" in {self.module} ({self.kind})" if self.module not in ("", self.kind) else inside
        return f"`{self.name}`{inside} at {self.line}"


def ancestors(values: Iterable[Value], by_gradient: bool = False) -> list[Value]:
    """These values and all that they were computed from, in the order in which they were made."""
    found = dict.fromkeys(values)
    waiting = list(found)
    while waiting:
        fresh = [item for item in waiting.pop().inputs if item not in found]
        fresh = [item for item in fresh if item.needs_grad or not by_gradient]
        found.update(dict.fromkeys(fresh))
        waiting += fresh
    return sorted(found, key=lambda value: -1 if value.op is None else value.op.number)
