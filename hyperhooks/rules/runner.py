"""Runs the rules on what the recorders hand in, and turns what they yield into findings and checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hyperhooks.events import BackwardEnd, Hook, RunEnd, Wake
from hyperhooks.findings import Finding, TrainingFault
from hyperhooks.rules.rule import Blind, Found, Rule, Skip, Wait
from hyperhooks.rules.schedule import Schedule
from hyperhooks.trace import LoopLog, Optimizer, Trace

if TYPE_CHECKING:
    from hyperhooks.collector.context import Context

PASSED_OVER = "the script made many short-lived models or optimizers, and only some of them were checked"
_CHANGES = frozenset({"start", "model", "optimizer", "unfreeze"})
_MOST_TRACES = 24
_PATIENCE_IN_STEPS, _PATIENCE_IN_PASSES = 32, 2048
_LATE_CONFIRM, _LATE_CONFIRM_AT_END = 8, 3
"""Spot audits look hundreds of times in a long run, so one odd batch must not raise an alarm."""


@dataclass
class _Case:
    """One rule's open question about one optimizer or model, or about the run."""

    arguments: dict[str, Any]
    waits: list[Wait] = field(default_factory=list)
    unconfirmed: dict[object, tuple[int, Found]] = field(default_factory=dict)
    last_step: float = 0
    last_pass: float = 0


