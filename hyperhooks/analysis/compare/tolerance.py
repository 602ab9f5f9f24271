"""How far rounding can have moved a tensor, given how far it has moved what came before.

Rounding errors grow gradually, and a fault is a jump. So each tensor's limit is a floor for its dtype,
or a multiple of the errors that were seen before it. docs/compare.md has the rule in words.
"""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from hyperhooks.analysis.compare.frames import TensorKey

FLOORS = {"float64": 1e-11, "complex128": 1e-11, "float16": 0.003, "bfloat16": 0.02}
FLOAT32, NARROW = 2e-5, 0.25
"""The floors of float32, and of the floats with fewer than 16 bits."""

_GROWTH = 5
_BACKWARD_GROWTH = 10
_WEIGHT_KINDS = ("param", "main_param")
_FORWARD_KINDS = ("input", "output")
_BACKWARD_KINDS = ("grad_output", "grad")


@lru_cache(maxsize=256)
def floor_of(dtype: str) -> float:
    """0 for whole numbers."""
    if dtype in FLOORS or not dtype.startswith(("float", "complex")):
        return FLOORS.get(dtype, 0.0)
    return NARROW if dtype.startswith(("float8", "float4", "float6")) else FLOAT32


class Gap(NamedTuple):
    """How two partners differ."""

    tensor: TensorKey
    floor: float
    """Of the coarser of the two dtypes."""
    numel: int
    dimensions: int
    distance: float
    size: float
    norm_gap: float
    zeros_gap: int
    is_data: bool

    @property
    def error(self) -> float:
        return self.distance / self.size if self.size > 0 else 0.0

    @property
    def norm_share(self) -> float:
        """Rounding errors mostly cancel in the norm, so it is held to this share of the limit."""
        return min(1.0, max(0.15, 3 / math.sqrt(max(self.numel, 1))))


class Limit(NamedTuple):
    """Both are relative to the tensor's size."""

    distance: float
    norm: float

    def allows(self, gap: Gap) -> bool:
        return not (gap.distance > self.distance * gap.size or gap.norm_gap > self.norm * gap.size)


class StepScales(NamedTuple):
    floor: float = 0.0
    """Of the coarsest dtype among the step's activations."""
    travel: float = 0.0
    """How far a typical weight's elements have moved since the weights were last compared."""
    gradient: float = 0.0
    """The size of a typical gradient's elements."""


