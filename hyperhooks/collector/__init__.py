"""Takes in what hooks find and measure, and passes it to the terminal and the store. No torch here."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperhooks.collector.checks import Checks
from hyperhooks.collector.outlet import Outlet, RunPlace
from hyperhooks.collector.rows import Rows
from hyperhooks.collector.triage import Triage, with_model_name
from hyperhooks.config import Settings
from hyperhooks.events import RunState
from hyperhooks.findings import (
    Check,
    Finding,
    Lapse,
    Severity,
    TrainingFault,
    Verdict,
    printable,
    verdict_of,
    without_training,
)
from hyperhooks.store.paths import LAPSES_NOTE

__all__ = ["Collector", "RunPlace", "tell"]

Held = tuple[Finding, str | None]
"""A finding, and the check that it fails."""

_LONGEST_HOLD_SECONDS = 1.0
_STOPPING = {"error": [Severity.ERROR], "warning": [Severity.ERROR, Severity.WARNING], None: []}


def tell(text: str) -> None:
    """Print to standard error. `warnings.warn` would stop a script that turns warnings into errors."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(text + "\n")
        sys.stderr.flush()


class Collector:
    def __init__(self, settings: Settings, run: RunState, locate: Callable[[], RunPlace]) -> None:
        self.run = run
        self.findings: list[Finding] = []
        self.ledger = Checks()
        self.triage = Triage(settings.findings)
        self.outlet = Outlet(settings, locate, self._record_failed)
        self.rows = Rows(self.outlet.add_rows)
        self.stops_on = settings.stops_on
        self.listeners: list[Callable[[Finding], None]] = []
        """Called with each new finding. They must not block."""
        self.series_listeners: list[Callable[[int, str, float], None]] = []
        self.should_print: Callable[[Finding], bool] = lambda finding: True
        self.confer: Callable[[list[Held]], list[Held]] = lambda held: held
        """May reword the findings that are about to be released, as when other ranks know their cause."""
        self.found_elsewhere: Callable[[], list[Finding]] = list
        """Alarms that only other ranks have."""
        self.lapses_elsewhere: Callable[[], list[Lapse]] = list
        self.closing_listeners: list[Callable[[], None]] = []
        """Called once the verdict is final, also where the hooks have been turned off."""
        self._held: list[Held] = []
        self._held_since = 0.0
        self._warned: set[str] = set()
        self._lapses: dict[str, Lapse] = {}

    @property
    def checks(self) -> list[Check]:
        return self.ledger.results()

    @property
    def lapses(self) -> list[Lapse]:
        return list(self._lapses.values()) or without_training(self.run.steps, self.checks)

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, self.lapses)

    @property
    def path(self) -> Path | None:
        return self.outlet.path

    @property
    def has_held_findings(self) -> bool:
        return bool(self._held)

    def report(self, finding: Finding, check: str | None) -> None:
        """Hold a finding until `release`, so that its cause can still come and explain it."""
        if not self._held:
            self._held_since = time.monotonic()
        step = self.run.step if finding.step is None else finding.step
        rank = self.run.rank if finding.rank is None else finding.rank
        self._held.append((replace(finding, step=step, rank=rank), check))

    def release_if_overdue(self) -> None:
        if self._held and time.monotonic() - self._held_since > _LONGEST_HOLD_SECONDS:
            self.release()

    def release(self, may_stop: bool = True) -> None:
        """Print and store the held findings. Under `strict`, raise for the first that is grave enough."""
        if not self._held:
            return
        held, self._held = self._held, []
        held = self.confer(held)
        graded = [(self.triage.grade(finding), finding, check) for finding, check in held]
        for outcome, finding, check in graded:
            if check is not None and finding.is_alarm:
                self.ledger.note_alarm(check, finding, outcome)
        fresh = self.triage.admit([outcome for outcome, _, _ in graded if outcome is not None])
        fresh = [with_model_name(finding, self.run.roots) for finding in fresh]
        for finding in fresh:
            self._publish(finding)
        self.store_checks()
        for finding in fresh:
            if may_stop and finding.severity in _STOPPING[self.stops_on]:
                raise TrainingFault(finding)

    def would_stop(self, finding: Finding) -> bool:
        graded = self.triage.grade(finding)
        return graded is not None and graded.severity in _STOPPING[self.stops_on]

    def raise_unless_clean(self) -> None:
        """For the end of a run under `strict`, whose loop may have caught what was raised before."""
        grave = [finding for finding in self.findings if finding.severity in _STOPPING[self.stops_on]]
        if self.stops_on and (grave or self.lapses):
            raise TrainingFault(grave[0] if grave else self.lapses[0].as_finding())

    def _publish(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.outlet.add_finding(finding)
        if finding.is_alarm and self.should_print(finding):
            tell(str(finding))
        self._notify(self.listeners, finding)

    def add_series(self, step: int, name: str, value: float) -> None:
        self.outlet.add_series(step, name, value)
        self._notify(self.series_listeners, step, name, value)

    def _notify(self, listeners: list[Any], *news: Any) -> None:
        for listener in listeners:
            try:
                listener(*news)
            except Exception as error:
                self.tell_once("listener", f"hyperhooks: a tracker failed ({error!r}). Training goes on.")

    def store_checks(self) -> None:
        if self.ledger.changed and self.outlet.path is not None:
            self.ledger.changed = False
            self.outlet.set_checks(self.checks)

    def own_failure(self, subject: str, text: str) -> None:
        """Tell of it once. The run can no longer be called clean."""
        self.tell_once(subject, f"hyperhooks: {text}. Training goes on.")
        self.add_lapse(subject, Lapse("failure", text))

    def unseen_steps(self, message: str, advice: str) -> None:
        lapse = Lapse("unseen", f"steps went by unseen: {message}", advice)
        if "unseen" not in self._lapses:
            self.outlet.open()
            self.add_lapse("unseen", lapse)
            if self.should_print(lapse.as_finding()):
                tell(printable(f"hyperhooks: {lapse.message}.") + f"\n  What to do: {advice}")

    def add_lapse(self, subject: str, lapse: Lapse) -> None:
        if subject not in self._lapses:
            self._lapses[subject] = lapse
            self.outlet.set_note(LAPSES_NOTE, list(self._lapses.values()))

    def tell_once(self, subject: str, text: str) -> None:
        if subject not in self._warned:
            self._warned.add(subject)
            tell(text)

    def _record_failed(self, reason: str) -> None:
        self.ledger.abandon("record", reason)
        self.own_failure("record", f"the record cannot be written ({reason.rstrip('.')})")

    def flush(self) -> None:
        """Put all that has been recorded on disk."""
        self.rows.flush(everything=True, wait=True)
        self.store_checks()
        self.outlet.flush()

    def close(self, status: str) -> None:
        self.release(may_stop=False)
        self.flush()
        self.outlet.close(status)
        self._notify(self.closing_listeners)
