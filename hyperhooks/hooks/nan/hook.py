"""Decides which steps are bad, and gives each its origin."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from typing import Any

from hyperhooks.collector.context import Context
from hyperhooks.events import (
    AfterUpdate,
    BackwardEnd,
    BackwardStart,
    BeforeUpdate,
    Event,
    FinalGradients,
    GradientNorms,
    Hook,
    Mode,
    RootCall,
    RootReturn,
    UpdateSkipped,
    Wake,
)
from hyperhooks.events.operators import LOSS_CODE, LossCodeCall, LossCodeReturn
from hyperhooks.findings import Severity
from hyperhooks.hooks.nan import causes, evidence, wording
from hyperhooks.hooks.nan.causes import Cause, Origin
from hyperhooks.hooks.nan.rerun import NoReplay, rerun
from hyperhooks.hooks.nan.tape import Segment, Tape
from hyperhooks.hooks.nan.updates import Ruin, Updates

CHECK = "nan-origin"
_NORMS_KEPT = 20
_SKIPPED_OVERFLOWS_ALLOWED = 2


class NanHook(Hook):
    """Finds the origin by running the bad micro-batch again."""

    checks = (CHECK,)
    traces = False

    def __init__(self, most_events: int = 1, most_mb: float = 256) -> None:
        self._most_events = math.inf if most_events < 0 else most_events
        self._most_bytes = most_mb * 2**20
        self._tape = Tape()
        self._norms: GradientNorms | None = None
        """Those of the coming update, if they or the loss are bad."""
        self._history: deque[tuple[int, float]] = deque(maxlen=_NORMS_KEPT)
        self._events = 0
        self._told_of_scale = self._saw_doubtful_call = False
        self._bad_step = self._bad_loss_step = -2
        self._skipped_overflows = 0
        self._updates = Updates()

    def on_wake(self, event: Wake, context: Context) -> None:
        if "optimizer" in event.reasons:
            self._updates.expect_new_optimizer()
        self._sleep_if_done(context)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if event.mode is Mode.TRAIN:
            self._saw_doubtful_call = event.call.doubtful
            self._tape.call_model(event)

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        if event.mode is Mode.TRAIN:
            self._tape.returned(event.output)

    def on_loss_code_call(self, event: LossCodeCall, context: Context) -> None:
        self._tape.call_function(event)

    def on_loss_code_return(self, event: LossCodeReturn, context: Context) -> None:
        self._tape.returned(event.result)

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._tape.start_backward(event.outputs, event.micro)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._tape.end_backward(event.norms)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        norms = event.norms
        if not norms.readable or event.mode is not Mode.TRAIN:
            return
        self._history.append((event.step, norms.total))
        if norms.finite and math.isfinite(norms.loss or 0.0):
            context.passed()
        elif event.optimizer is not None:
            self._norms = norms
        elif norms.loss_scale is None:
            self._examine(norms, context)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        norms, self._norms = self._norms, None
        if norms is None:
            if self._bad_step < 0:
                self._updates.before(event, self._history[-1][1] if self._history else 0.0)
        elif not norms.finite and causes.bad_among(event.parameters, gradients=True):
            self._examine(norms, context, "an optimizer steps inside backward" if event.in_backward else "")
        elif not (math.isfinite(norms.loss or 0.0) or event.in_backward):
            # The update is sound. Of several micro-batches, the loop may have dropped the bad one.
            earlier, self._bad_loss_step = self._bad_loss_step, event.step
            if event.micro <= 1 or earlier == event.step - 1:
                self._examine(norms, context)

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        norms, self._norms = self._norms, None
        if norms is None:
            return
        if not math.isfinite(norms.loss or 0.0):  # no smaller scale will cure that
            self._examine(norms, context, skipped=True)
        elif event.scale < 1 and not self._told_of_scale:
            self._told_of_scale = True
            self._examine(norms, context, skipped=True)

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        self._report_ruin(self._updates.after(event), context)
        if len(context.run.optimizers) < 2:
            self._end_step(carry=False)

    def on_step_end(self, event: Event, context: Context) -> None:
        self._end_step(carry=len(context.run.optimizers) > 1)

    def _end_step(self, carry: bool) -> None:
        self._norms = None
        self._tape.end_step(carry)

    def on_run_end(self, event: Event, context: Context) -> None:
        if self._bad_step < 0:  # no later step will show what the last update did
            self._report_ruin(self._updates.in_hindsight(context.run), context)
        if self._bad_step < 0:
            self._examine_unfinished(context)
        self._end_step(carry=False)

    def _examine_unfinished(self, context: Context) -> None:
        """A script that checks for NaN itself stops before the update, or even before backward."""
        segment = self._tape.first_bad()
        if segment is None or segment.norms is None:
            if (abandoned := self._tape.abandoned()) is not None and not self._saw_doubtful_call:
                self._examine(None, context, segment=abandoned)
        elif segment.norms.loss_scale is None and causes.bad_among(segment.norms.parameters, gradients=True):
            self._examine(segment.norms, context)

    def _origin(self, segment: Segment | None, bad_loss: bool, unsafe: str, context: Context) -> Origin:
        if unsafe or segment is None:
            raise NoReplay(unsafe or "the micro-batch that went bad is not known")
        return rerun(self._tape, segment, context, self._most_bytes)

    def _examine(
        self,
        norms: GradientNorms | None,
        context: Context,
        unsafe: str = "",
        skipped: bool = False,
        segment: Segment | None = None,
    ) -> None:
        run, segment = context.run, segment or self._tape.first_bad()
        if self._bad_step == run.step:
            return
        loss = segment.loss if segment is not None else norms.loss if norms is not None else None
        bad_loss = not math.isfinite(loss or 0.0)
        try:
            origin = self._origin(segment, bad_loss, unsafe, context)
        except NoReplay as reason:
            origin = causes.origin_at_sight(segment, run, str(reason))
        if origin.cause is Cause.WEIGHT and self._bad_step < 0 and self._updates.last_step is not None:
            if ruin := self._updates.in_hindsight(run):
                return self._report_ruin(ruin, context)
            origin = replace(origin, detail=wording.WRITTEN_BY_OTHER_CODE)
        if run.world_size > 1 and _may_be_received(origin, segment):
            origin = Origin(Cause.UNKNOWN, detail="the value may have come from another rank")
        if run.world_size > 1 and not bad_loss and origin.cause is Cause.UNKNOWN:
            context.skip("the gradients may have gone bad on another rank")
            if not skipped:  # this rank's weights are ruined too, by no fault of its own
                self._count_event(context)
        elif not (skipped and _is_loss_scaling(origin)):
            facts: dict[str, Any] = {"loss": loss, "micro": segment.micro if segment else run.micro}
            if origin.taint is None and not bad_loss and norms is not None:
                bad = [param.name for param, norm in norms.by_parameter.items() if not math.isfinite(norm)]
                facts["nearest_parameter"] = bad[-1] if bad else None
            self._report(origin, bad_loss, facts, context, segment, skipped)

    def _report_ruin(self, ruin: Ruin | None, context: Context) -> None:
        if ruin is not None:
            self._report(ruin.origin, False, ruin.facts, context, step=ruin.step)

    def _report(
        self,
        origin: Origin,
        bad_loss: bool,
        facts: dict[str, Any],
        context: Context,
        segment: Segment | None = None,
        skipped: bool = False,
        step: int | None = None,
    ) -> None:
        facts["gradient_norms"] = [{"step": number, "norm": norm} for number, norm in self._history]
        finding = replace(wording.finding_for(origin, bad_loss, facts), step=step)
        if origin.cause is Cause.UNKNOWN:
            compiled = any(root.compiled for root in context.run.roots)
            finding = replace(finding, remediation=wording.how_to_see_more(self.traces, compiled))
        handled = skipped and not bad_loss
        if skipped and bad_loss and origin.cause in (Cause.OVERFLOW, Cause.UNKNOWN):
            self._skipped_overflows += 1
            handled = self._skipped_overflows <= _SKIPPED_OVERFLOWS_ALLOWED
        if skipped:
            why = "GradScaler skips such a step, but no loss scale cures it, so the batch teaches nothing."
            finding = replace(finding, why_unsafe=why)
        if handled:
            finding = replace(finding, severity=Severity.INFO, explains=("nonfinite-loss",))
        if self._events < self._most_events and self._most_bytes and not (handled and bad_loss):
            others = [other for other in self._tape.segments if other is not segment]
            segments = others if segment is None else [segment, *others]
            # The first is exempt from the disk budget, and on disk before `strict` stops the run.
            saved = evidence.save(context, finding, origin, segments, self._most_bytes, not self._events)
            finding.facts["artifact"] = saved
        context.report(finding, CHECK)
        if not handled:
            self._count_event(context)

    def _count_event(self, context: Context) -> None:
        self._bad_step, self._events = context.run.step, self._events + 1
        self._sleep_if_done(context)

    def _sleep_if_done(self, context: Context) -> None:
        if self._events >= max(self._most_events, 1):
            self._end_step(carry=False)
            context.sleep()


def _may_be_received(origin: Origin, segment: Segment | None) -> bool:
    kept = origin.taint.kept if origin.taint is not None else None
    gathered = kept is not None and kept.module is None and segment is not None and segment.communicates
    return gathered or origin.cause is Cause.UNTRACED


def _is_loss_scaling(origin: Origin) -> bool:
    """Whether the loss overflowed only as GradScaler multiplied it."""
    if origin.cause is not Cause.OVERFLOW or origin.taint is None:
        return False
    birth = origin.taint.birth
    site = birth.place.site
    return site is not None and (site.module, site.operator, birth.output.numel) == (LOSS_CODE, "mul", 1)
