"""Walks the autograd graph from the loss down to the parameters."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

_MOST_NODES = 50_000


def operator_of(node: Any) -> str:
    return str(node.name().partition("Backward")[0])


def nodes_with_edges_to(loss: Tensor, leaves: Collection[int]) -> Iterator[tuple[Any, list[int]]]:
    """Each node, after all that it depends on, with its edges that lead to the tensors of these ids."""
    leads: dict[Any, bool] = {None: False}
    stack: list[Any] = [loss.grad_fn]
    while stack and len(leads) < _MOST_NODES:
        node = stack[-1]
        if node in leads:
            stack.pop()
        elif waiting := [child for child, _ in node.next_functions if child not in leads]:
            stack += waiting
        else:
            edges = [index for index, (child, _) in enumerate(node.next_functions) if leads[child]]
            leads[node] = bool(edges) or id(getattr(node, "variable", None)) in leaves
            yield node, edges
