"""Takes a bad micro-batch from its origin to its finding, and decides when its code may run again."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import replace
from typing import Any

from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.events import GradientNorms, RunState
from hyperhooks.findings import Finding
from hyperhooks.hooks.nan import wording
from hyperhooks.hooks.nan.causes import Case, Cause, Fate, Origin
from hyperhooks.hooks.nan.entries import Segment
from hyperhooks.hooks.nan.evidence import Evidence
from hyperhooks.hooks.nan.follow_up import FollowUp
from hyperhooks.hooks.nan.player import why_unplayable
from hyperhooks.hooks.nan.search import Search
from hyperhooks.hooks.nan.skips import Skips, scale_may_be_too_high, uses_float16
from hyperhooks.hooks.nan.updates import Ruin, Updates
from hyperhooks.hooks.nan.weights import copy_weights

CHECK = "nan-origin"
_NORMS_KEPT = 20
_MOST_SURVIVALS = 8
"""Each look costs some steps' time, and a loop may survive a NaN on every step."""


class Cases:
    def __init__(self, search: Search, updates: Updates, evidence: Evidence) -> None:
        self._search, self._updates, self._evidence = search, updates, evidence
        self.follow_up = FollowUp()
        self.history: deque[tuple[int, float]] = deque(maxlen=_NORMS_KEPT)
        self.loop_skips = False
        self._open: Case | None = None
        self._lost_step: int | None = None
        self._looks_left = dict.fromkeys(Fate, _MOST_SURVIVALS)
        self._skips = Skips()
        self._has_exact_origin = self._has_alarm = False

    @property
    def is_lost(self) -> bool:
        return self._lost_step is not None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def _still_looks(self) -> bool:
        """False once the run has survived so many NaNs in one way that more looks would tell nothing new."""
        return all(self._looks_left.values())

    def see_loss(self, segment: Segment, loss: Tensor, context: Context) -> None:
        if self._search.traces_every_step or self._still_looks:
            self._search.see_loss(segment, loss)
        self._expect_more(context.run)

    def see_gradients(self, segment: Segment, context: Context) -> None:
        norms = segment.norms
        if norms is None or segment.bad_loss or (norms.loss_scale is not None and uses_float16(segment)):
            return
        if self._still_looks:
            self._search.see_gradients(segment, context.run)
        self._expect_more(context.run)

    def _expect_more(self, run: RunState) -> int:
        """How many steps are taped from here. The very next batch may be bad too."""
        if self._search.traces_every_step or self._has_exact_origin or not self._still_looks:
            return 0
        if why_unplayable(run):
            if not _has_compiled_code(run):
                return 0  # with compiled blocks, it is these that are read from now on
        elif all("" in root.compiled for root in run.roots):
            return 0  # every step is on the tape already
        return self.follow_up.start(run.step)

    def examine(
        self,
        segment: Segment | None,
        norms: GradientNorms | None,
        fate: Fate,
        context: Context,
        unsafe: str = "",
    ) -> None:
        """Find its origin, and report it once its fate is known. `unsafe` says why nothing may be played."""
        run = context.run
        loss = segment.loss if segment is not None else norms.loss if norms is not None else None
        if self._lost_step == run.step or (self._open is not None and fate is Fate.OPEN):
            return
        self.loop_skips |= fate is Fate.DROPPED
        if self._open is not None and segment is not None and self._open.segment is segment:
            self.settle(fate, context)
            return
        if fate.is_survived and not self._is_worth_a_look(segment, norms, loss, fate, run):
            return
        origin = self._search.without_harm(segment, context, unsafe)
        was_traced = self._search.traces_every_step and not _has_compiled_code(run)
        may_rerun = not (unsafe or was_traced or origin.in_compiled_code)
        case = Case(run.step, segment, norms, loss, origin, may_rerun)
        if fate is not Fate.OPEN:
            return self._close(case, fate, context)
        if context.would_stop(self._finding(case, Fate.LOST, context)):
            return self._close(case, Fate.LOST, context)
        # The optimizer may yet skip these gradients. If it does not, a rerun needs the weights of now.
        self._open = case
        if case.may_rerun and not case.origin.is_exact:
            weights = copy_weights(run) if not why_unplayable(run) else {}
            case.earlier_weights, case.may_rerun = weights or {}, weights is not None

    def _is_worth_a_look(
        self,
        segment: Segment | None,
        norms: GradientNorms | None,
        loss: float | None,
        fate: Fate,
        run: RunState,
    ) -> bool:
        if self.is_lost or self._looks_left[fate] <= 0 or (segment is not None and segment.examined):
            return False
        if segment is not None:
            segment.examined = True
        if fate is Fate.SKIPPED and math.isfinite(loss or 0.0) and norms is not None and segment is not None:
            if self._skips.has_named_bad_gradients:
                return False
            if scale_may_be_too_high(segment, norms):
                # A scaler starts too high on purpose, so its first skips mean nothing.
                has_trained = any(math.isfinite(norm) for _, norm in self.history)
                if not (has_trained and self.follow_up.after_overflow(run.step)):
                    return False
                return self._search.traces_every_step or any(entry.inside for entry in segment.entries)
        self._looks_left[fate] -= 1
        if not self._looks_left[fate]:
            self.follow_up.stop()
        return True

    def settle(self, fate: Fate, context: Context) -> bool:
        """Close the case that waits for an update. False if there is none."""
        case, self._open = self._open, None
        if case is not None:
            if fate.is_survived and self._looks_left[Fate.OPEN]:
                self._looks_left[Fate.OPEN] -= 1
            self._close(case, fate, context)
        return case is not None

    def _close(self, case: Case, fate: Fate, context: Context) -> None:
        run = context.run
        if case.segment is not None and case.may_rerun and not case.origin.is_exact:
            ends = run.exiting or context.would_stop(self._finding(case, fate, context))
            if fate is Fate.LOST or ends:
                case.origin = self._search.by_rerun(case.segment, case.origin, case.earlier_weights, context)
        has_bad_weight = case.origin.cause is Cause.WEIGHT and not case.origin.is_guess
        if has_bad_weight and not self.is_lost and self._updates.last_step is not None:
            if not case.earlier_weights and (ruin := self._updates.in_hindsight(run)):
                return self.report_ruin(ruin, context)
            case.origin = replace(case.origin, detail=wording.WRITTEN_BY_OTHER_CODE)
        if run.world_size > 1 and _may_be_received(case.origin, case.segment):
            case.origin = Origin(Cause.UNKNOWN, detail="the value may have come from another rank")
        if run.world_size > 1 and not case.bad_loss and case.origin.cause is Cause.UNKNOWN:
            context.blind("the gradients may have gone bad on another rank")
            self._expect_more(run)
        elif fate is not Fate.SKIPPED or self._skips.is_news(case):
            self._report(case, fate, context)
        if not fate.is_survived or case.origin.cause is Cause.WEIGHT:
            self._lose(case.step, context)

    def _latest_norms(self) -> list[dict[str, float]]:
        return [{"step": step, "norm": norm} for step, norm in self.history]

    def _finding(self, case: Case, fate: Fate, context: Context, taped_steps: int = 0) -> Finding:
        run, origin = context.run, case.origin
        facts: dict[str, Any] = {
            "loss": case.loss,
            "micro": case.segment.micro if case.segment else run.micro,
            "gradient_norms": self._latest_norms(),
        }
        if origin.taint is None and not case.bad_loss and case.norms is not None:
            bad = [param.name for param, norm in case.norms.by_parameter.items() if not math.isfinite(norm)]
            facts["nearest_parameter"] = bad[-1] if bad else None
        finding = replace(wording.finding_for(origin, case.bad_loss, facts), step=case.step)
        if origin.cause is Cause.UNKNOWN:
            advice = wording.how_to_see_more(self._search.traces_every_step, _has_compiled_code(run))
            finding = replace(finding, remediation=advice)
        if not fate.is_survived:
            return finding
        is_alarm = self._skips.is_alarm(case) if fate is Fate.SKIPPED else fate is not Fate.DROPPED
        return wording.as_survived(finding, fate, is_alarm, origin.is_guess, taped_steps)

    def _report(self, case: Case, fate: Fate, context: Context) -> None:
        origin = case.origin
        taped_steps = self._expect_more(context.run) if fate.is_survived and origin.is_guess else 0
        finding = self._finding(case, fate, context, taped_steps)
        may_grow = fate is Fate.SKIPPED and case.bad_loss and not finding.is_alarm
        self._skips.forward_overflows += may_grow
        if fate.is_survived and origin.is_guess:
            if self._has_exact_origin and (self._has_alarm or not finding.is_alarm):
                return
        elif not may_grow:
            self._has_exact_origin = True
            self.follow_up.stop()
        self._has_alarm |= finding.is_alarm
        if origin.is_guess:
            context.withdraw(f"the origin of a NaN was out of sight at step {case.step}")
        others = [other for other in self._search.tape.segments if other is not case.segment]
        segments = others if case.segment is None else [case.segment, *others]
        context.report(self._evidence.keep(finding, origin, segments, context), CHECK)

    def report_ruin(self, ruin: Ruin | None, context: Context) -> None:
        if ruin is not None:
            facts = {**ruin.facts, "gradient_norms": self._latest_norms()}
            finding = wording.finding_for(ruin.origin, False, facts)
            segments = self._search.tape.segments
            context.report(
                self._evidence.keep(replace(finding, step=ruin.step), ruin.origin, segments, context), CHECK
            )
            self._lose(context.run.step, context)

    def _lose(self, step: int, context: Context) -> None:
        self._lost_step = step
        self.follow_up.stop()
        self.sleep_if_done(context)

    def sleep_if_done(self, context: Context) -> None:
        if self.is_lost and not self._evidence.wants_values:
            self._search.end_step(carry=False)
            context.sleep()


def _has_compiled_code(run: RunState) -> bool:
    return any(root.compiled for root in run.roots)


def _may_be_received(origin: Origin, segment: Segment | None) -> bool:
    """Whether the bad value may have come from another rank."""
    kept = origin.taint.kept if origin.taint is not None else None
    gathered = kept is not None and kept.module is None and segment is not None and segment.communicates
    return gathered or origin.cause is Cause.UNTRACED
