"""What the rules on the loss curve share: when a run has had its chance, and what its updates were like."""

from __future__ import annotations

from statistics import median

from hyperhooks.rules import Skip
from hyperhooks.trace import Curve, LoopLog, Parameter
from hyperhooks.trace.ops import REORDERS

LARGE_UPDATE, SMALL_UPDATE = 0.1, 3e-5
"""Against the weights. Training from scratch is mostly near 0.001."""
_STEPS_AT_END, _STEPS_WHILE_RUNNING = 100, 2000
"""Some tasks sit on a plateau before they are learnt, so a run that goes on is given much longer."""


def too_early(curve: Curve, final: bool) -> Skip | None:
    if (
        curve.steps < (_STEPS_AT_END if final else _STEPS_WHILE_RUNNING)
        or len(curve.recent) < _STEPS_AT_END / 2
    ):
        return Skip("the run was too short to tell whether it learns")
    return Skip("the learning rate was still warming up") if curve.is_warming_up else None


def update_ratios(curve: Curve) -> list[float]:
    """For each measured step, that of the median matrix. An embedding's large weights would hide the rest."""
    return [median(size.by_parameter.values()) for size in curve.update_sizes if size.by_parameter]


def describe_updates(curve: Curve, ratio: float) -> str:
    rate = f", at a learning rate (lr) of up to {curve.peak_rate:.3g}" if curve.peak_rate else ""
    return f"an update changed a typical matrix by {ratio:.2g} times its own size{rate}"


def rate_too_high(curve: Curve | None, limit: float = LARGE_UPDATE) -> str:
    """A sentence, if the updates were large."""
    if curve is None or (largest := max(update_ratios(curve), default=0)) < limit:
        return ""
    return f"The rate is likely too high: {describe_updates(curve, largest)}."


def has_metric_scores(log: LoopLog) -> bool:
    """Whether the scores are scaled cosines or negated distances, as in ArcFace or prototypical networks."""
    losses = log.first_trace.class_losses if log.first_trace else []
    scores = [loss.inputs[0].producer(REORDERS | {"log_softmax"}) for loss in losses if loss.inputs]
    return any(op.name in ("mul", "div", "neg") for op in scores)


def curve_of(parameter: Parameter, log: LoopLog) -> Curve | None:
    return next((curve for curve in reversed(log.curves) if parameter in curve.trained), None)
