import numpy as np

from hyperhooks.rules import Facts, Verdict, Wait, found, not_seen, rule
from hyperhooks.trace import Op, Trace
from hyperhooks.trace.reach import field_like, may_be_masked, reach_of, users_of

_BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss")
_SIGNED = ("soft_margin_loss", "hinge_embedding_loss", "cosine_embedding_loss", "margin_ranking_loss")
_JUDGED = (*_BINARY, *_SIGNED, "cross_entropy", "kl_div", "poisson_nll_loss")
_SLACK = 0.02
"""Resizing a mask overshoots a little."""


@rule("target-out-of-domain", "error", check="loss-domain")
def target_outside_the_domain(trace: Trace, traces: list[Trace]) -> Verdict:
    """Error. A loss is given targets for which it is not defined: a mask of 0 and 255 or labels of -1 for a
    binary or a hand-written Dice loss, labels of 0 for a loss that takes -1 and 1, or scores where
    probabilities belong. It is a warning for a mask that was divided by 255 twice. It is an info where the
    script may mask those terms.

    Why it matters: torch raises nothing, and the loss has no minimum, or has it in the wrong place.

    Fix: bring the targets into the range that the loss takes.

    Bad:

        loss = F.binary_cross_entropy_with_logits(model(x), F.one_hot(y, 3) * 255.0)

    Good:

        loss = F.binary_cross_entropy_with_logits(model(x), F.one_hot(y, 3) * 1.0)
    """
    if overlap := next((op for op in trace.loss_ops if _overlaps_with_255(trace, op)), None):
        message = "The loss sums probabilities times a mask, but the mask holds 0 and 255."
        message += f"\nThey meet in {overlap}."
        name = field_like(trace, overlap.inputs[overlap.fixed_side or 0])
        return found(message, "divide the mask by 255.", owner=name, source=trace.source_of(overlap))
    losses = [op for op in trace.loss_ops if op.name in _JUDGED and "target" in op.sampled]
    if not losses:
        return not_seen(trace, "no loss was seen whose targets have a limited range")
    for loss in losses:
        target = loss.sampled["target"]
        if fault := _fault(loss, target):
            wanted, fix, severity = fault
            facts: Facts = {"low": float(target.min()), "high": float(target.max()), "severity": severity}
            name = field_like(trace, loss.inputs[min(len(loss.inputs) - 1, 1 + (loss.name in _SIGNED[2:]))])
            message = f"The loss takes {wanted}, but its targets run from {target.min():.4g} to "
            message += f"{target.max():.4g}.\nThey reach {trace.describe_loss(loss)}."
            sure = not may_be_masked(trace, loss)
            return found(message, fix, owner=name, sure=sure, source=trace.source_of(loss), **facts)
    if len(traces) < 4 and any(op.name in _BINARY and not op.sampled["target"].any() for op in losses):
        return Wait("every target of a binary loss was 0", trace=True)
    return None


def _overlaps_with_255(trace: Trace, op: Op) -> bool:
    """Whether probabilities are multiplied by a mask of 0 and 255, in a Dice or Jaccard loss."""
    if op.name != "mul" or not op.operands or (side := op.fixed_side) is None:
        return False
    if set(np.unique(op.operands[side])) - {0} != {255} or not (reach := reach_of(op.inputs[1 - side])):
        return False
    return reach[:2] == (0, 1) and any(user.name in ("sum", "mean") for user in users_of(trace, op)[:1])


def _fault(loss: Op, target: np.ndarray) -> tuple[str, str, str] | None:
    """What the loss takes, the fix and the severity."""
    low, high = target.min(), target.max()
    if loss.name in _BINARY:
        if high > 1.5 or low < -0.5:
            fix = "divide the mask by 255." if high == 255 else "map the labels to 0 and 1."
            return "targets from 0 to 1", fix, "error"
        if low == 0 and np.isclose(high, 1 / 255, rtol=0.01):
            return "1 for a positive target", "the mask held 0 and 1, so do not divide it by 255.", "warning"
    elif loss.name in _SIGNED:
        if low >= 0 and np.mean(target == 0) > 0.2:
            return "labels of -1 and 1", "use -1 for the negative label: 2 * target - 1.", "error"
    elif loss.name == "kl_div" and loss.setting(5, "log_target"):
        if high > _SLACK:
            return "log-probabilities as its target", "apply log_softmax to the target.", "error"
    elif loss.name == "poisson_nll_loss":
        if low < -_SLACK:
            return "counts", "give the loss the counts as they were before any centring.", "error"
    elif low < -_SLACK:
        return "probabilities as its target", "apply a softmax to the target.", "error"
    return None
