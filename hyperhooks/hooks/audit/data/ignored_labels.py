"""Does any label count?"""

from __future__ import annotations

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, BackwardStart
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.record import Pass, Place
from hyperhooks.hooks.audit.data.evidence.targets import IGNORED, Targets, target_name
from hyperhooks.hooks.audit.data.evidence.values import integers
from hyperhooks.hooks.audit.data.evidence.watch import FIRST_PASSES, PassCheck, Watch

ALL_IGNORED = Code(
    "all-labels-ignored",
    Severity.ERROR,
    "the loss is 0 or NaN, and nothing is learnt.",
    explains=(
        "zero-gradient",
        "no-gradient",
        "nonfinite-loss",
        "nonfinite-gradient",
        "nan-in-forward",
        "nan-in-backward",
    ),
)
_STEPS = 3


def _labels(seen: Pass) -> np.ndarray | None:
    for call in seen.calls:
        for name in ("labels", "targets"):
            if (found := call.grids.get(name, integers(call.fields.get(name)))) is not None:
                return found
    return None


class IgnoredLabels(PassCheck):
    checks = ("labels-counted",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._settled = False
        self._passes = 0
        self._loss_is_finite = True
        self._last: tuple[str, Place, str, bool] | None = None

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        if not self._settled and event.loss is not None:
            self._loss_is_finite = not context.measure(event.loss).nan

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        if self._settled:
            return
        labels = _labels(seen)
        blank = labels is not None and bool((labels == IGNORED).all())
        if not seen.targets and labels is None:
            context.skip("no classification loss and no labels were seen")
        elif any(targets.counted.any() for targets in seen.targets) or not (seen.targets or blank):
            self._settled = True
            context.passed()
        elif any(targets.weighted_out for targets in seen.targets) and not self._zero_mask(seen):
            context.skip("every label's loss had a weight of zero, as it has with rewards that are all equal")
        else:
            self._passes += 1
            idle = not (event.norms.readable and event.norms.total > 0)
            self._note(seen, blank or idle)
            late = event.step - context.run.first_step >= _STEPS - 1 and self._passes >= _STEPS
            # A NaN loss is reported at once by the guard, so its cause cannot wait.
            if late or self._passes >= FIRST_PASSES or not self._loss_is_finite:
                self._report(context)

    def conclude(self, context: Context) -> None:
        if not self._settled and self._passes >= _STEPS:
            self._report(context)
        elif not self._settled and self._passes:
            context.blind("no label counted, but there were too few batches to tell")

    def _zero_mask(self, seen: Pass) -> str | None:
        grids = {
            **self.watch.feed.grids,
            **{name: values for call in seen.calls for name, values in call.grids.items()},
        }
        return next((name for name, values in grids.items() if "type" not in name and not values.any()), None)

    def _note(self, seen: Pass, sure: bool) -> None:
        if not seen.targets:
            self._last = ("labels", Place(seen.source), f"equals the ignore index, {IGNORED}", sure)
            return
        targets = seen.targets[0]
        self._last = (target_name(seen, targets), targets.place, self._reason(seen, targets), sure)

    def _reason(self, seen: Pass, targets: Targets) -> str:
        if targets.weighted_out:
            return f"has a weight of zero, as {self._zero_mask(seen)} is all zero"
        if not targets.values.size:
            return "is filtered out before the loss"
        return f"equals the ignore index, {targets.ignore_index}"

    def _report(self, context: Context) -> None:
        assert self._last is not None
        name, place, reason, sure = self._last
        self._settled = True
        batches = f"In each of the first {self._passes} batches" if self._passes > 1 else "In the first batch"
        message = f"{batches}, every one of the labels {reason}.\nThey reach {place.as_loss()}."
        if not sure:
            context.skip("no label counted, but the model learns from another term of the loss")
        finding = ALL_IGNORED.finding(
            message if sure else f"{message}\nThe model learns from other terms of the loss.",
            severity=Severity.ERROR if sure else Severity.INFO,
            phase="data",
            owner_fqn=name,
            facts={"batches": self._passes, "source": place.source},
            remediation="see whether truncation cuts the answers off, or their template is never found.",
        )
        context.report(finding)
