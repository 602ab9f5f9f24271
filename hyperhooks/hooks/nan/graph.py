"""What the real autograd graph shows of a NaN's origin. Nothing is computed again."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hyperhooks._torch.autograd import (
    Node,
    is_custom,
    is_leaf_node,
    node_inputs,
    node_number,
    nodes_behind,
    operator_of,
    saved_names,
    saved_tensor,
)
from hyperhooks.events import Call, GradientNorms
from hyperhooks.events.operators import LOSS_CODE
from hyperhooks.hooks.nan.values import address_of, count_bad, only_minus_infinity

_MOST_SUSPECTS = 6
_ONLY_MOVES = re.compile(
    "(unsafe_)?(view|split|split_with_sizes)|t|transpose|permute|expand|(un)?squeeze|slice|select|clone|alias"
    "|reshape_alias|unbind|cat|stack|as_strided|index|gather|repeat|neg|relu|accumulate_grad"
    r"|\w*(Pre|Post)BackwardFunction\w*"  # with these, ZeRO and FSDP hear of backward
)
_OFTEN_GUILTY = re.compile(
    r"r?sqrt|log\w*|pow|div|reciprocal|exp\w*|a(cos|sin|tan)\w*|\w*softmax|nll_loss\w*|std"
)


class Suspect(NamedTuple):
    operator: str
    module: str


class Sighting(NamedTuple):
    suspects: list[Suspect]
    """The likeliest first."""
    address: int = 0
    """The storage of the first bad tensor that a node has saved. It may be that of an input or a weight."""
    reader: Suspect | None = None
    """The node that saved it."""
    from_outside: bool = False
    """No node of the graph made that tensor."""


def _back_to(finite: set[Node], root: Node) -> list[Node]:
    """`root` and what feeds it, short of the `finite` nodes, in the order of the forward pass."""
    ends = finite - {root}
    return [node for node in nodes_behind([root], lambda node: node not in ends) if node not in ends]


def _suspect(node: Node, calls: Sequence[Call]) -> Suspect:
    name = operator_of(node)
    makers = ((call, call.module_of(node_number(node))) for call in calls)
    return Suspect(
        name, next((module or call.root.name for call, module in makers if module is not None), LOSS_CODE)
    )


def _ranked(nodes: Sequence[Node], calls: Sequence[Call]) -> list[Suspect]:
    suspects = dict.fromkeys(_suspect(node, calls) for node in nodes[:1000] if not is_leaf_node(node))
    computing = [suspect for suspect in suspects if not _ONLY_MOVES.fullmatch(suspect.operator)]

    def is_unlikely(suspect: Suspect) -> bool:
        # torch's operators are in lower case. DeepSpeed and Megatron have linear functions of their own.
        is_known = suspect.operator.islower() or "Linear" in suspect.operator
        return is_known and not _OFTEN_GUILTY.fullmatch(suspect.operator)

    return sorted(computing, key=is_unlikely)[:_MOST_SUSPECTS]


def before_backward(loss: Tensor, calls: Sequence[Call]) -> Sighting | None:
    """A bad loss was born between the last saved tensors that are finite and the first that is not."""
    root = loss.grad_fn
    if root is None:
        return None
    finite: set[Node] = set()
    bad: dict[Node, Sighting] = {root: Sighting([])}
    for node in reversed(nodes_behind([root])):
        # Batch norm's running statistics stay bad after one bad batch, but training never reads them.
        names = () if is_custom(node) else saved_names(node.__class__)
        for name in (name for name in names if not name.startswith("running_")):
            tensor = saved_tensor(node, name)
            if tensor is None:
                continue
            if not any(count_bad(tensor)):
                finite.add(tensor.grad_fn)
            elif not only_minus_infinity(tensor):  # or it may be a mask
                outside = tensor.grad_fn is None and not name.startswith(("result", "output"))
                if outside or not bad.get(tensor.grad_fn or node, Sighting([])).from_outside:
                    bad[tensor.grad_fn or node] = Sighting(
                        [], address_of(tensor), _suspect(node, calls), outside
                    )
    first = next(node for node in _back_to(finite, root) if node in bad)
    region = [first] if bad[first].from_outside else _back_to(finite, first)
    return bad[first]._replace(suspects=_ranked(region[::-1], calls))


def after_backward(loss: Tensor, norms: GradientNorms, calls: Sequence[Call]) -> Sighting | None:
    """A bad gradient was born at a node from which it could flow to all bad parameters, and to no other."""
    if loss.grad_fn is None:
        return None
    is_finite = {id(param.tensor): math.isfinite(norm) for param, norm in norms.by_parameter.items()}
    # The leaves that each node's gradient flows to: bit 0 for any sound one, and a bit for each bad one.
    reach: dict[Node, int] = {}
    spoils: dict[Node, int] = {}
    all_bad = 0
    for node in nodes_behind([loss.grad_fn]):
        reach[node] = spoils[node] = 0
        if is_leaf_node(node) and id(node.variable) in is_finite:
            reach[node] = 1 if is_finite[id(node.variable)] else 2 << all_bad.bit_count()
            all_bad |= reach[node] & ~1
        for leaves in (reach.get(maker, 0) for maker in node_inputs(node)):
            reach[node] |= leaves
            spoils[node] |= 0 if leaves & 1 else leaves
    suspects = _ranked([node for node in reversed(spoils) if spoils[node] == all_bad], calls)
    return Sighting(suspects) if all_bad and suspects else None
