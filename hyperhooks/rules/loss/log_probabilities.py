import numpy as np

from hyperhooks.rules import Verdict, found, not_seen, rule
from hyperhooks.trace import LoopLog, Op, Trace
from hyperhooks.trace.ops import MATRIX_LAYERS, REORDERS, SUMS
from hyperhooks.trace.units import weight_of

_CUTS = {"getitem", "narrow", "select", "index_select"}
_MAKES_SCORES = MATRIX_LAYERS | {"softmax", "sigmoid", "relu", "tanh", "batch_norm", "layer_norm"}
_KEEPS_SCORES = REORDERS | {"div", "dropout", "mean", "adaptive_avg_pool2d", "avg_pool2d", "interpolate"}


@rule("not-log-probabilities", "error", check="log-probabilities")
def scores_as_log_probabilities(trace: Trace, log: LoopLog) -> Verdict:
    """Error. `nll_loss`, `kl_div` or `ctc_loss` is given values above zero, which no log-probability is, or a
    log-softmax over another axis than that of the classes. It is an info where the script has worked on the
    scores itself, and no fault where it subtracts their log-sum-exp. It is a warning if a
    hand-written loss is nothing but a layer's scores, weighted by the classes' probabilities.

    Why it matters: these losses do not normalise, so raising every score lowers them without end.

    Fix: apply log_softmax over the classes before the loss.

    Bad:

        loss = F.nll_loss(model(x), y)

    Good:

        loss = F.nll_loss(model(x).log_softmax(1), y)
    """
    if len(log.optimizers) < 2 and (product := _weighted_scores(trace)):  # a critic's loss may look the same
        message = f"The loss only weights the scores of {product.inputs[product.inputs[1].needs_grad]} by "
        message += f"their targets, in {product}. Nothing turns them into log-probabilities."
        return found(message, at=product, model=trace.model_of(product), severity="warning")
    losses = [op for op in trace.loss_ops if "scores" in op.sampled and op.inputs[0].needs_grad]
    if not losses:
        return not_seen(trace, "no loss that takes log-probabilities was seen")
    if any(op.name == "logsumexp" for op in trace.loss_ops):
        return None
    for loss in losses:
        maker, high = loss.inputs[0].producer(_KEEPS_SCORES), loss.sampled["scores"].max()
        if loss.name == "nll_loss" and maker.name in ("softmax", "sigmoid"):
            continue  # `softmax-before-cross-entropy` tells of it
        if high > 0.01:
            evidence = f"is given values up to {high:.3g}.\nThey come from {maker}"
        elif _has_wrong_axis(loss):
            evidence = f"its classes do not sum to one.\nThey are normalised over another axis by {maker}"
        else:
            continue
        return found(
            f"The loss takes log-probabilities, but {evidence}, and reach {trace.describe_loss(loss)}.",
            at=maker,
            model=trace.model_of(loss),
            sure=maker.name in _MAKES_SCORES or maker.name == "log_softmax",
            source=trace.source_of(loss),
        )
    return None


def _weighted_scores(trace: Trace) -> Op | None:
    """The product in `-(targets * layer(x)).sum(1).mean()`, if that is the whole loss."""
    if len(trace.losses) != 1 or len(trace.calls) != 1:
        return None
    product = trace.losses[0].producer(SUMS)
    if product.name != "mul" or not product.operands or len(product.shape) != 2:
        return None
    if (side := product.fixed_side) is None:
        return None
    targets, layer = product.operands[side], product.inputs[1 - side].producer()
    weight = weight_of(layer) if layer.name in MATRIX_LAYERS else None
    if weight is None or not weight.trainable or min(targets.shape) < 2:
        return None
    return product if targets.min() >= 0 and np.allclose(targets.sum(1), 1, atol=0.01) else None


def _has_wrong_axis(loss: Op) -> bool:
    """A script may take only some of the classes, so nothing must have been cut."""
    maker = loss.inputs[0].producer(REORDERS - _CUTS)
    sums = loss.sampled.get("log_sums")
    return maker.name == "log_softmax" and sums is not None and abs(sums).max() > 0.1
