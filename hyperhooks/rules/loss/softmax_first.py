from hyperhooks.rules import Verdict, found, not_seen, rule
from hyperhooks.trace import Op, Site, Trace
from hyperhooks.trace.ops import REORDERS

_CODE = "softmax-before-cross-entropy"
_LOSSES = ("cross_entropy", "log_softmax", "nll_loss", "binary_cross_entropy_with_logits")


@rule(_CODE, "error", check="logits", explains=[_CODE], needs="calls")
def probabilities_as_logits(trace: Trace) -> Verdict:
    """Error. A loss that takes logits is given probabilities: its scores come from a softmax or a sigmoid, or
    their rows sum to one. It is a warning for a sigmoid before cross-entropy and for probabilities given to
    `nll_loss`, which are rare but can be meant. A repeated log-softmax and soft targets are no fault.

    Why it matters: scores between 0 and 1 can never make a confident prediction, so the loss levels off high.

    Bad:

        loss = F.cross_entropy(model(x).softmax(1), y)

    Good:

        loss = F.cross_entropy(model(x), y)
    """
    losses = [op for op in trace.loss_ops if op.name in _LOSSES and op.inputs and op.inputs[0].needs_grad]
    if not losses:
        return not_seen(trace, "no loss that takes logits was seen")
    for loss in losses:
        if maker := _maker_of_probabilities(trace, loss):
            wanted = "log-probabilities" if loss.name == "nll_loss" else "logits"
            is_sure = (maker.name == "softmax") == (loss.name in ("cross_entropy", "log_softmax"))
            return found(
                f"The loss takes {wanted}, but is given probabilities.\n"
                f"They come from a {maker}, and reach {trace.describe_loss(loss)}.",
                f"give the loss {wanted}, made of the scores from before the {maker.name}.",
                at=maker,
                model=trace.model_of(loss),
                severity="error" if is_sure else "warning",
                source=maker.site.source or trace.source_of(loss),
                loss_source=trace.source_of(loss),
            )
    return None


def _maker_of_probabilities(trace: Trace, loss: Op) -> Op | None:
    maker = loss.inputs[0].producer(REORDERS | {"mean", "stack", "cat", "concat"})
    if maker.name in ("softmax", "sigmoid"):
        return maker
    undoes_log = maker.name == "exp" and maker.inputs and maker.inputs[0].producer().name == "log_softmax"
    if not (undoes_log or loss.takes_probabilities):
        return None
    model = trace.model_of(loss)
    last = model and list(model.layers.values())[-1]
    return Op("softmax", site=Site(model, last.name) if last and last.kind == "Softmax" else Site())