class Judge:
    """Is shown, in execution order, the tensors whose bits differ."""

    def __init__(
        self, tolerances: Mapping[str, float], least_floor: float = 0.0, rough: bool = False
    ) -> None:
        self.drifted = False
        """Whether rounding has differed anywhere so far."""
        self._tolerances = sorted(tolerances.items(), key=lambda item: -len(item[0]))
        self._least_floor, self._rough = least_floor, rough
        self._scales = StepScales()
        self._step: int | None = None
        self._drifted_before, self._steps_since = False, 1
        self._weight_gaps: dict[TensorKey, float] = {}
        self._shifts: dict[tuple[str, str], float] = {}
        self._forward = self._forward_norm = self._backward = self._backward_norm = 0.0
        self._worst_output = self._worst_norm = self._worst = 0.0
        self._series: dict[str, float] = {}

    def start(self, step: int, scales: StepScales) -> None:
        self._steps_since = 1 if self._step is None else step - self._step
        self._step, self._scales, self._drifted_before = step, scales, self.drifted
        self._forward, self._forward_norm = self._worst_output, self._worst_norm
        self._backward = self._backward_norm = 0.0
        self._shifts.clear()

    def chosen(self, name: str) -> float | None:
        """The user's tolerance. The longest pattern wins, and a module's covers what is inside it."""
        for pattern, tolerance in self._tolerances:
            if fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}[./]*"):
                return tolerance
        return None

    def wants_bits(self, gap: Gap) -> bool:
        """Token ids are the same or they are not, and the sketch is blind to the samples' order."""
        return gap.is_data and not gap.floor and self.chosen(gap.tensor.name) is None

    def limit(self, gap: Gap) -> Limit:
        kind = "grad_output" if gap.tensor.is_backward else gap.tensor.kind
        if (chosen := self.chosen(gap.tensor.name)) is not None:
            return Limit(*[max(chosen, self._noise(gap))] * 2)
        if not gap.floor:  # an index or a mask can flip with the floats that it was made from
            flipped = 1e-6 + (0 if gap.is_data else 10 * math.sqrt(self._forward))
            return Limit(flipped, flipped)
        if gap.is_data:
            limit = Limit(gap.floor / 2, gap.floor / 2)
        elif kind in _WEIGHT_KINDS:
            limit = self._weight_limit(gap)
        elif kind in _FORWARD_KINDS:
            limit = self._forward_limit(gap)
        elif kind in _BACKWARD_KINDS:
            limit = self._backward_limit(gap)
        else:  # buffers and the optimizer's state carry the errors of all earlier steps
            noise = math.inf if self.drifted and gap.dimensions < 2 and kind != "buffer" else 0.0
            limit = Limit(*[max(gap.floor, 10 * math.sqrt(self._worst), noise)] * 2)
        if self._rough:  # the other tool has summed in the tensor's own dtype
            return Limit(*(max(part, gap.floor, 1e-10 * gap.numel) for part in limit))
        return limit

    def output_limit(self) -> Limit:
        """What a large output would be held to now."""
        return self.limit(
            Gap(TensorKey("", "", "output", ""), self._floor(0) or FLOAT32, 10**4, 2, 0, 1, 0, 0, False)
        )

    def _floor(self, own: float) -> float:
        return max(own, self._scales.floor, self._least_floor)

    def _weight_limit(self, gap: Gap) -> Limit:
        if not self._drifted_before or not gap.size:
            return Limit(gap.floor / 2, gap.floor / 2 * gap.norm_share)
        # Adam takes a full step on a gradient that is mere noise, such as a bias's before a normalisation.
        precise = gap.dimensions > 1 and self._floor(gap.floor) <= FLOAT32
        share = min(6, 0.1 * self._steps_since + 10 * math.sqrt(self._worst)) if precise else 6
        moved = share * self._scales.travel * math.sqrt(gap.numel)
        allowed = 2 * self._weight_gaps.get(gap.tensor, 0) + moved
        return Limit(*[gap.floor + allowed / gap.size] * 2)

    def _forward_limit(self, gap: Gap) -> Limit:
        floor = self._floor(gap.floor)
        shift = self._shifts.get((gap.tensor.root, gap.tensor.name.partition("/")[0]), 0.0)
        shift *= 2 * _GROWTH * math.sqrt(gap.numel) / gap.size if gap.size else 0
        distance = max(floor, _GROWTH * self._forward) + shift
        norm = max(floor, _GROWTH * self._forward_norm, self._forward) * gap.norm_share + shift
        # Once the weights differ, their errors no longer cancel in the norm.
        return Limit(distance, distance if self._drifted_before else min(norm, distance))

    def _backward_limit(self, gap: Gap) -> Limit:
        floor = 2 * self._floor(gap.floor)
        smooth = max(floor, _BACKWARD_GROWTH * self._forward, _GROWTH * self._backward)
        # A ReLU or a maximum turns an error of e in its input into one of √e in its gradient.
        flips = gap.zeros_gap if self._forward and gap.zeros_gap <= 3 + 10 * self._forward * gap.numel else 0
        kinks = 10 * math.sqrt(flips / max(gap.numel, 1))
        limit = Limit(
            max(smooth, kinks, 3 * math.sqrt(self._forward)),
            max(
                smooth * (1 if self._drifted_before else gap.norm_share),
                kinks**2,
                _GROWTH * self._backward_norm,
            ),
        )
        cancelled = self._noise(gap) > 0 or (
            gap.tensor.kind == "grad" and self.drifted and gap.dimensions < 2
        )
        return Limit(*(max(part, smooth * self._terms(gap)) for part in limit)) if cancelled else limit

    def _terms(self, gap: Gap) -> float:
        """A gradient whose terms cancel keeps their rounding errors. This is their size, over its own."""
        return self._scales.gradient * math.sqrt(gap.numel) / gap.size if gap.size else 0.0

    def _noise(self, gap: Gap) -> float:
        """The limit of a gradient that is nothing but rounding, or of a bias that follows one. Else 0."""
        if gap.tensor.kind in _WEIGHT_KINDS:
            return self._weight_limit(gap).distance if self._drifted_before and gap.dimensions < 2 else 0.0
        limit = 2 * self._floor(gap.floor) * self._terms(gap)
        return limit if gap.tensor.kind == "grad" and limit > 0.1 else 0.0

    def accept(self, gap: Gap) -> None:
        """Take note of an error that is within its limit."""
        self.drifted = True
        tensor, error = gap.tensor, gap.error
        norm_error = gap.norm_gap / gap.size if gap.size > 0 and gap.norm_gap > 0 else 0.0
        if tensor.kind in _WEIGHT_KINDS:
            self._weight_gaps[tensor] = gap.distance
            if gap.dimensions < 2:  # a bias starts at 0, so its relative error says nothing
                owner = tensor.root, tensor.name.rpartition(".")[0]
                shift = gap.distance / math.sqrt(max(gap.numel, 1))
                self._shifts[owner] = max(self._shifts.get(owner, 0.0), shift)
                return
        if tensor.kind in (*_WEIGHT_KINDS, *_FORWARD_KINDS) and not tensor.is_backward:
            self._forward = max(self._forward, error)
            self._forward_norm = max(self._forward_norm, norm_error / gap.norm_share)
            self._worst_output, self._worst_norm = self._forward, self._forward_norm
            self._worst = max(self._worst, error)
        elif tensor.is_backward:
            self._backward = max(self._backward, error)
            self._backward_norm = max(self._backward_norm, norm_error)
            self._worst = max(self._worst, error)

    def series_limit(self, name: str) -> float:
        if (chosen := self.chosen(name)) is not None:
            return chosen
        if name == "lr":
            return 1e-6
        floor = self._floor(0) or FLOAT32
        if not self.drifted:
            return floor * (0.25 if name == "loss" else 1)
        seen = max(self._worst, self._series.get(name, 0.0), self._series.get("loss", 0.0))
        return max(floor, 10 * seen) if name == "loss" else max(10 * floor, 20 * seen, 3 * math.sqrt(seen))

    def accept_series(self, name: str, error: float) -> None:
        self.drifted = True
        self._series[name] = max(self._series.get(name, 0.0), error)
