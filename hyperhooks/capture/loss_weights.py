"""Learns from backward which terms of an unreduced loss count: a script may mask them after the loss."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from hyperhooks._torch.autograd import Node
from hyperhooks.capture.values import plain
from hyperhooks.events.compiled import CompiledCall, Recomputation
from hyperhooks.trace import Op, Trace

_UNKNOWN = "how compiled code weights the terms of its loss could not be followed"


class LossWeights:
    def __init__(self) -> None:
        self._real: list[tuple[Op, list[Any]]] = []
        self._recomputed: list[tuple[Op, Node]] = []
        self._outputs: list[tuple[Tensor, list[Any]]] = []
        """Recomputed outputs, each with the list that will get its real twin's gradient."""
        self._most_elements = 0

    def follow(self, op: Op, node: Node | None, recomputation: Recomputation | None = None) -> None:
        if op.targets is None or not op.shape or node is None:
            return
        if recomputation is None:
            self._real.append((op, _coming_gradients(node)))
        else:
            self._recomputed.append((op, node))
            self._most_elements = max(self._most_elements, 2 * op.targets.values.size)
            recomputation.saves_up_to = self._most_elements

    def follow_outputs(self, call: CompiledCall) -> None:
        """No gradient reaches a recomputed loss, so this catches that of the compiled graph's outputs."""
        for real, recomputed, *_ in call.outputs if self._recomputed else ():
            if real.grad_fn and recomputed.grad_fn and real.numel() <= self._most_elements:
                self._outputs.append((recomputed, _coming_gradients(real.grad_fn, real.output_nr)))

    def apply(self, trace: Trace) -> None:
        """Takes the labels whose loss got no gradient out of `Targets.counted`. Call it after backward."""
        for op, gradients in self._real:
            _weigh(op, gradients.pop() if gradients else None)
        for op, node in self._recomputed:
            if (gradient := self._carried_back_to(node)) is not None:
                _weigh(op, gradient)
            elif op in trace.loss_ops:
                op.targets, trace.hidden = None, trace.hidden or _UNKNOWN
        self._real, self._recomputed, self._outputs = [], [], []

    def _carried_back_to(self, node: Node) -> Tensor | None:
        pairs = [(tensor, found[-1]) for tensor, found in self._outputs if found and found[-1] is not None]
        try:
            outputs, gradients = zip(*pairs, strict=True)
            edge = GradientEdge(node, 0)
            return torch.autograd.grad(outputs, [edge], gradients, retain_graph=True, allow_unused=True)[0]
        except (RuntimeError, ValueError):  # a tensor on the way was too large to keep, or no gradient came
            return None


def _coming_gradients(node: Node, number: int = 0) -> list[Any]:
    found: list[Any] = []
    node.register_prehook(lambda gradients: found.append(gradients[number]))
    return found


def _weigh(op: Op, gradient: Tensor | None) -> None:
    targets, gradient = op.targets, plain(gradient)
    if targets is not None and gradient is not None and gradient.numel() == targets.values.size:
        weighted = ((gradient != 0) & gradient.isfinite()).flatten().cpu().numpy()
        targets.weighted_out = bool((targets.counted & ~weighted).any())
        targets.counted &= weighted
