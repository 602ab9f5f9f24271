"""`HYPERHOOKS=nan`: follows the real step's operators, and so needs no replay."""

from __future__ import annotations

from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.events import Detail, Mode, RunState
from hyperhooks.events.operators import Operator
from hyperhooks.hooks.nan import causes
from hyperhooks.hooks.nan.causes import Origin
from hyperhooks.hooks.nan.entries import Segment
from hyperhooks.hooks.nan.evidence import Evidence
from hyperhooks.hooks.nan.hook import NanHook
from hyperhooks.hooks.nan.search import Search
from hyperhooks.hooks.nan.tape import Tape
from hyperhooks.hooks.nan.tracer import Taint, Tracer


class _TracedSearch(Search):
    traces_every_step = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(Tape(tracer.label))
        self._tracer = tracer

    def see_loss(self, segment: Segment, loss: Tensor) -> None:
        segment.clue = self._tracer.taint_of(loss)
        if segment.clue is None:
            super().see_loss(segment, loss)

    def see_gradients(self, segment: Segment, run: RunState) -> None:
        gradients = (param.gradient for root in run.roots for param in root.parameters)
        taints = [self._tracer.taint_of(gradient) for gradient in gradients if gradient is not None]
        # A reduction over ranks hides which operator wrote a gradient.
        placed = [taint for taint in taints if taint is not None and taint.birth.place.site is not None]
        segment.clue = min(placed, key=lambda taint: taint.birth.order, default=self._tracer.spread)
        if segment.clue is None:
            super().see_gradients(segment, run)

    def without_harm(self, segment: Segment | None, context: Context, unsafe: str = "") -> Origin:
        traced = segment or self.tape.current
        if traced.clue is None and not traced.bad_loss:
            self.see_gradients(traced, context.run)
        if isinstance(traced.clue, Taint):
            origin = causes.origin_of(traced.clue, context.run)
            # The operators in a compiled kernel are not traced, so those that follow it get the blame.
            if not traced.graphs:
                return origin
            played = super().without_harm(segment, context, unsafe)
            return played if played.taint is not None else origin
        if not (traced.graphs or any(root.compiled for root in context.run.roots)):
            unsafe = "no traced operator made it"
        return super().without_harm(segment, context, unsafe)

    def end_step(self, carry: bool) -> None:
        super().end_step(carry)
        self._tracer.forget()


class TracingNanHook(NanHook):
    modes = (Mode.TRAIN, Mode.RECOMPUTE)
    operator_lines = operator_inputs = True

    def __init__(self, evidence: Evidence) -> None:
        self._tracer = Tracer()
        super().__init__(evidence, _TracedSearch(self._tracer))

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.OPERATORS

    def on_operator(self, event: Operator, context: Context) -> None:
        self._tracer.see(event)
