"""Finds a GradScaler that has stopped letting updates through."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from hyperhooks.collector.context import Context
from hyperhooks.events import AfterUpdate, BackwardEnd, GradientNorms, Hook, RunEnd, UpdateSkipped
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.optimizer.holdings import name_of
from hyperhooks.hooks.audit.parts import about, describe

SCALER_SKIPS = Code(
    "scaler-skips-all-steps",
    Severity.ERROR,
    "the weights never move, and nothing else says so.",
    explains=("nonfinite-gradient", "nonfinite-loss", "zero-gradient"),
)
_SKIPS_TO_PROVE = 8
_HOPELESS_SCALE = 2.0**-8
"""A large summed loss can settle a little below 1, but no overflow in float16 survives this."""


@dataclass
class _Streak:
    first_step: int
    first_scale: float
    scale: float
    skips: int = 0
    finding: Finding | None = None


class ScalerCheck(Hook):
    checks = (SCALER_SKIPS.slug,)

    def __init__(self) -> None:
        self._streaks: dict[int, _Streak] = {}
        self._norms: GradientNorms | None = None
        self._decided = False

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._norms = event.norms

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        self._streaks.pop(id(event.optimizer), None)
        if not self._decided and self._norms is not None and self._norms.readable:
            self._decided = True
            if self._norms.loss_scale is None:
                context.skip("the run uses no GradScaler")
            else:
                context.passed()

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        streak = self._streaks.setdefault(id(event.optimizer), _Streak(event.step, event.scale, event.scale))
        streak.skips += 1
        streak.scale = event.scale
        if streak.skips == _SKIPS_TO_PROVE:
            streak.finding = self._describe(event, streak, context)
        if streak.scale < _HOPELESS_SCALE or streak.scale >= streak.first_scale:
            self._report(streak, Severity.ERROR, context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        for streak in self._streaks.values():
            context.blind("the run ended while the loss scale was still settling")
            self._report(streak, Severity.ERROR if streak.scale < 1 else Severity.WARNING, context)

    def _describe(self, event: UpdateSkipped, streak: _Streak, context: Context) -> Finding:
        message = f"GradScaler keeps skipping the step of {name_of(event.optimizer, context.run)}."
        norms = self._norms.by_parameter if self._norms is not None else {}
        bad = [param for param, norm in norms.items() if not math.isfinite(norm)]
        if bad:
            message += f"\nThe gradients of {describe(bad)} are not finite; the last is {bad[-1].name}."
        return SCALER_SKIPS.finding(
            message,
            step=streak.first_step,
            phase="update",
            remediation="compute the operator that overflows in float32 or bfloat16. "
            "Once the scale is under 1, `hyperhooks show` names it in a note.",
            **about(bad),
        )

    def _report(self, streak: _Streak, severity: Severity, context: Context) -> None:
        if (finding := streak.finding) is not None:
            streak.finding = None
            message = (
                f"{finding.message}\nIn {streak.skips} skipped steps in a row, the loss scale went from "
                f"{streak.first_scale:g} to {streak.scale:g}."
            )
            facts = {**finding.facts, "skipped": streak.skips, "scale": streak.scale}
            context.report(replace(finding, message=message, severity=severity, facts=facts))
