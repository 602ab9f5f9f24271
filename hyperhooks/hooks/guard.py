"""The cheap check of every step: are the loss and the gradients finite?"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from hyperhooks.collector.context import Context
from hyperhooks.events import (
    AfterUpdate,
    BackwardStart,
    BeforeUpdate,
    FinalGradients,
    GradientNorms,
    Hook,
    Param,
    RunEnd,
    StepEnd,
    UpdateSkipped,
)
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.naming import common_owner, count_of
from hyperhooks.hooks.nonfinite import bad_among, left_bad_weights
from hyperhooks.names import common_module

LOSS_CHECK, GRADIENT_CHECK = "finite-loss", "finite-gradients"
_MOST_SKIPS_IN_A_ROW = 4
_RUN_TRACED = "run with HYPERHOOKS=nan to name the operator and its line."

BAD_GRADIENT = Code(
    "nonfinite-gradient",
    Severity.ERROR,
    "the update writes NaN into the weights, and nothing is learnt after that.",
    explains=("nonfinite-gradient", "nonfinite-loss"),
)
BAD_LOSS = Code("nonfinite-loss", Severity.ERROR, "a step whose loss is not a number teaches nothing sound.")


def _elsewhere(context: Context) -> Finding:
    return BAD_GRADIENT.finding(
        "NaN or infinity is in the gradients that another rank holds.",
        phase="backward",
        owner_fqn=next((root.name for root in context.run.roots if root.trained), None),
        remediation=_RUN_TRACED,
    )


def _after_unseen_gradients(bad: list[Param]) -> Finding:
    return BAD_GRADIENT.finding(
        f"An update by hand has left NaN in {count_of(bad)}. Its gradients were not seen.",
        phase="backward",
        owner_fqn=common_module(param.name for param in bad) or bad[0].root.name,
        facts={"parameters": [param.name for param in bad[-20:]], "root": bad[0].root.name},
        remediation="check the loss and what `autograd.grad` returns, or lower the learning rate.",
    )


class Guard(Hook):
    checks: tuple[str, ...] = (LOSS_CHECK, GRADIENT_CHECK)

    def __init__(self) -> None:
        self._suspects: list[Param] = []
        self._suspicion: Finding | None = None
        self._awaits_update = False
        """The gradients are bad, and the update is code that may or may not skip them."""
        self._blamed: set[str] = set()
        self._scaled = False
        self._sound: GradientNorms | None = None
        """This step's norms, if they are finite on this rank."""
        self._skipped_in_a_row = 0
        self._bad_loss_step: int | None = None

    def blame(self, check: str) -> None:
        """Let this step's non-finite gradients fail one more check."""
        self._blamed.add(check)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        norms = event.norms
        hidden = next(filter(None, (root.hidden_gradients for root in context.run.roots)), None)
        if not norms.readable:
            context.blind("the tensors are on the meta device or fake, and so have no values")
            return
        self._scaled = norms.loss_scale is not None
        self._sound = norms if norms.finite else None
        if not norms.parameters:
            context.blind(hidden or "no parameter had a gradient", GRADIENT_CHECK)
        elif norms.finite:
            context.passed(GRADIENT_CHECK)
            self._skipped_in_a_row = 0
        elif not (self._awaits_update or (self._scaled and event.optimizer is None)):
            self._suspects = [param for param, norm in norms.by_parameter.items() if not math.isfinite(norm)]
            self._suspicion = self._describe(event)
            if not math.isfinite(norms.loss or 0.0):
                self.blame(LOSS_CHECK)
        if event.optimizer is None:
            self._await_update(context)
        if self._suspicion is None:
            self._check_loss(norms.loss, context)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        if self._suspicion is None:
            return
        # Clipping may have spread the NaN, or the loop may have cleaned it away.
        applied = bool(bad_among([*self._suspects, *event.parameters], gradients=True))
        if applied and not (event.applies_gradients or event.in_backward):
            self._await_update(context)
        else:
            self._settle(context, applied)

    def _await_update(self, context: Context) -> None:
        self._awaits_update = self._suspicion is not None
        if self._suspicion is not None and context.would_stop(self._suspicion):
            self._settle(context, applied=True)

    def _check_other_ranks(self, context: Context, may_wait: bool) -> None:
        """A library's norm tells of the pieces of a gradient that this rank never sees."""
        overall = None if self._sound is None else self._sound.overall
        if overall is not None and (may_wait or overall.at_hand):
            self._sound = None
            if not overall.finite:
                context.report(_elsewhere(context), GRADIENT_CHECK)

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        self._check_other_ranks(context, may_wait=False)
        if event.optimizer is None and not event.micro:  # as after `autograd.grad`
            # An infinity may be there by design, as in a table of forbidden transitions.
            bad = [
                p
                for p in bad_among(event.parameters)
                if p.tensor is not None and context.measure(p.tensor).nan
            ]
            if bad:
                context.report(_after_unseen_gradients(bad), GRADIENT_CHECK)
        if self._awaits_update:
            applied = left_bad_weights(event)
            self._settle(context, applied)
            self._skipped_in_a_row += 1
            if not applied and self._skipped_in_a_row <= _MOST_SKIPS_IN_A_ROW:
                self._bad_loss_step = event.step  # as under a scaler, the bad loss has cost only its batch

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        if self._awaits_update and not bad_among(self._suspects, gradients=True):
            self._settle(context, applied=bool(bad_among(self._suspects)))

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        if not event.scale:  # so it is no overflow, of which a scaler has some by design
            self._report_skip(context)
        self._suspicion, self._sound, self._awaits_update = None, None, False
        self._blamed.clear()

    def _report_skip(self, context: Context) -> None:
        """Every rank reports it, since the bad piece of a sharded gradient may lie on any."""
        finding = self._suspicion or _elsewhere(context)
        why = "the update was skipped, so the weights are sound but this batch teaches nothing."
        facts = {**finding.facts, "survived": True}
        finding = replace(finding, severity=Severity.WARNING, why_unsafe=why, facts=facts, explains=())
        context.report(finding, GRADIENT_CHECK)
        self._bad_loss_step = context.run.step

    def on_step_end(self, event: StepEnd, context: Context) -> None:
        self._check_other_ranks(context, may_wait=True)
        self._settle(context, applied=False)
        self._check_loss(event.loss, context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        # No update came, but a script that stops at a NaN still wants to know where it is.
        if not self._scaled:
            self._settle(context, applied=bool(self._suspicion and bad_among(self._suspects, gradients=True)))

    def _settle(self, context: Context, applied: bool) -> None:
        finding, self._suspicion, self._awaits_update = self._suspicion, None, False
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
        names = [param.name for param in bad[-20:]]
        return BAD_GRADIENT.finding(
            message,
            phase="backward",
            owner_fqn=common_owner([param.name for param in bad]) or bad[0].root.name,
            facts={"parts": dict(parts), "parameters": names, "loss": loss, "root": bad[-1].root.name},
            remediation=_RUN_TRACED,
        )

    def _check_loss(self, loss: float | None, context: Context) -> None:
        if loss is None and context.run.is_pipelined:
            context.skip("only the last stage of a pipeline has a loss", LOSS_CHECK)
        elif loss is None:
            context.blind("no backward pass started from a single number", LOSS_CHECK)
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
