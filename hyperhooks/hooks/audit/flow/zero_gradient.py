"""Finds parts whose gradients are always exactly zero, and the operator that makes them so."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.autograd import node_number
from hyperhooks.collector.context import Context
from hyperhooks.events import (
    BackwardStart,
    Detail,
    FinalGradients,
    FunctionReturn,
    Mode,
    Param,
    RunEnd,
    Wake,
)
from hyperhooks.events.source import source_line
from hyperhooks.findings import Finding, Severity
from hyperhooks.hooks.audit.ancestry import nodes_with_edges_to, operator_of
from hyperhooks.hooks.audit.deep_check import DeepCheck
from hyperhooks.hooks.audit.optimizer.holdings import rate_of
from hyperhooks.hooks.audit.parts import about, at, describe, parts_of, shapes_of, size_of
from hyperhooks.hooks.gradient_groups import ALL_ZERO
from hyperhooks.tensors.unwrap import local, unobserved

_LOOK_AT_UPDATE = 6
"""Layers that start at zero, as LoRA's B or a gate, have all moved by then."""
_UPDATES_TO_PROVE = 10
_FLAT = ("Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc")
"""Their derivative is zero everywhere, so no batch will be any different."""
_PRODUCTS = ("Mm", "Addmm", "Convolution")
_SATURATING = ("Relu", "Threshold", "Hardtanh", "Clamp", "Softmax", "LogSoftmax", "NativeLayerNorm", "ToCopy")

_MOST_HOOKS = 64


def _gates(loss: Tensor, suspects: set[int]) -> Iterator[tuple[Any, list[int]]]:
    """The nodes that could turn a gradient to zero on its way to the suspects; the nearest to them first."""
    kinds = (*_FLAT, *_PRODUCTS, *_SATURATING, "Mul")
    nodes = nodes_with_edges_to(loss, suspects)
    return islice(
        ((node, edges) for node, edges in nodes if edges and operator_of(node) in kinds), _MOST_HOOKS
    )


def _any(gradient: Tensor | None) -> bool:
    return gradient is not None and bool(local(gradient).any())


def _is_all_zero(param: Param) -> bool:
    tensor = param.tensor
    return tensor is not None and tensor.dim() > 1 and not _any(tensor)


class ZeroGradientCheck(DeepCheck):
    checks = (ALL_ZERO.slug,)
    optional = ("on_function_return",)
    steps = 32
    passes = 2048

    def __init__(self) -> None:
        super().__init__()
        self._proven: set[Param] = set()
        self._zero_updates: dict[Param, int] = {}
        self._looking_at: list[Param] = []
        self._lines: dict[int, str | None] = {}
        self._blocker: tuple[str, str | None] | None = None
        self._looked = False
        self._unproven: Finding | None = None

    def begin(self, event: Wake, context: Context) -> None:
        self._proven.intersection_update(param for root in context.run.roots for param in root.parameters)
        self._looked = False

    def rest(self, context: Context) -> None:
        self.on_run_end(None, context)
        self._zero_updates, self._looking_at = {}, []
        context.sleep()

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.FUNCTIONS if self._looking_at else Detail.NONE

    def on_function_return(self, event: FunctionReturn, context: Context) -> None:
        if isinstance(event.result, Tensor) and (node := event.result.grad_fn) is not None:
            self._lines.setdefault(node_number(node), source_line(own_code=True))

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        suspects, lines = {id(param.tensor) for param in self._looking_at}, self._lines
        self._looking_at, self._lines = [], {}
        if suspects and event.loss is not None:
            for node, edges in _gates(event.loss, suspects):
                place = operator_of(node), lines.get(node_number(node))
                node.register_hook(functools.partial(self._note_gate, place, edges))

    def _note_gate(self, place: tuple[str, str | None], edges: list[int], passed: Any, received: Any) -> None:
        # This runs inside the user's backward, where nothing shields them from our errors.
        with contextlib.suppress(Exception), unobserved():
            if self._blocker is not None or torch.compiler.is_compiling():
                return
            if _any(received[0]) and not any(_any(passed[edge]) for edge in edges):
                self._blocker = place

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        norms = event.norms
        if not (norms.readable and norms.finite) or (event.optimizer is None and event.micro):
            return
        self._proven.update(param for param, norm in norms.by_parameter.items() if norm)
        groups = event.optimizer.param_groups if event.optimizer else [{}]
        moves = any(rate_of(group) != 0 for group in groups)
        counts = {param: n for param, n in self._zero_updates.items() if param not in self._proven}
        counts.update({p: counts.get(p, 0) + moves for p in norms.parameters if p not in self._proven})
        self._zero_updates = counts
        if not counts:
            self._unproven = None
            if norms.parameters:
                context.passed()
            if len(context.run.optimizers) < 2 and norms.parameters:
                self.rest(context)
        elif max(counts.values()) < _LOOK_AT_UPDATE:
            self._unproven = None
            context.blind(
                "some gradients were still zero, as they are at first behind a layer that starts at zero"
            )
        else:
            self._judge(event, context)

    def _judge(self, event: FinalGradients, context: Context) -> None:
        ripe = [param for param, count in self._zero_updates.items() if count >= _LOOK_AT_UPDATE]
        # A single bias may cancel out, as a key's or a critic's last one does.
        parts = [
            part for part in parts_of(ripe) if any(len(shape) > 1 for shape in shapes_of(part.parameters))
        ]
        suspects = [param for part in parts for param in part.parameters]
        if not suspects:
            context.passed()
            return self.rest(context)
        if not self._looked:
            self._looked, self._looking_at, self._blocker = True, suspects, None
        self._unproven = replace(self._describe(suspects), step=event.step)
        if max(self._zero_updates.values()) >= _UPDATES_TO_PROVE:
            self.rest(context)

    def _describe(self, suspects: Sequence[Param]) -> Finding:
        operator, source = self._blocker or (None, None)
        is_most = size_of(suspects) > size_of(self._proven)
        # A factor of zero may be a loss weight that is yet to rise, or a dummy pass that keeps ranks in step.
        is_stuck = operator in _FLAT or (operator in _PRODUCTS and any(map(_is_all_zero, suspects[:8])))
        is_fault = not self._proven or is_stuck or (operator in _SATURATING and is_most)
        message = f"Every gradient of {describe(suspects)} has been exactly zero."
        if operator is not None:
            message += f"\nIt becomes zero in the backward of {operator}{at(source)}."
        return ALL_ZERO.finding(
            message,
            severity=Severity.WARNING if is_fault else Severity.INFO,
            phase="backward",
            remediation=_advice(operator if is_stuck else None),
            **about(suspects, operator=operator, source=source),
        )

    def on_run_end(self, event: RunEnd | None, context: Context) -> None:
        finding, self._unproven = self._unproven, None
        if finding is not None:
            context.report(finding)
            context.skip("a part gets only zeros, which may be meant")


def _advice(operator: str | None) -> str:
    if operator in _FLAT:
        return "use a straight-through estimator, such as x + (x.round() - x).detach()."
    if operator in _PRODUCTS:
        return "two factors that both start at zero hold each other there. Start one of them at random."
    return "look for an input, gate, mask or loss weight of zero, or for a saturated activation."
