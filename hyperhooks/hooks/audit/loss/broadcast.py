"""Is each prediction compared with its own target only?"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hyperhooks._torch.autograd import is_custom, node_inputs, result_shape, saved_names, saved_tensor
from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardStart
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence import graph
from hyperhooks.hooks.audit.data.evidence.graph import Node
from hyperhooks.hooks.audit.data.evidence.record import Pass, Place
from hyperhooks.hooks.audit.data.evidence.values import plain
from hyperhooks.hooks.audit.data.evidence.watch import COMPILED, PassCheck, Watch

BROADCAST = Code(
    "loss-broadcast",
    Severity.ERROR,
    "every prediction is compared with every target, so the model learns only the batch's average.",
    explains=("loss-broadcast",),
)
Shape = tuple[int, ...]

_LIBRARY_LOSSES = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss"})
_PAIRINGS = _LIBRARY_LOSSES | {"Sub", "Rsub", "Mul", "Div"}
# A deliberate sum over all pairs weights them, picks among them, or passes them through a hinge or a kernel.
_PLAIN = {
    *graph.RESHAPES,
    *_PAIRINGS,
    *("Mean", "Sum", "LinalgVectorNorm", "Pow", "Abs", "Neg", "Sqrt", "Add", "Minimum", "Cosh", "Log"),
}


@dataclass
class Pairing:
    node: Node
    prediction: Shape
    target: Shape
    result: Shape


def _size(shape: Shape | None) -> int:
    return 0 if shape is None else math.prod(shape)


def _plainly_summed(nodes: list[Node]) -> Iterator[Node]:
    """The nodes that reach the loss through nothing but elementwise arithmetic and sums."""
    reached = set(nodes[:1])
    for node in nodes:
        if node in reached:
            yield node
            inner = [result_shape(earlier) for earlier in node_inputs(node)]
            if all(_size(shape) <= 1 for shape in inner) or (
                graph.kind(node) in _PLAIN and not _weights_pairs(node)
            ):
                reached.update(node_inputs(node))


def _weights_pairs(node: Node) -> bool:
    if graph.kind(node) != "Mul" or len(node_inputs(node)) > 1:
        return False
    weights = saved_tensor(node, "other" if node.next_functions[0][0] is not None else "self")
    return weights is not None and weights.dim() > 1 and weights.numel() == _size(result_shape(node))


def _operands(node: Node) -> list[tuple[Node, Shape | None]]:
    """The operands that have a graph, each with its shape before any expansion."""
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    edges = [
        earlier.next_functions[0] if graph.kind(earlier) == "Expand" else (earlier, number)
        for earlier, number in edges
    ]
    return [(earlier, result_shape(earlier, number)) for earlier, number in edges]


def _constant_shape(node: Node, own: Shape, place: Place | None) -> Shape | None:
    if place is not None and len(place.shapes) == 2 and own in place.shapes:
        return place.shapes[place.shapes[0] == own]
    names = ("target", "self") if graph.kind(node) in _LIBRARY_LOSSES else ("other", "self")
    name = names[node.next_functions[0][0] is None]
    tensor = saved_tensor(node, name) if name in saved_names(node.__class__) else None
    if tensor is None:
        return None
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tuple(shape[1:] if graph.kind(node) in _LIBRARY_LOSSES and shape[:1] == [1] else shape)


def _is_outer_difference(node: Node, nodes: list[Node]) -> bool:
    """A subtraction saves no operand, but its square shows whether both were vectors."""
    users = (user for user in nodes if graph.kind(user) in ("Pow", "Abs") and node in node_inputs(user))
    difference = plain(next((saved_tensor(user, "self") for user in users), None))
    if difference is None or difference.dim() != 2 or len(difference) != difference.shape[1]:
        return False
    rest = difference - difference[:1] - difference[:, :1] + difference[0, 0]
    return bool(rest.abs().max() <= 1e-3 * difference.abs().max())


def _pairs_with_itself(node: Node) -> bool:
    origins = [graph.origin(earlier) for earlier, _ in _operands(node)]
    return (
        len(origins) == 2
        and origins[0] is origins[1]
        and _size(result_shape(node)) > _size(_operands(node)[0][1])
    )


def _pairing(seen: Pass, node: Node, nodes: list[Node]) -> Pairing | None:
    """The shapes that meet in this node, if a prediction is among them."""
    operands = _operands(node)
    if not operands or (own := operands[0][1]) is None or _size(own) < 2:
        return None
    result = result_shape(node_inputs(node)[0] if graph.kind(node) in _LIBRARY_LOSSES else node)
    other = operands[1][1] if len(operands) > 1 else _constant_shape(node, own, seen.place_of(node))
    if other is None and not seen.watched and _is_outer_difference(node, nodes):
        other = own[:1] if len(own) == 2 else (*own, 1)
    return None if other is None or result is None else Pairing(node, own, other, result)


def _is_mistake(seen: Pass, pairing: Pairing) -> bool:
    node, own, other = pairing.node, pairing.prediction, pairing.target
    operands, place = _operands(node), seen.place_of(node)
    # The losses of torch expand their arguments, and arithmetic does not.
    library = graph.kind(node) in _LIBRARY_LOSSES or graph.kind(node_inputs(node)[0]) == "Expand"
    if library and seen.watched and (place is None or own not in place.shapes):
        return False  # the user's own code expanded it
    if graph.kind(operands[0][0]) == "Unsqueeze" and (len(own) == len(other) or not seen.watched):
        return False  # a new axis on each side is how all pairs are asked for
    if library and other == pairing.result == (own[0], own[0]) and own[1:] == (1,):
        return own[0] > 7  # the target is itself a broadcast, as reward + gamma * next_value can be
    if not _size(own) == _size(other) < _size(pairing.result):
        return False
    if len(own) == len(other):
        return library and len(operands) == 1
    # Differences between two sets of scores are a ranking loss.
    return library or len(operands) == 1 or graph.kind(node) != "Sub"


class Broadcast(PassCheck):
    checks = ("loss-shapes",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._looked = False

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        """Backward frees what the nodes have saved, so this check comes before it."""
        seen = self.watch.finished
        if seen is None or not seen.nodes or (self._looked and not seen.watched):
            return
        self._looked = seen.watched
        pairings = [node for node in _plainly_summed(seen.nodes) if graph.kind(node) in _PAIRINGS]
        pairwise = any(graph.kind(node) == "Sub" and _pairs_with_itself(node) for node in seen.nodes)
        for node in pairings:
            on_purpose = _pairs_with_itself(node) or (pairwise and graph.kind(node) not in _LIBRARY_LOSSES)
            if (
                not on_purpose
                and (pairing := _pairing(seen, node, seen.nodes))
                and _is_mistake(seen, pairing)
            ):
                self._report(seen, pairing, context)
                return
        if seen.compiled and is_custom(graph.origin(seen.nodes[0], frozenset({"Div", "Mul"}))):
            context.blind(COMPILED)
        else:
            context.passed()

    def _report(self, seen: Pass, pairing: Pairing, context: Context) -> None:
        place = seen.place_of(pairing.node) or Place(seen.source)
        finding = BROADCAST.finding(
            f"A prediction of shape {pairing.prediction} meets a target of shape {pairing.target}, "
            f"and they broadcast to {pairing.result}.\nThat happens in {place.as_loss()}.",
            phase="forward",
            owner_fqn=place.module or (seen.calls[0].root.name if seen.calls else None),
            facts={
                "prediction": pairing.prediction,
                "target": pairing.target,
                "operator": place.function or graph.kind(pairing.node),
                "source": place.source,
            },
            remediation="give both one shape, as with prediction.squeeze(-1) or target.view_as(prediction).",
        )
        context.report(finding)
