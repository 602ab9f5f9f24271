"""Finds the parts of preference and policy losses by their form and their values."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from hyperhooks.trace.graph import Trace
from hyperhooks.trace.loop import LoopLog
from hyperhooks.trace.ops import REORDERS, Op

_SCALES = REORDERS | {"mul", "div", "neg", "chunk", "split", "unbind", "sum", "mean", "clamp", "masked_fill"}
_LOGISTIC = ("log_sigmoid", "logsigmoid", "softplus", "sigmoid", "binary_cross_entropy_with_logits")
_MAKES_LOG_PROBABILITIES = ("log_softmax", "logsumexp", "log", "cross_entropy", "log_sigmoid", "function")


def _behind(op: Op, through: frozenset[str]) -> Iterator[Op]:
    """`op`, and all that gives it a gradient through such ops."""
    queue = [op]
    for item in queue:
        yield item
        if (item is op or item.name in through) and len(queue) < 64:
            queue += [other for other in item.inputs if other.needs_grad and other not in queue]


def margins(trace: Trace) -> list[Op]:
    """Where a logistic loss takes the score of one answer from that of another."""
    found = [op for op in trace.loss_ops if op.name == "margin_ranking_loss"]
    for loss in (op for op in trace.loss_ops if op.name in _LOGISTIC):
        found += [op for op in _behind(loss, _SCALES | {"sub", "add"}) if op.name == "sub"]
    return [op for op in found if op.operands and all(item.needs_grad for item in op.inputs[:2])]


def is_from_log_probabilities(op: Op) -> bool:
    through = _SCALES | {"sub", "add", "exp", "gather", "alias", "cat", "stack", "where", "min", "minimum"}
    through |= {"broadcast_tensors", "expand"}  # torch.distributions
    return any(item.name in _MAKES_LOG_PROBABILITIES for item in _behind(op, through))


def _log_ratios(ops: Iterator[Op]) -> list[Op]:
    """Those that take fixed log-probabilities from the policy's, or the other way round."""
    return [
        op
        for op in ops
        if op.name == "sub"
        and op.operands
        and op.inputs[0].shape == op.inputs[1].shape
        and op.fixed_side is not None
    ]


def _exponents(trace: Trace) -> list[Op]:
    ratios = [item for op in trace.loss_ops if op.name == "exp" for item in _log_ratios(_behind(op, _SCALES))]
    # A Gaussian's log-density is plain arithmetic, and only the clipping gives it away.
    return ratios if clips_ratio(trace) else list(filter(is_from_log_probabilities, ratios))


def clips_ratio(trace: Trace) -> bool:
    clips = (op for op in trace.loss_ops if op.name in ("clamp", "clip") and op.setting(1, "min"))
    return any(op.inputs[0].producer().name == "exp" and 0.5 <= op.setting(1, "min") < 1 for op in clips)


def rollout_ratios(trace: Trace) -> list[Op]:
    """The subtractions of a rollout's log-probabilities, as in PPO's `exp(policy - rollout)`."""
    return [op for op in _exponents(trace) if op.inputs[0].needs_grad]


def reference_ratios(trace: Trace) -> list[Op]:
    """The subtractions in DPO's `policy - reference` and in the KL estimate `exp(reference - policy)`."""
    # Without rollouts, such an estimate may be the distance to a teacher.
    found = [op for op in _exponents(trace) if not op.inputs[0].needs_grad and rollout_ratios(trace)]
    for loss in (op for op in trace.loss_ops if op.name in _LOGISTIC and margins(trace)):
        found += filter(is_from_log_probabilities, _log_ratios(_behind(loss, _SCALES | {"sub", "add"})))
    # A margin that the data brings is never negative, and a reference's own sometimes is.
    return [op for op in found if all((values < 0).any() for values in op.operands)]


def gap_of(ratio: Op) -> tuple[float, float]:
    """The typical distance between its two sides, and their typical size. Padding does not count."""
    first, second = ratio.operands
    real = (first != 0) & (second != 0) & np.isfinite(first) & np.isfinite(second)
    if not real.any():
        return 0.0, 0.0
    return float(np.median(np.abs(first[real] - second[real]))), float(np.median(np.abs(first[real])))


def is_before_first_update(trace: Trace, op: Op, log: LoopLog) -> bool:
    """Whether the latest optimizer of the model that `op` works on has yet to step."""
    model = trace.model_of(op)
    holders = [item for item in log.optimizers if any(p.model is model for p in item.parameters)]
    return not (any(item.has_stepped for item in holders[-1:]) if holders else log.steps)


def active_dropout(trace: Trace) -> Op | None:
    return next((op for op in trace.ops if op.dropout and op.dropout.active), None)
