"""The cheap check of every step: are the loss and the gradients finite?"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from hyperhooks.collector.context import Context
from hyperhooks.events import BeforeUpdate, FinalGradients, Hook, Param, RunEnd, StepEnd, UpdateSkipped
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.naming import common_module, count_of
from hyperhooks.tensors.norms import Norms

LOSS_CHECK, GRADIENT_CHECK = "finite-loss", "finite-gradients"

BAD_GRADIENT = Code(
    "nonfinite-gradient",
    Severity.ERROR,
    "the update writes NaN into the weights, and nothing is learnt after that.",
    explains=("nonfinite-gradient", "nonfinite-loss"),
)
BAD_LOSS = Code("nonfinite-loss", Severity.ERROR, "a step whose loss is not a number teaches nothing sound.")


def _still_bad(parameters: list[Param]) -> bool:
    gradients = [gradient for param in parameters if (gradient := param.gradient) is not None]
    return not all(map(math.isfinite, Norms(gradients).result()[0]))


class Guard(Hook):
    checks: tuple[str, ...] = (LOSS_CHECK, GRADIENT_CHECK)

    def __init__(self) -> None:
        self._suspects: list[Param] = []
        self._suspicion: Finding | None = None
        self._blamed: set[str] = set()
        self._scaled = False
        self._bad_loss_step: int | None = None

    def blame(self, check: str) -> None:
        """Let this step's non-finite gradients fail one more check."""
        self._blamed.add(check)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        norms = event.norms
        hidden = next(filter(None, (root.hidden_gradients for root in context.run.roots)), None)
        if not norms.readable:
            context.skip("the tensors are on the meta device or fake, and so have no values")
            return
        self._scaled = norms.loss_scale is not None
        if not norms.parameters:
            context.skip(hidden or "no parameter had a gradient", GRADIENT_CHECK)
        elif norms.finite:
            context.passed(GRADIENT_CHECK)
        elif not (self._scaled and event.optimizer is None):
            self._suspects = [param for param, norm in norms.by_parameter.items() if not math.isfinite(norm)]
            self._suspicion = self._describe(event)
            if not math.isfinite(norms.loss or 0.0):
                self.blame(LOSS_CHECK)
        if event.optimizer is None:
            self._settle(context, applied=True)
        if self._suspicion is None:
            self._check_loss(norms.loss, context)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        if self._suspicion is not None:
            # Clipping may have spread the NaN, or the loop may have cleaned it away.
            self._settle(context, applied=_still_bad([*self._suspects, *event.parameters]))

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        self._suspicion = None
        self._blamed.clear()

    def on_step_end(self, event: StepEnd, context: Context) -> None:
        self._settle(context, applied=False)
        self._check_loss(event.loss, context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        # No update came, but a script that stops at a NaN still wants to know where it is.
        if not self._scaled:
            self._settle(context, applied=_still_bad(self._suspects) if self._suspicion else False)

    def _settle(self, context: Context, applied: bool) -> None:
        finding, self._suspicion = self._suspicion, None
        blamed, self._blamed = self._blamed, set()
        if finding is None:
            return
        if not applied:
            message = f"{finding.message}\nThe loop kept them out of the update."
            finding = replace(finding, severity=Severity.INFO, message=message, why_unsafe="", explains=())
        for check in (GRADIENT_CHECK, *blamed):
            context.report(finding, check)

    def _describe(self, event: FinalGradients) -> Finding:
        bad, loss = self._suspects, event.norms.loss
        parts = Counter(param.part for param in bad)
        listed = ", ".join(f"{part} ({count})" for part, count in parts.most_common(6))
        share = f"{len(bad):,} of {count_of(event.norms.parameters)}"
        message = f"NaN or infinity is in the gradients of {share}: {listed}."
        if loss is not None and not math.isfinite(loss):
            message += f"\nThe loss is {loss}, so the cause is in the forward pass."
        elif len(bad) > 1:
            message += f"\nThe last in the model's order, and so the nearest to the cause, is {bad[-1].name}."
        return BAD_GRADIENT.finding(
            message,
            phase="backward",
            owner_fqn=bad[0].name if len(bad) == 1 else common_module(bad) or bad[0].root.name,
            facts={"parts": dict(parts), "parameters": [param.name for param in bad[-20:]], "loss": loss},
            remediation="run with HYPERHOOKS=nan to name the operator and its line.",
        )

    def _check_loss(self, loss: float | None, context: Context) -> None:
        if loss is None:
            context.skip("no backward pass started from a single number", LOSS_CHECK)
        elif math.isfinite(loss):
            context.passed(LOSS_CHECK)
        else:
            # A scaler skips such a step, and of several micro-batches the loop may have dropped the bad one.
            handled = self._scaled or (context.run.micro > 1 and self._bad_loss_step != context.run.step - 1)
            if self._bad_loss_step == context.run.step:
                return
            self._bad_loss_step = context.run.step
            finding = BAD_LOSS.finding(
                f"The loss is {loss}.",
                severity=Severity.INFO if handled else Severity.ERROR,
                phase="forward",
                facts={"loss": loss},
                remediation="look for a batch with no counted label, or run with HYPERHOOKS=nan.",
            )
            context.report(finding, LOSS_CHECK)
