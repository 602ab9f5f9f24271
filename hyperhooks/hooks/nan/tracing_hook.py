"""`HYPERHOOKS=nan`."""

from __future__ import annotations

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardStart, Detail, Mode
from hyperhooks.events.operators import Operator
from hyperhooks.hooks.nan import causes
from hyperhooks.hooks.nan.causes import Origin
from hyperhooks.hooks.nan.hook import NanHook
from hyperhooks.hooks.nan.rerun import NoReplay
from hyperhooks.hooks.nan.tape import Segment, Tape
from hyperhooks.hooks.nan.tracer import Taint, Tracer


class TracingNanHook(NanHook):
    """Follows the real step's operators, and so needs no replay."""

    modes = (Mode.TRAIN, Mode.RECOMPUTE)
    traces = operator_lines = operator_inputs = True

    def __init__(self, most_events: int = 1, most_mb: float = 256) -> None:
        super().__init__(most_events, most_mb)
        self._tracer = Tracer(self._most_bytes)
        self._tape = Tape(self._tracer.label)
        self._updates.always = True
        self._in_losses: dict[int, Taint] = {}

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.OPERATORS

    def on_operator(self, event: Operator, context: Context) -> None:
        self._tracer.see(event)

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        if event.mode is Mode.TRAIN:
            super().on_backward_start(event, context)
            if event.loss is not None and (taint := self._tracer.taint_of(event.loss)) is not None:
                self._in_losses[event.micro] = taint

    def _traced(self, micro: int, bad_loss: bool, context: Context) -> Taint | None:
        if bad_loss:
            return self._in_losses.get(micro)
        gradients = (param.gradient for root in context.run.roots for param in root.parameters)
        taints = [self._tracer.taint_of(gradient) for gradient in gradients if gradient is not None]
        # A reduction over ranks hides which operator wrote a gradient.
        placed = [taint for taint in taints if taint is not None and taint.birth.place.site is not None]
        return min(placed, key=lambda taint: taint.birth.order, default=self._tracer.spread)

    def _origin(self, segment: Segment | None, bad_loss: bool, unsafe: str, context: Context) -> Origin:
        taint = self._traced(context.run.micro if segment is None else segment.micro, bad_loss, context)
        origin = None if taint is None else causes.origin_of(taint, context.run)
        had_backward = segment is None or segment.norms is not None
        if origin is None and had_backward and not any(root.compiled for root in context.run.roots):
            raise NoReplay("no traced operator made it")
        return origin or super()._origin(segment, bad_loss, unsafe, context)

    def _end_step(self, carry: bool) -> None:
        super()._end_step(carry)
        self._in_losses.clear()
        self._tracer.forget()
