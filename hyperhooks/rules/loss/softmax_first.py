from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, found, rule
from hyperhooks.trace import Op, Site, Trace
from hyperhooks.trace.ops import REORDERS

_LOSSES = ("cross_entropy", "log_softmax", "nll_loss", "binary_cross_entropy_with_logits")
_KEEPS_RANGE = REORDERS | {"mean", "stack", "cat", "concat"}


@rule(
    "softmax-before-cross-entropy",
    Severity.ERROR,
    "scores between 0 and 1 can never make a confident prediction, so the loss levels off high.",
    check="logits",
    phase="forward",
    explains=["softmax-before-cross-entropy"],
    needs="nothing",
)
def probabilities_as_logits(trace: Trace) -> Verdicts:
    """Error. Cross-entropy is given probabilities: its scores come from a softmax, or their rows sum to one.
    It applies a softmax of its own, so the loss levels off high. Give it the scores from before the softmax.

    The same goes for a sigmoid before `binary_cross_entropy_with_logits`. It is a warning for a sigmoid
    before cross-entropy, and for probabilities given to `nll_loss`. A repeated log-softmax and soft targets
    are no fault.

    Bad:

        loss = F.cross_entropy(model(x).softmax(1), y)

    Good:

        loss = F.cross_entropy(model(x), y)
    """
    losses = [op for op in trace.loss_ops if op.name in _LOSSES and op.inputs and op.inputs[0].needs_grad]
    if not losses:
        yield Blind(trace.hidden) if trace.hidden else Skip("no loss that takes logits was seen")
    for loss in losses:
        if (maker := _squash(trace, loss)) is not None:
            wanted = "log-probabilities" if loss.name == "nll_loss" else "logits"
            fix = (
                "use log_softmax in place of"
                if loss.name == "nll_loss"
                else "give the loss the scores from before"
            )
            # Bounded scores, or the negated probability as a loss, are rare but can be meant.
            is_sure = (maker.name == "softmax") == (loss.name in ("cross_entropy", "log_softmax"))
            yield found(
                f"The loss takes {wanted}, but is given probabilities.\n"
                f"They come from a {maker}, and reach {trace.describe_loss(loss)}.",
                f"{fix} the {maker.name}.",
                at=maker,
                model=trace.model_of(loss),
                severity=Severity.ERROR if is_sure else Severity.WARNING,
                source=maker.site.source or loss.site.source or trace.source,
                loss_source=loss.site.source or trace.source,
            )
            return


def _squash(trace: Trace, loss: Op) -> Op | None:
    """What made the loss's scores into probabilities."""
    maker = loss.inputs[0].producer(_KEEPS_RANGE)
    if maker.name in ("softmax", "sigmoid"):
        return maker if maker.needs_grad else None
    undoes_log = maker.name == "exp" and maker.inputs and maker.inputs[0].producer().name == "log_softmax"
    if not (undoes_log or loss.takes_probabilities):
        return None
    model = trace.model_of(loss)
    last = (
        [layer.name for layer in list(model.layers.values())[-1:] if layer.kind == "Softmax"] if model else []
    )
    return Op("softmax", site=Site(model, last[0]) if last else Site())