class Runner(Hook):
    """List it after its recorders."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = list(rules)
        self.checks = self.checks_of(*(rule.subject for rule in rules))
        self.schedule = Schedule()
        self.log = LoopLog()
        self.traces: list[Trace] = []
        """Those of the latest audit."""
        self._cases: dict[tuple[Rule, object], _Case] = {}
        self._given_up: set[tuple[Rule, object, str]] = set()
        self._passed: set[Rule] = set()
        self._alarmed: set[Rule] = set()
        self._reported: set[object] = set()

    def checks_of(self, *subjects: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rule.check for rule in self.rules if rule.subject in subjects))

    def on_wake(self, event: Wake, context: Context) -> None:
        run, was_open = context.run, self.schedule.plan.passes and not self.schedule.is_spot_audit
        self.log.has_evaluated |= "evaluation" in event.reasons
        if event.routine:
            for check in self.checks_of("pass", "update", "model", "loop"):
                context.withdraw(PASSED_OVER, check)
        elif event.reasons & _CHANGES or not self.traces:
            self.traces = self.traces if was_open else []
            self._given_up, self._passed, self._alarmed = set(), set(), set()
            self.schedule.start_audit(run.steps, run.backwards)
        else:
            self.start_spot_audit(context)
        self.replan(context)

    def start_spot_audit(self, context: Context, passes: int = 1) -> None:
        if not self.schedule.plan.passes:
            self.traces, self._passed = [], set()
        self.schedule.start_spot_audit(context.run.backwards, passes)
        self.replan(context)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        run, schedule = context.run, self.schedule
        if schedule.plan.models or self._cases or schedule.is_spot_due(run.backwards):
            schedule.count_pass(run.backwards + 1)
            for (rule, about), case in list(self._cases.items()):
                if run.steps >= case.last_step or run.backwards >= case.last_pass:
                    self._conclude(rule, about, context)
            if schedule.is_spot_due(run.backwards):
                self.start_spot_audit(context)
            self.replan(context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        for rule, about in list(self._cases):
            self._conclude(rule, about, context)

    def replan(self, context: Context) -> None:
        waits = [wait for case in self._cases.values() for wait in case.waits]
        waits += [
            Wait("", norms=rule.needs == "norms")
            for (rule, _), case in self._cases.items()
            if case.unconfirmed
        ]
        wants_passes = any(rule.subject == "pass" for rule, _ in self._cases)
        self.schedule.update_plan(waits, wants_passes, context.run.steps, context.run.backwards)

    @property
    def has_open_cases(self) -> bool:
        return bool(self._cases)

    def judge_last_update(self, optimizer: Optimizer, context: Context) -> None:
        """The run has ended. A rule that is still counting has had this update already."""
        for rule in [rule for rule in self.rules if rule.subject == "update"]:
            if (rule, optimizer) not in self._cases:
                self._judge(rule, optimizer, {"update": optimizer.updates[-1]}, context)

    def judge_pass(self, trace: Trace, context: Context) -> None:
        self.traces = [*self.traces[1 - _MOST_TRACES :], trace]
        self.judge("pass", None, context, trace=trace)

    def judge(
        self, subject: str, about: object, context: Context, only_open: bool = False, **record: Any
    ) -> bool:
        """Run the rules of this subject. `about` is what their open questions belong to, such as an optimizer.

        True if that gave a new finding.
        """
        reported = len(self._reported)
        for rule in [rule for rule in self.rules if rule.subject == subject]:
            if (rule, about) in self._cases or not (
                only_open or (subject == "pass" and rule in self._alarmed)
            ):
                self._judge(rule, about, record, context)
        return len(self._reported) > reported

    def _judge(self, rule: Rule, about: object, record: dict[str, Any], context: Context) -> None:
        trace, update = record.get("trace"), record.get("update")
        if rule.needs in ("gradients", "norms") and self.log.hidden_gradients:
            return context.blind(self.log.hidden_gradients, rule.check)
        if (rule.needs == "ops" and trace and not trace.traced) or (
            rule.needs == "norms" and update and update.before is None
        ):
            return
        earlier = self._cases.pop((rule, about), _Case({}))
        case = _Case(record, last_step=earlier.last_step, last_pass=earlier.last_pass)
        for item in self._run(rule, record, self.log.ended, context):
            if isinstance(item, Found):
                self._count(rule, item, earlier, case, context)
            elif self.log.ended or (rule, about, item.reason) in self._given_up:
                context.blind(item.reason, rule.check)
            elif not (item.trace and rule.subject == "pass" and rule in self._passed):
                case.waits.append(item)
        if case.waits or case.unconfirmed:
            if not earlier.arguments or _reasons(case) - _reasons(earlier):
                self._set_deadline(rule, case, context)
            self._cases[rule, about] = case

    def _set_deadline(self, rule: Rule, case: _Case, context: Context) -> None:
        case.last_step = context.run.steps + _PATIENCE_IN_STEPS
        case.last_pass = context.run.backwards + (
            _MOST_TRACES if rule.subject == "pass" else _PATIENCE_IN_PASSES
        )
        if any(wait.patient for wait in case.waits):
            case.last_step = case.last_pass = math.inf

    def _run(self, rule: Rule, record: dict[str, Any], final: bool, context: Context) -> list[Found | Wait]:
        """Settles the rule's check as far as that can be done now, and returns what is still open."""
        traces = [trace for trace in self.traces if trace.traced or rule.needs != "ops"]
        known = {
            "traces": traces,
            "trace": traces[-1] if traces else Trace(),
            "log": self.log,
            "final": final,
            **record,
        }
        try:
            items = rule(*(known[name] for name in rule.arguments))
            if wrong := [item for item in items if not isinstance(item, (Found, Skip, Blind, Wait))]:
                raise TypeError(
                    f"it yields a {type(wrong[0]).__name__}, and not found(…), Skip, Blind or Wait"
                )
        except TrainingFault:
            raise
        except Exception as error:
            self.rules.remove(rule)
            self._cases = {key: case for key, case in self._cases.items() if key[0] is not rule}
            context.give_up(f"the rule {rule.code}", error, rule.check)
            return []
        for item in items:
            if isinstance(item, (Skip, Blind)):
                (context.skip if isinstance(item, Skip) else context.blind)(item.reason, rule.check)
        if all(isinstance(item, Found) and not item.finding.is_alarm for item in items):
            if rule.needs == "ops" and known["trace"].hidden:
                context.blind(known["trace"].hidden, rule.check)
            else:
                context.passed(rule.check)
                self._passed.add(rule)
        return [item for item in items if isinstance(item, (Found, Wait))]

    def _count(self, rule: Rule, item: Found, earlier: _Case, case: _Case, context: Context) -> None:
        finding = item.finding
        if self.schedule.is_spot_audit and rule.subject == "pass":
            if not finding.is_alarm:
                return
            item = Found(finding, max(item.confirm, _LATE_CONFIRM), _LATE_CONFIRM_AT_END)
        key = (*_identity(finding), finding.remediation)
        count = earlier.unconfirmed.get(key, (0,))[0] + 1
        if count >= item.confirm or _identity(finding) in self._reported:
            self._report(rule, finding, context)
        else:
            case.unconfirmed[key] = count, item

    def _conclude(self, rule: Rule, about: object, context: Context) -> None:
        """No more evidence will come for this case."""
        if (case := self._cases.pop((rule, about), None)) is None:
            return
        self._given_up.update((rule, about, reason) for reason in _reasons(case))
        for count, item in case.unconfirmed.values():
            if count >= (item.confirm_at_end or item.confirm):
                self._report(rule, item.finding, context)
            else:
                context.blind(
                    f"the run was too short to confirm what looked like {item.finding.code}", rule.check
                )
        is_late = self.schedule.is_spot_audit and rule.subject == "pass"
        for last in self._run(rule, case.arguments, True, context) if case.waits and not is_late else ():
            if isinstance(last, Wait):
                context.blind(last.reason, rule.check)
            elif last.confirm == 1:
                self._report(rule, last.finding, context)

    def _report(self, rule: Rule, finding: Finding, context: Context) -> None:
        if _identity(finding) not in self._reported:
            self._reported.add(_identity(finding))
            context.report(finding, finding.code if finding.code in self.checks else rule.check)
        if finding.is_alarm:
            self._alarmed.add(rule)


def _identity(finding: Finding) -> tuple[object, ...]:
    return finding.code, finding.severity, finding.owner_fqn, finding.facts.get("root")


def _reasons(case: _Case) -> set[str]:
    return {wait.reason for wait in case.waits}
