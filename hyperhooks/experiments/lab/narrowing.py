"""Narrows a failed experiment down to the operator at which an influence or a difference enters."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import MOVES, Op, Value
from hyperhooks.experiments.lab.numbers import gap
from hyperhooks.experiments.lab.replay import Changes, Run

_POOLS = frozenset({"mean", "sum", "amax", "max"})
_STATISTICS = _POOLS | {"batch_norm", "var", "std", "var_mean", "std_mean", "amin", "min", "norm", "median"}
_NORMALISE = frozenset({"sub", "rsub", "isub", "div", "truediv", "sqrt", "rsqrt"})


@dataclass
class Crossing:
    """How a change has reached an output that it should have left alone."""

    op: Op
    """Where it got out of its own part of the batch."""
    path: list[Value]
    """From the last value that was in order to the output."""
    place: int
    """Of the first value on the path that is seen to be out of order."""
    is_routed: bool
    """It went through a learned choice, as where experts have a limited capacity."""

    @property
    def is_statistic(self) -> bool:
        """What a hand-written function does inside is not seen, and may be one."""
        return self.op.name in _STATISTICS or self.op.custom

    @property
    def is_pooling(self) -> bool:
        """A layer takes the statistic as features. Nothing is centred or scaled by it."""
        ops = [value.op for value in self.path if value.op and value.op.number > self.op.number]
        before_layer = {op.name for op in takewhile(lambda op: not op.applies_weights, ops)}
        has_features = all(math.prod(value.shape) > 1 for value in self.op.outputs.values())
        return self.op.name in _POOLS and has_features and before_layer.isdisjoint(_NORMALISE)


def at(op: Op, **facts: Any) -> dict[str, Any]:
    """The fields of a finding that say where."""
    return {"owner_fqn": op.module or None, "facts": {"source": op.line, "operator": op.name, **facts}}


def first_difference(run: Run, other: Run, allowed: float = 0.0) -> Op | None:
    """Both runs have noted a `sample` of each value."""
    for value in run.path:
        a, b = run.notes.get(value.key), other.notes.get(value.key)
        if value.op is not None and a is not None and b is not None and gap(a, b) > allowed:
            return value.op
    return None


def crossing(base: Baseline, changes: Changes, output: Value, allowed: Tensor) -> Crossing:
    """Follow a change back from `output`, for as long as it is outside its own place.

    `allowed` flags that place along one axis: the changed sample, or the changed positions. A tensor's axes
    are recognised by their length.
    """
    size = len(allowed)

    def profiles(tensor: Tensor) -> tuple[Any, dict[int, Tensor]]:
        # Sums along each axis stand for the tensor, since a copy of every one would not fit.
        values = (tensor.abs() if tensor.is_complex() else tensor).double().nan_to_num(0, 1e4, -1e4).asinh()
        axes = [axis for axis, length in enumerate(tensor.shape) if length and not length % size]
        sums = {axis: values.movedim(axis, 0).reshape(tensor.shape[axis], -1).sum(1).cpu() for axis in axes}
        return tensor.shape, {**sums, -1: values.sum().cpu()}

    before = base.lab.run(base.tape, base.conditions, note=profiles)
    after = base.lab.run(base.tape, base.conditions, note=profiles, changes=changes)

    def state(value: Value) -> str:
        a, b = before.notes.get(value.key), after.notes.get(value.key)
        if not value.is_from_replay or a is None:
            return "same"
        if b is None or a[0] != b[0]:
            return "reshaped"
        shifts = {axis: (a[1][axis] - b[1][axis]).abs() for axis in a[1]}
        if all(shifts[axis].max() <= 10 * base.noise * a[1][axis].abs().mean() for axis in shifts):
            return "same"
        moved = {axis: shift > base.tolerance * shift.max() for axis, shift in shifts.items() if axis >= 0}
        if any(_stays_within(flags, allowed) for flags in moved.values()):
            return "within"
        return "outside" if any(len(flags) == size for flags in moved.values()) else "unknown"

    value = next(value for value in before.path if value.key == output.key)
    path, preference = [value], ("outside", "reshaped", "unknown")
    while sources := [item for item in path[-1].inputs if state(item) in preference]:
        path.append(min(sources, key=lambda item: (preference.index(state(item)), not item.is_float)))
    path.reverse()
    first = next((index for index, item in enumerate(path) if state(item) == "outside"), len(path) - 1)
    ops = [item.op for item in path[: first + 1] if item.op is not None]
    culprit = next((op for op in ops if op.name not in MOVES), ops[-1])
    choices = (item for step in path[: first + 1] for item in (step, *step.inputs))
    routed = any(item.learned and not item.is_float and state(item) != "same" for item in choices)
    return Crossing(culprit, path, first, routed)


def _stays_within(moved: Tensor, allowed: Tensor) -> bool:
    """The axis may be merged with another, before or after it."""
    repeats = len(moved) // len(allowed)
    if repeats > 1 and 2 * moved.sum() < allowed.sum():
        return False  # too few for the changed positions, so its length is a coincidence
    layouts = allowed.repeat(repeats), torch.repeat_interleave(allowed, repeats)
    return any(not (moved & ~layout).any() for layout in layouts)
