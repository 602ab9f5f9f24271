"""Finds a learning rate that stays at zero."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from hyperhooks.collector.context import Context
from hyperhooks.events import AfterUpdate, BeforeUpdate, Hook, RunEnd, RunState
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.optimizer.holdings import (
    gradient_of,
    name_of,
    parameters_among,
    rate_of,
    source_of,
)
from hyperhooks.hooks.audit.parts import about, describe
from hyperhooks.hooks.audit.weights import Checksums

RATE_STUCK = Code(
    "lr-stuck-at-zero",
    Severity.ERROR,
    "steps run, but they change nothing.",
    explains=("zero-gradient", "update-rounds-away"),
)
_UPDATES_AT_END = 6
_UPDATES_TO_PROVE = 10
_UPDATES_OF_A_PART = 2000
"""How long a part may wait at zero while the rest learns, before that is worth a word."""


@dataclass(eq=False)
class _Streak:
    """Updates in a row in which the same groups of an optimizer had a rate of zero."""

    groups: list[int]
    whole: bool
    first_step: int
    from_start: bool
    updates: int = 0
    others_learn: bool = False
    weights: Checksums | None = None
    finding: Finding | None = None


@dataclass
class _History:
    streak: _Streak | None = None
    before: list[int] = field(default_factory=list)
    updates: int = 0


def _zero_groups(optimizer: Optimizer) -> list[int]:
    groups = optimizer.param_groups
    return [
        index
        for index, group in enumerate(groups)
        if type(rate := group.get("lr")) is not float or not rate
        if rate_of(group) == 0 and group["params"]
    ]


class RateCheck(Hook):
    checks = (RATE_STUCK.slug,)

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Optimizer, _History] = WeakKeyDictionary()
        self._open: list[_Streak] = []

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        if (history := self._histories.get(event.optimizer)) is None:
            history = self._histories[event.optimizer] = _History()
        history.before = _zero_groups(event.optimizer)

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        optimizer = event.optimizer
        if optimizer is None or (history := self._histories.get(optimizer)) is None:
            return
        # An optimizer may set its own rate inside `step`.
        groups = history.before and [index for index in _zero_groups(optimizer) if index in history.before]
        history.updates += 1
        if history.streak is not None and history.streak.groups != groups:
            self._close(history.streak)
            history.streak = None
        whole = len(groups) == sum(bool(group["params"]) for group in optimizer.param_groups)
        if not whole:
            for streak in self._open:
                streak.others_learn = True
            if history.updates <= _UPDATES_TO_PROVE:
                _decide_healthy(optimizer, context)
        if groups and history.streak is None:
            history.streak = _Streak(groups, whole, event.step, history.updates == 1, others_learn=not whole)
            self._open.append(history.streak)
        if history.streak in self._open:
            self._extend(history.streak, optimizer, context)

    def _close(self, streak: _Streak) -> None:
        self._open = [other for other in self._open if other is not streak]

    def _extend(self, streak: _Streak, optimizer: Optimizer, context: Context) -> None:
        streak.updates += 1
        if streak.updates == _UPDATES_AT_END:
            _gather_evidence(streak, optimizer, context.run)
        if streak.updates == (_UPDATES_OF_A_PART if streak.others_learn else _UPDATES_TO_PROVE):
            self._close(streak)
            _report(streak, Severity.INFO if streak.others_learn else Severity.ERROR, context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        for streak in self._open:
            if streak.finding is None:
                context.blind(
                    "the rate was still zero when the run ended, as in the first steps of a warm-up"
                )
            # A group that is given no rate, or is wound down early, is a way to freeze it.
            never_started = (
                streak.from_start
                and streak.finding is not None
                and (streak.whole or streak.finding.facts["scheduled_rate"])
            )
            _report(
                streak,
                Severity.WARNING if never_started or not streak.others_learn else Severity.INFO,
                context,
            )


def _decide_healthy(optimizer: Optimizer, context: Context) -> None:
    if any(rate_of(group) for group in optimizer.param_groups):
        context.passed()
    else:
        context.blind("the optimizer has no rate, or keeps it on the device")


def _gather_evidence(streak: _Streak, optimizer: Optimizer, run: RunState) -> None:
    groups = [optimizer.param_groups[index] for index in streak.groups]
    fed = [tensor for group in groups for tensor in group["params"] if gradient_of(tensor) is not None]
    parameters = parameters_among(fed, run)
    if not fed:
        return
    scheduled = max(rate_of(group, "initial_lr") or 0 for group in groups)
    if not streak.from_start:
        fix = (
            "the schedule has run out. Give it the true number of steps, and step it as often as it expects."
        )
    elif scheduled:
        fix = f"a scheduler holds it at 0 times {scheduled:g}. Step the scheduler after every update."
    else:
        fix = "give the optimizer a rate above zero: a scheduler only multiplies it."
    streak.weights = Checksums(parameters)
    streak.finding = RATE_STUCK.finding(
        f"{name_of(optimizer, run)} had a learning rate (lr) of exactly 0 for "
        f"{describe(parameters) if parameters else 'its tensors'}",
        step=streak.first_step,
        phase="update",
        remediation=fix,
        **about(parameters, source=source_of(optimizer, run), groups=streak.groups, scheduled_rate=scheduled),
    )


def _report(streak: _Streak, severity: Severity, context: Context) -> None:
    if streak.finding is None or streak.weights is None:
        return
    if streak.weights.moved():
        context.skip("the weights move at a rate of zero, so the optimizer has a rate of its own")
        return
    message = f"{streak.finding.message}, in {streak.updates:,} updates in a row that had gradients."
    context.report(replace(streak.finding, message=message, severity=severity))
