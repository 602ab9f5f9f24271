"""Finds an optimizer that is fed gradients and never steps."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from hyperhooks._torch.tensors import version_of
from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, BackwardStart, Hook, Param, RunEnd, RunState
from hyperhooks.events.ending import ending_error, is_failure
from hyperhooks.events.optimizers import held_by
from hyperhooks.events.run import OptimizerFacts
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.optimizer.call_site import may_read_gradients
from hyperhooks.hooks.audit.optimizer.holdings import gradient_of, name_of, parameters_among
from hyperhooks.hooks.audit.parts import about, describe
from hyperhooks.hooks.audit.weights import Checksums
from hyperhooks.sampling import spread
from hyperhooks.tensors.unwrap import local

MISSING_STEP = Code(
    "missing-optimizer-step",
    Severity.ERROR,
    "these weights stay as they are, however long the run lasts.",
    explains=("no-gradient", "zero-gradient"),
)
_PASSES_AT_END, _CLEARED_PASSES_AT_END = 8, 4
_CLEARED_PASSES_ALONE = 32
"""Enough where nothing else learns, and the script has no use for the gradients."""
_MOST_PASSES = 1024
"""Beyond any usual accumulation, or wait for a critic's turn."""


@dataclass(eq=False)
class _Idle:
    """It keeps words rather than objects, which may be gone by the end of the run."""

    facts: OptimizerFacts
    parameters: list[Param]
    weights: Checksums
    first_step: int
    passes: int = 0
    cleared: int = 0
    versions: list[int | None] = field(default_factory=list)
    finding: Finding | None = None

    def read_versions(self) -> list[int | None]:
        gradients = (param.gradient for param in spread(self.parameters, 4))
        return [None if gradient is None else version_of(local(gradient)) for gradient in gradients]


def _ended_by_exception() -> bool:
    # In a notebook too, an error may have come between backward and the step.
    return is_failure(ending_error() or getattr(sys, "last_value", None))


class StepCheck(Hook):
    checks = (MISSING_STEP.slug,)

    def __init__(self) -> None:
        self._idle: list[_Idle] = []
        self._by_optimizer: WeakKeyDictionary[Optimizer, _Idle | None] = WeakKeyDictionary()
        """None for one that is settled."""
        self._tries: WeakKeyDictionary[Optimizer, int] = WeakKeyDictionary()

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        # Of the optimizers that are gone, only those that may yet be reported are kept.
        alive = set(self._by_optimizer.values())
        for idle in [idle for idle in self._idle if idle not in alive]:
            if idle.facts.updates or idle.finding is None:
                self._conclude(idle, context)
                self._idle.remove(idle)
        for idle in self._idle:
            idle.versions = idle.read_versions()

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        run = context.run
        unsettled = False
        for optimizer, facts in list(run.optimizers.items()):
            if optimizer not in self._by_optimizer:
                if facts.updates:
                    context.passed()
                    self._by_optimizer[optimizer] = None
                else:
                    self._meet(optimizer, facts, run)
            idle = self._by_optimizer.get(optimizer)
            if idle is not None:
                self._count(optimizer, idle, context)
            unsettled |= self._by_optimizer.get(optimizer, True) is not None
        if not unsettled:
            context.sleep()

    def _meet(self, optimizer: Optimizer, facts: OptimizerFacts, run: RunState) -> None:
        # One that has no gradients yet is looked at only now and then.
        tries = self._tries[optimizer] = self._tries.get(optimizer, 0) + 1
        if tries > 16 and tries % 16:
            return
        fed = [tensor for tensor in held_by(optimizer) if gradient_of(tensor) is not None]
        if parameters := parameters_among(fed, run) if fed else None:
            idle = self._by_optimizer[optimizer] = _Idle(facts, parameters, Checksums(parameters), run.step)
            self._idle.append(idle)

    def _count(self, optimizer: Optimizer, idle: _Idle, context: Context) -> None:
        run = context.run
        is_fed = idle.read_versions() != idle.versions
        idle.passes += is_fed
        idle.cleared += is_fed and all(version is None for version in idle.versions)
        due = is_fed and idle.passes.bit_count() == 1 and idle.passes >= _CLEARED_PASSES_AT_END
        if idle.facts.updates or (due and (idle.weights.moved() or _others_step(idle, run))):
            context.passed()
        elif not due:
            return
        else:
            idle.finding = self._describe(optimizer, idle, run)
            alone = not run.steps and idle.cleared >= _CLEARED_PASSES_ALONE and not may_read_gradients()
            if not (alone or (idle.passes >= _MOST_PASSES and not _is_accumulating(idle, run))):
                return
            self._report(idle, Severity.ERROR if alone else Severity.WARNING, context)
        self._by_optimizer[optimizer] = None
        self._idle.remove(idle)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        for idle in self._idle:
            self._conclude(idle, context)

    def _conclude(self, idle: _Idle, context: Context) -> None:
        run = context.run
        enough = idle.passes >= _PASSES_AT_END or idle.cleared >= _CLEARED_PASSES_AT_END
        if idle.facts.updates or idle.weights.moved() or _others_step(idle, run):
            context.passed()
        elif not enough or _ended_by_exception():
            context.skip(f"an optimizer had only {idle.passes} backward passes, too few for a step to be due")
        else:
            is_sure = not run.steps and not _is_accumulating(idle, run)
            self._report(idle, Severity.ERROR if is_sure else Severity.WARNING, context)

    def _describe(self, optimizer: Optimizer, idle: _Idle, run: RunState) -> Finding:
        return MISSING_STEP.finding(
            f"{name_of(optimizer, run)} never stepped, and {describe(idle.parameters)} never changed",
            step=idle.first_step,
            phase="update",
            remediation="call its step() after backward(). If that is under a condition, see that it is met.",
            **about(idle.parameters, source=idle.facts.source),
        )

    def _report(self, idle: _Idle, severity: Severity, context: Context) -> None:
        assert idle.finding is not None
        message = f"{idle.finding.message}, in {idle.passes:,} backward passes with gradients."
        context.report(replace(idle.finding, message=message, severity=severity))


def _is_accumulating(idle: _Idle, run: RunState) -> bool:
    return run.trainer is not None and idle.passes < (run.trainer.accumulation or 0)


def _others_step(idle: _Idle, run: RunState) -> bool:
    """Whether another optimizer trains these parameters, if only at a rate of zero so far."""
    stepping = [optimizer for optimizer, facts in list(run.optimizers.items()) if facts.updates]
    trained = {id(tensor) for optimizer in stepping for tensor in held_by(optimizer)}
    return any(id(param.tensor) in trained for param in idle.parameters)
