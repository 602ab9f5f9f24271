"""Why a value went bad, and what became of it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial

from torch import Tensor

from hyperhooks._torch.modules import own_tensors
from hyperhooks.analysis.replay import Trial, try_operator
from hyperhooks.events import GradientNorms, RunState
from hyperhooks.hooks.nan.entries import Segment
from hyperhooks.hooks.nan.graph import Sighting
from hyperhooks.hooks.nan.tracer import Birth, Taint
from hyperhooks.hooks.nan.values import address_of, count_bad
from hyperhooks.hooks.nonfinite import bad_among
from hyperhooks.records import Stats
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.unwrap import unobserved

_POLES = "div reciprocal rsqrt log log2 log10 log1p logit atanh xlogy lgamma digamma erfinv addcdiv"


class Cause(str, Enum):
    DATA = "data"
    WEIGHT = "weight"
    OVERFLOW = "overflow"
    DOMAIN = "domain"
    MASK = "mask"
    CONSTANT = "constant"
    UPDATE = "update"
    UNTRACED = "untraced"
    """An argument was bad that is neither data nor a weight, and that no traced operator made."""
    UNKNOWN = "unknown"


class Fate(Enum):
    LOST = auto()
    """The update writes NaN into the weights."""
    STOPPED = auto()
    """The run has ended before the update."""
    OPEN = auto()
    """The update is code of the user's or a library's, which may or may not skip bad gradients."""
    SKIPPED = auto()
    """By a GradScaler."""
    DROPPED = auto()
    """The loop has cleaned the gradients, or thrown the batch away."""
    TRAINED_ON = auto()
    """The loss is bad, but its gradients are finite."""

    @property
    def is_survived(self) -> bool:
        return self in (Fate.SKIPPED, Fate.DROPPED, Fate.TRAINED_ON)


class NoOrigin(Exception):
    """Says why a step was not played again."""


@dataclass(frozen=True)
class Origin:
    cause: Cause
    taint: Taint | None = None
    tensor: str = ""
    """The name of the input, weight or buffer that was bad; for a mask, of the one that holds it."""
    stats: Stats | None = None
    detail: str = ""
    trial: Trial | None = None
    sighting: Sighting | None = None
    source: str | None = None
    """The line that called the model, where the graph proves that its input or weight was bad."""
    is_exact: bool = False
    """Running the model again would add nothing."""
    is_guess: bool = False
    """Not even the cause is sure."""
    in_compiled_code: bool = False
    """That is where it is or may be, and running the model uncompiled would tell of other arithmetic."""


@dataclass
class Case:
    """A bad micro-batch and what is known of its origin."""

    step: int
    segment: Segment | None
    norms: GradientNorms | None
    loss: float | None
    origin: Origin
    may_rerun: bool
    earlier_weights: dict[int, Tensor] = field(default_factory=dict)

    @property
    def bad_loss(self) -> bool:
        return not math.isfinite(self.loss or 0.0)


def origin_of(taint: Taint, run: RunState) -> Origin:
    with unobserved():
        trial = try_operator(taint.birth.call)
    cause, name, stats = _cause_of(taint, trial, run)
    return Origin(cause, taint, name, stats, trial=trial, is_exact=True)


def _cause_of(taint: Taint, trial: Trial, run: RunState) -> tuple[Cause, str, Stats | None]:
    birth, kept = taint.birth, taint.kept
    if taint.mask is not None:
        return Cause.MASK, _cause_of(taint.mask, Trial(), run)[1], None
    if taint.address is None:
        return Cause.CONSTANT if birth.numbers else _of_arithmetic(birth, trial), "", None
    if found := _bad_weight_at(taint.address if kept is None else kept.address, run):
        return Cause.WEIGHT, *found
    seen = birth.inputs.get(taint.argument)
    one_number = seen is not None and seen.numel == 1
    if kept is not None and kept.path and not kept.computed and not (one_number and kept.module is None):
        return Cause.DATA, kept.name, tensor_stats(kept.value)
    return Cause.CONSTANT if one_number and not taint.crossed_gap else Cause.UNTRACED, "", None


def _of_arithmetic(birth: Birth, trial: Trial) -> Cause:
    """Finite inputs gave a non-finite result."""
    if trial.float64 and not any(stats.nan or stats.inf for stats in trial.float64):
        return Cause.OVERFLOW
    nan = any(stats.nan for stats in trial.float64 or [birth.output])
    operator = birth.place.operator.rstrip("_")
    power_of_zero = operator == "pow" and any(stats.zeros for stats in birth.inputs.values())
    return Cause.DOMAIN if nan or power_of_zero or operator in _POLES.split() else Cause.OVERFLOW


def _weights_and_buffers(run: RunState) -> Iterator[tuple[str, Tensor]]:
    for root in run.roots:
        for name, module in root.named_modules():
            for key, tensor in own_tensors(module).items():
                yield f"{name}.{key}".lstrip("."), tensor


def _bad_weight_at(address: int, run: RunState) -> tuple[str, Stats] | None:
    # Weights may share one storage.
    there = (
        (name, tensor)
        for name, tensor in _weights_and_buffers(run)
        if address and address_of(tensor) == address
    )
    return next(((name, tensor_stats(tensor)) for name, tensor in there if any(count_bad(tensor))), None)


def origin_at_sight(
    segment: Segment | None, sighting: Sighting | None, run: RunState, why_no_more: str
) -> Origin:
    """What shows with no trace: a bad input or weight, or the graph's suspects."""
    inputs = [
        kept for kept in (segment.kept if segment else ()) if kept.module is not None and not kept.computed
    ]
    if segment is not None and sighting is not None and sighting.address:
        line = next((entry.site.lines.nearest for entry in segment.entries if entry.model), None)
        proven = partial(Origin, sighting=sighting, source=line, is_exact=True)
        if found := _bad_weight_at(sighting.address, run):
            return proven(Cause.WEIGHT, None, *found)
        for kept in inputs:
            if kept.address == sighting.address and any(count_bad(kept.value)):
                return proven(Cause.DATA, None, kept.name, tensor_stats(kept.value))
    # An infinity may be a mask, and NaN may mark missing values that the model fills in.
    for kept in inputs:
        if count_bad(kept.value)[0]:
            is_guess = sighting is None or not sighting.from_outside
            return Origin(Cause.DATA, None, kept.name, tensor_stats(kept.value), is_guess=is_guess)
    for param in bad_among([param for root in run.roots for param in root.parameters]):
        stats = tensor_stats(param.tensor)
        if stats.nan or param.trainable:
            return Origin(Cause.WEIGHT, None, param.name, stats)
    return Origin(Cause.UNKNOWN, detail=why_no_more, sighting=sighting, is_guess=True)
