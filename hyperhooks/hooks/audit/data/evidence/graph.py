"""Reads the loss's end of the autograd graph."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from hyperhooks._torch.autograd import node_inputs

Node = Any

RESHAPES = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Reshape", "Clone", "ToCopy", "Alias", "Squeeze", "Unsqueeze"}
)
REORDERS = RESHAPES | {"Transpose", "Permute", "T", "Slice", "Select", "Index", "IndexSelect"}
LAYERS = frozenset({"Addmm", "Mm", "Bmm", "Linear", "Convolution", "Embedding", "AccumulateGrad"})
_MOST_NODES = 400


@lru_cache(maxsize=1024)
def _kind(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name)


def kind(node: Node) -> str:
    """`Softmax` for a SoftmaxBackward0."""
    return _kind(type(node).__name__)


def signed(number: int) -> int:
    """Nodes give their saved integers without a sign."""
    return number - (1 << 64) if number >= 1 << 63 else number


def loss_nodes(outputs: Iterable[Any]) -> list[Node]:
    """The nodes from these outputs down to the first layers with weights, nearest first."""
    found = {node: None for output in outputs if (node := getattr(output, "grad_fn", None)) is not None}
    queue = list(found)
    for node in queue:
        if len(queue) < _MOST_NODES and kind(node) not in LAYERS:
            fresh = [earlier for earlier in dict.fromkeys(node_inputs(node)) if earlier not in found]
            found.update(dict.fromkeys(fresh))
            queue += fresh
    return queue


def chain(node: Node, through: frozenset[str]) -> Iterator[Node]:
    """The node and what it is made from, up to and with the first node that is not one of `through`."""
    for _ in range(32):
        yield node
        earlier = node_inputs(node)
        if kind(node) not in through or not earlier:
            return
        # Addmm takes the bias first.
        node = node.next_functions[1][0] if kind(node) == "Addmm" else earlier[0]
        if node is None:
            return


def origin(node: Node, through: frozenset[str] = REORDERS) -> Node:
    return [*chain(node, through)][-1]
