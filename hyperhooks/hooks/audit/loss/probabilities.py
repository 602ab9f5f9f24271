"""Does a loss that wants logits get probabilities?"""

from __future__ import annotations

from hyperhooks._torch.autograd import is_custom, node_inputs
from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence import graph
from hyperhooks.hooks.audit.data.evidence.graph import Node
from hyperhooks.hooks.audit.data.evidence.record import Pass, Place
from hyperhooks.hooks.audit.data.evidence.watch import COMPILED, PassCheck

SOFTMAX_FIRST = Code(
    "softmax-before-cross-entropy",
    Severity.ERROR,
    "scores between 0 and 1 can never make a confident prediction, so the loss levels off high.",
)
_LOSSES = {
    "LogSoftmax": "cross-entropy",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
    "NllLoss": "nll_loss",
    "NllLoss2D": "nll_loss",
}
_SQUASHES = {"Softmax": "softmax", "SafeSoftmax": "softmax", "Sigmoid": "sigmoid"}
_KEEPS_RANGE = graph.REORDERS | {"Mean", "Stack", "Cat", "NativeDropout"}


def _squash(seen: Pass, loss: Node) -> tuple[str, Place | None] | None:
    """What made the loss's scores into probabilities, and where."""
    path = [*graph.chain(node_inputs(loss)[0], _KEEPS_RANGE)]
    maker = path[-1]
    if graph.kind(maker) == "Exp" and graph.kind(graph.origin(node_inputs(maker)[0])) == "LogSoftmax":
        return "softmax", None
    if graph.kind(maker) in _SQUASHES:
        return _SQUASHES[graph.kind(maker)], seen.place_of(maker)
    edge = next((edge for edge in [loss, *path][-2].next_functions if edge[0] is maker), None)
    place = seen.place_of(loss)
    by_value = edge in seen.probabilities or (place is not None and place.probabilities)
    return ("softmax", None) if by_value and graph.kind(maker) != "LogSoftmax" else None


class Probabilities(PassCheck):
    checks = ("logits",)

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        losses = [node for node in seen.nodes if graph.kind(node) in _LOSSES and node_inputs(node)]
        for loss in losses:
            if found := _squash(seen, loss):
                self._report(seen, loss, *found, context)
                return
        if losses:
            context.passed()
        elif seen.compiled and any(map(is_custom, seen.nodes)):
            context.blind(COMPILED)
        elif seen.calls:
            context.skip("no loss that takes logits was seen")

    def _report(self, seen: Pass, loss: Node, function: str, maker: Place | None, context: Context) -> None:
        name, place = _LOSSES[graph.kind(loss)], seen.place_of(loss) or Place(seen.source)
        maker = maker or _last_layer(seen, function)
        origin = f"They come from the {maker}." if maker else f"They come from a {function}."
        if name == "nll_loss":
            wanted, fix = "log-probabilities", f"use log_softmax in place of the {function}."
        else:
            wanted, fix = "logits", f"give the loss the scores from before the {function}."
        finding = SOFTMAX_FIRST.finding(
            f"The loss, {name}, takes {wanted} but is given probabilities.\n"
            f"{origin}\nThey reach {place.as_loss()}.",
            # Bounded scores, or the negated probability as a loss, are rare but can be meant.
            severity=Severity.ERROR
            if (function == "softmax") == (name == "cross-entropy")
            else Severity.WARNING,
            phase="forward",
            owner_fqn=(maker and maker.module) or (seen.calls[0].root.name if seen.calls else None),
            facts={
                "operator": function,
                "source": (maker and maker.source) or place.source,
                "loss_source": place.source,
            },
            remediation=fix,
            explains=(SOFTMAX_FIRST.slug,),
        )
        context.report(finding)


def _last_layer(seen: Pass, function: str) -> Place | None:
    """Where the functions were not seen, the model's last module if it is of that kind."""
    for call in seen.calls[-1:]:
        name, module = [*call.root.named_modules()][-1]
        if type(module).__name__.lower() == function:
            return Place(None, function, call.root, name)
    return None
