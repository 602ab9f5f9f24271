"""Runs the rules on what the recorders hand in, and turns their outcomes into findings and checks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hyperhooks.events import BackwardEnd, Hook, RunEnd, Wake
from hyperhooks.findings import Finding
from hyperhooks.rules.rule import Rule
from hyperhooks.rules.schedule import Schedule
from hyperhooks.rules.verdicts import Blind, Skip, Wait
from hyperhooks.trace import LoopLog, Trace

if TYPE_CHECKING:
    from hyperhooks.collector.context import Context

_PASSED_OVER = "the script made many short-lived models or optimizers, and only some of them were checked"
_MOST_TRACES = 24
_PATIENCE_IN_STEPS, _PATIENCE_IN_PASSES = 32, 2048
_LATE_CONFIRM, _LATE_CONFIRM_AT_END = 8, 3
"""Spot audits look hundreds of times in a long run, so one odd batch must not raise an alarm."""


@dataclass
class _Question:
    """What one rule has left open about one optimizer or model, or about the run."""

    record: dict[str, Any]
    last_step: float = 0
    last_pass: float = 0
    waits: list[Wait] = field(default_factory=list)
    unconfirmed: dict[object, tuple[int, Finding]] = field(default_factory=dict)
    """Each finding, with the number of judgements in a row that have given it."""

    @property
    def reasons(self) -> set[str]:
        return {wait.reason for wait in self.waits}


class Runner(Hook):
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = list(rules)
        self._by_subject: dict[str, list[Rule]] = {}
        """Those that have not failed."""
        for rule in rules:
            self._by_subject.setdefault(rule.subject, []).append(rule)
        self.checks = tuple(dict.fromkeys(rule.check for rule in rules))
        self.schedule, self.log = Schedule(), LoopLog()
        self.traces: list[Trace] = []
        """Those of the latest audit."""
        self.questions: dict[tuple[Rule, object], _Question] = {}
        self._given_up: set[tuple[Rule, object, str]] = set()
        self._passed: set[Rule] = set()
        self._alarmed: set[Rule] = set()
        self._reported: set[object] = set()

    def checks_of(self, *subjects: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(rule.check for rule in self.rules if rule.subject in subjects))

    def on_wake(self, event: Wake, context: Context) -> None:
        schedule = self.schedule
        self.log.has_evaluated |= "evaluation" in event.reasons
        for (rule, about), question in list(self.questions.items()):
            if question.last_step == math.inf and getattr(about, "gone", False):  # no limit would end it
                self._conclude(rule, about, context)
        if event.routine:
            for check in self.checks_of("trace", "update", "model", "log"):
                context.withdraw(_PASSED_OVER, check)
        elif event.reasons == {"evaluation"} and self.traces:
            self.start_spot_audit(context)
        else:
            self.traces = self.traces if schedule.plan.passes and not schedule.is_spot_audit else []
            self._given_up, self._passed, self._alarmed = set(), set(), set()
            schedule.start_audit(context.run.steps, context.run.backwards, len(context.run.optimizers))
            self.replan(context)

    def start_spot_audit(self, context: Context, passes: int = 1) -> None:
        if not self.schedule.plan.passes:
            self.traces, self._passed = [], set()
        self.schedule.start_spot_audit(passes)
        self.replan(context)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        run, schedule = context.run, self.schedule
        if schedule.plan.models:
            schedule.count_pass(run.backwards + 1)
            for key, question in list(self.questions.items()):
                if run.steps >= question.last_step or run.backwards >= question.last_pass:
                    self._conclude(*key, context)
            self.replan(context)
        if run.backwards >= schedule.next_spot_audit:
            self.start_spot_audit(context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        for key in list(self.questions):
            self._conclude(*key, context)

    def replan(self, context: Context) -> None:
        waits = [wait for question in self.questions.values() for wait in question.waits]
        waits += [
            Wait(norms=rule.needs == "norms") for (rule, _), q in self.questions.items() if q.unconfirmed
        ]
        wants_passes = any(rule.subject == "trace" for rule, _ in self.questions)
        self.schedule.update_plan(waits, wants_passes, context.run.steps, context.run.backwards)

    def judge(self, context: Context, about: object = None, only_open: bool = False, **record: Any) -> bool:
        """Runs the rules whose subject is the first keyword. True if that gave a new finding.

        `about` is what their open questions belong to, such as an optimizer.
        """
        subject, reported = next(iter(record)), len(self._reported)
        if subject == "trace":
            self.traces = [*self.traces[1 - _MOST_TRACES :], record["trace"]]
        for rule in self._by_subject.get(subject, ()):
            if (rule, about) in self.questions:
                is_due = not self.log.ended  # it has had the last update, and is about to be concluded
            else:
                is_due = not (only_open or (subject == "trace" and rule in self._alarmed))
            if is_due and self._has_what_it_needs(rule, record[subject], context):
                self._judge(rule, about, record, context)
        return len(self._reported) > reported

    def _has_what_it_needs(self, rule: Rule, subject: Any, context: Context) -> bool:
        if rule.needs in ("gradients", "norms") and self.log.hidden_gradients:
            context.blind(self.log.hidden_gradients, rule.check)
            return False
        if rule.needs == "norms" and self.log.gradient_keeper:
            context.skip(f"{self.log.gradient_keeper} clears, unscales and clips by itself", rule.check)
            return False
        if rule.needs == "norms":
            return getattr(subject, "before", ()) is not None
        return rule.needs != "ops" or getattr(subject, "traced", True)

    def _judge(self, rule: Rule, about: object, record: dict[str, Any], context: Context) -> None:
        earlier = self.questions.pop((rule, about), None)
        if not (outcomes := self._run(rule, record, self.log.ended, context)):
            return
        earlier, is_late = earlier or _Question({}), self._is_late(rule)
        question = _Question(record, earlier.last_step, earlier.last_pass)
        for item in outcomes:
            if isinstance(item, Finding):
                key = (_identity(item), item.remediation)
                count = earlier.unconfirmed.get(key, (0,))[0] + 1
                if is_late and not item.is_alarm:
                    continue
                if count >= max(rule.confirm, _LATE_CONFIRM * is_late) or key[0] in self._reported:
                    self._report(rule, item, context)
                elif not self.log.ended:
                    question.unconfirmed[key] = count, item
            elif self.log.ended or (rule, about, item.reason) in self._given_up:
                context.blind(item.reason, rule.check)
            elif not (item.trace and rule.subject == "trace" and rule in self._passed):
                question.waits.append(item)
        if not (question.waits or question.unconfirmed):
            return
        self.questions[rule, about] = question
        if any(wait.patient for wait in question.waits):
            question.last_step = question.last_pass = math.inf
        elif not earlier.record or question.reasons - earlier.reasons:
            passes = _MOST_TRACES if rule.subject == "trace" else _PATIENCE_IN_PASSES
            question.last_step = context.run.steps + _PATIENCE_IN_STEPS
            question.last_pass = context.run.backwards + passes

    def _is_late(self, rule: Rule) -> bool:
        return self.schedule.is_spot_audit and rule.subject == "trace"

    def _run(self, rule: Rule, record: dict[str, Any], final: bool, context: Context) -> list[Finding | Wait]:
        """Settles the rule's check as far as that can be done now, and returns the rest of its outcomes."""
        traces = [trace for trace in self.traces if trace.traced] if rule.needs == "ops" else self.traces
        trace = traces[-1] if traces else Trace()
        known = {"traces": list(traces), "trace": trace, "log": self.log, "final": final, **record}
        try:
            outcomes = rule(*[known[name] for name in rule.arguments])
        except Exception as error:
            self._by_subject[rule.subject] = [
                item for item in self._by_subject[rule.subject] if item is not rule
            ]
            self.questions = {key: value for key, value in self.questions.items() if key[0] is not rule}
            context.give_up(f"the rule {rule.code}", error, rule.check)
            return []
        rest: list[Finding | Wait] = []
        has_passed = True
        for item in outcomes:
            has_passed &= isinstance(item, Finding) and not item.is_alarm
            if isinstance(item, Skip):
                context.skip(item.reason, rule.check)
            elif isinstance(item, Blind):
                context.blind(item.reason, rule.check)
            else:
                rest.append(item)
        if has_passed and rule.needs == "ops" and trace.hidden:
            context.blind(trace.hidden, rule.check)
        elif has_passed:
            context.passed(rule.check)
            self._passed.add(rule)
        return rest

    def _conclude(self, rule: Rule, about: object, context: Context) -> None:
        """No more evidence will come for this question."""
        if (question := self.questions.pop((rule, about), None)) is None:
            return
        self._given_up.update((rule, about, reason) for reason in question.reasons)
        is_late = self._is_late(rule)
        for count, finding in question.unconfirmed.values():
            if count >= (_LATE_CONFIRM_AT_END if is_late else rule.confirm_at_end):
                self._report(rule, finding, context)
            else:
                context.blind(f"the run was too short to confirm what looked like {finding.code}", rule.check)
        for item in self._run(rule, question.record, True, context) if question.waits and not is_late else ():
            if isinstance(item, Wait):
                context.blind(item.reason, rule.check)
            elif rule.confirm_at_end == 1:
                self._report(rule, item, context)

    def _report(self, rule: Rule, finding: Finding, context: Context) -> None:
        if _identity(finding) not in self._reported:
            self._reported.add(_identity(finding))
            context.report(finding, finding.code if finding.code in self.checks else rule.check)
        if finding.is_alarm:
            self._alarmed.add(rule)


def _identity(finding: Finding) -> tuple[object, ...]:
    return finding.code, finding.severity, finding.owner_fqn, finding.facts.get("root")
