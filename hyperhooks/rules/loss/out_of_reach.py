import math

import numpy as np

from hyperhooks.rules import Verdict, found, not_seen, rule
from hyperhooks.trace import Op, Trace
from hyperhooks.trace.reach import DISTANCES, Reach, may_be_masked, reach_of, users_of

_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
_MAKES_A_DISTANCE = ("pow", "square", "abs", "norm")


@rule("target-out-of-reach", "warning", check="target-reach")
def last_activation_cannot_reach(trace: Trace) -> Verdict:
    """Warning. The last activation cannot produce the targets: a sigmoid or a ReLU stands before targets
    below zero, a ReLU before a binary loss, or a tanh or an unscaled cosine before cross-entropy. For a
    distance, what is out of reach has to be a tenth of the targets' variance. It is an info where the script
    may mask those terms.

    Why it matters: the loss levels off high, and the activation saturates.

    Fix: remove the activation, or scale the targets into its range.

    Bad:

        loss = F.mse_loss(model(x).sigmoid(), x[:, :3])

    Good:

        loss = F.mse_loss(model(x), x[:, :3])
    """
    losses = [op for op in trace.loss_ops if _compares(trace, op)]
    if not losses:
        return not_seen(trace, "no loss was seen that compares a prediction with a target")
    for loss in losses:
        reach = reach_of(next(op for op in loss.inputs if op.needs_grad))
        takes_logits = loss.name in ("cross_entropy", _BINARY[1])
        if reach is None or (takes_logits and reach.op.name in ("sigmoid", "softmax")):
            continue  # `softmax-before-cross-entropy` tells of the second
        judge = _too_flat if loss.name == "cross_entropy" else _too_narrow
        if evidence := judge(loss, reach.squashed() if loss.name == _BINARY[1] else reach):
            return found(
                f"{evidence}\nThe limit comes from {reach.op}, before {trace.describe_loss(loss)}.",
                "divide the scores by a temperature, or leave them unbounded." * (judge is _too_flat),
                at=reach.op,
                model=trace.model_of(loss),
                sure=not may_be_masked(trace, loss),
            )
    return None


def _compares(trace: Trace, op: Op) -> bool:
    if op.name == "sub" and op.sampled and op.inputs[0].shape == op.inputs[1].shape:
        return any(user.name in _MAKES_A_DISTANCE for user in users_of(trace, op)[:1])
    is_loss = op.name in (*DISTANCES, *_BINARY, "cross_entropy")
    return is_loss and any(other.needs_grad for other in op.inputs)


def _too_narrow(loss: Op, reach: Reach) -> str | None:
    if (target := loss.sampled.get("target")) is None:
        return None
    target = target.clip(0, 1) if loss.name in _BINARY else target  # the rest is out of the loss's domain
    excess = target - target.clip(reach.low, reach.high)
    share = float(np.mean(abs(excess) > 1e-3))
    if share < 0.05 or np.mean(excess**2) < 0.1 * target.var():
        return None
    return (
        f"The prediction can only lie between {reach.low:.3g} and {reach.high:.3g}, but {share:.0%} of the "
        f"targets lie outside: they run from {target.min():.3g} to {target.max():.3g}."
    )


def _too_flat(loss: Op, reach: Reach) -> str | None:
    shape, span = loss.inputs[0].shape, reach.high - reach.low
    if len(shape) < 2 or span > 2 or (best := 1 / (1 + (shape[1] - 1) * math.exp(-span))) > 0.8:
        return None
    return (
        f"The scores can only lie between {reach.low:.3g} and {reach.high:.3g}, so none of the {shape[1]:,} "
        f"classes can get a probability above {best:.2g}."
    )
