"""Finds gradients that one update has used, and that are still there when the next one comes."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.collector.context import Context
from hyperhooks.events import AfterUpdate, BackwardEnd, BackwardStart, UpdateSkipped, Wake
from hyperhooks.events.optimizers import held_by
from hyperhooks.events.source import source_line
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.deep_check import DeepCheck, hidden_gradients
from hyperhooks.hooks.audit.optimizer.holdings import gradient_norms, name_of, parameters_among
from hyperhooks.hooks.audit.parts import about, at, describe

MISSING_ZERO_GRAD = Code(
    "missing-zero-grad",
    Severity.ERROR,
    "every update also contains the earlier gradients, so steps grow and point the wrong way.",
    explains=("scaler-skips-all-steps",),
)
_UPDATES_TO_PROVE = 2


@dataclass
class _Leftovers:
    """An optimizer's gradients since its last update, by position."""

    norms: np.ndarray
    """Zero for one that has been cleared, or that the loop changed in any other way."""
    added_to: np.ndarray
    stale_updates: int


class ZeroGradCheck(DeepCheck):
    checks = (MISSING_ZERO_GRAD.slug,)
    steps = 6

    def __init__(self) -> None:
        super().__init__()
        self._left: WeakKeyDictionary[Optimizer, _Leftovers] = WeakKeyDictionary()
        self._source: str | None = None

    def rest(self, context: Context) -> None:
        self._left.clear()
        context.sleep()

    def begin(self, event: Wake, context: Context) -> None:
        if reason := hidden_gradients(context.run):
            context.blind(reason)

    def _uncleared(self) -> list[tuple[_Leftovers, np.ndarray]]:
        found = ((left, held_by(optimizer)) for optimizer, left in self._left.items() if left.norms.any())
        return [(left, gradient_norms(held)) for left, held in found if len(held) == len(left.norms)]

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        for left, norms in self._uncleared():
            left.norms[~np.isclose(norms, left.norms, rtol=1e-6, atol=0, equal_nan=True)] = 0
            self._source = source_line(own_code=True)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        for left, norms in self._uncleared():
            left.added_to |= (norms != left.norms) | np.isinf(norms)
            left.norms = np.where(left.norms != 0, norms, 0)
        self.rest_if_done(context)

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        self._follow(event.optimizer, context)

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        if event.optimizer is not None:
            self._follow(event.optimizer, context)

    def _follow(self, optimizer: Optimizer, context: Context) -> None:
        if hidden_gradients(context.run):
            return
        held = held_by(optimizer)
        norms, left, count = gradient_norms(held), self._left.get(optimizer), 0
        if left is not None and len(left.norms) == len(held):
            stale = (left.norms != 0) & left.added_to & (norms != 0)
            count = left.stale_updates + bool(stale.any())
            if not stale.any():
                context.passed()
            elif count == _UPDATES_TO_PROVE:
                self._report(optimizer, [held[index] for index in np.flatnonzero(stale)], context)
        self._left[optimizer] = _Leftovers(norms, np.zeros(len(held), dtype=bool), count)

    def _report(self, optimizer: Optimizer, tensors: list[Tensor], context: Context) -> None:
        parameters = parameters_among(tensors, context.run)
        whose = describe(parameters) if parameters else f"{len(tensors)} tensors"
        finding = MISSING_ZERO_GRAD.finding(
            f"The gradients of {whose} were not cleared after {name_of(optimizer, context.run)} had used "
            f"them, and the backward pass{at(self._source)} added to them.",
            phase="backward",
            remediation="call this optimizer's zero_grad() once between each step() and the next backward().",
            **about(parameters, source=self._source),
        )
        context.report(finding)
