"""Finds the operator in whose backward a gradient becomes zero."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.autograd import Node, is_leaf_node, nodes_behind, operand_nodes, operator_of
from hyperhooks.capture.graph import GraphBuilder
from hyperhooks.tensors.unwrap import local, unobserved
from hyperhooks.trace import Op, Trace
from hyperhooks.trace.ops import FLAT, PRODUCTS, SATURATING

_MOST_HOOKS = 64


def _is_nonzero(gradient: Tensor | None) -> bool:
    return gradient is not None and bool(local(gradient).any())


def _look(trace: Trace, op: Op, edges: list[int], passed_on: Any, received: Any) -> None:
    # This runs inside the user's backward, where nothing shields them from our errors.
    with contextlib.suppress(Exception), unobserved():
        if trace.zeroed_by is None and not torch.compiler.is_compiling() and _is_nonzero(received[0]):
            trace.zeroed_by = None if any(_is_nonzero(passed_on[edge]) for edge in edges) else op


def find_zeroing_operator(loss: Tensor, parameters: list[Tensor], graph: GraphBuilder) -> None:
    """Hooks the nodes that could stop the gradient on its way to these parameters, nearest to them first."""
    wanted, hooks = set(map(id, parameters)), 0
    leading: set[Node] = set()
    for node in nodes_behind([loss.grad_fn]):
        edges = [index for index, earlier in enumerate(operand_nodes(node)) if earlier in leading]
        if edges or (is_leaf_node(node) and id(node.variable) in wanted):
            leading.add(node)
        if (
            edges
            and hooks < _MOST_HOOKS
            and (name := operator_of(node)) in (*FLAT, *PRODUCTS, *SATURATING, "mul")
        ):
            hooks, traced = hooks + 1, graph.traced_op(node)
            op = Op(name, site=traced.site) if traced else Op(name)
            node.register_hook(functools.partial(_look, graph.trace, op, edges))
