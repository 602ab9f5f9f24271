"""The few lines that end a run, and that `hyperhooks show` ends with."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from hyperhooks.findings import Check, Finding, Lapse, Severity, Status, printable
from hyperhooks.phrases import MOST_LISTED, counted, first_few
from hyperhooks.report.trained import trained_signs
from hyperhooks.report.vitals import vital_signs

if TYPE_CHECKING:
    from hyperhooks.analysis.vitals import Vitals
    from hyperhooks.collector import Collector
    from hyperhooks.store import Run

_LAPSES = {
    "unseen": "training was not seen in full",
    "failure": "a part of hyperhooks failed",
    "damage": "the record is damaged",
}

_ENDINGS = {
    "failed": "the script crashed",
    "interrupted": "the script was interrupted",
    "killed": "the script was killed",
}


@dataclass(frozen=True)
class Summary:
    """What the closing lines, `show` and the report all say, from a live run or a stored one."""

    findings: Sequence[Finding]
    checks: Sequence[Check]
    lapses: Sequence[Lapse]
    status: str
    steps: int
    trained: Any
    """A {"root", "part", "trainable", "total"} for each top-level part, in elements."""
    path: str | os.PathLike[str] | None
    vitals: Vitals | None = None
    modules: Any = None
    """The module trees, which tell what is frozen inside a part."""

    @classmethod
    def of_run(cls, run: Run) -> Summary:
        return replace(cls.so_far(run), lapses=run.lapses)

    @classmethod
    def so_far(cls, run: Run) -> Summary:
        """Cheap enough to repeat while the run goes on, since it does not look for damage."""
        from hyperhooks.analysis.vitals import Vitals

        outcome = run.findings, run.checks, run.noted_lapses, run.status, run.steps
        return cls(*outcome, run.note("trained"), run.path, Vitals.of(run), run.note("modules"))

    @classmethod
    def of_collector(cls, collector: Collector, status: str) -> Summary:
        """For a collector that has been closed."""
        findings = collector.findings + collector.found_elsewhere()
        lapses = list(dict.fromkeys(collector.lapses + collector.lapses_elsewhere()))
        outcome, notes = (
            (findings, collector.checks, lapses, status, collector.run.steps),
            collector.outlet.notes,
        )
        try:
            vitals = _stored_vitals(collector)
        except Exception as error:  # the verdict must still be told
            collector.tell_once("vitals", f"hyperhooks: the vital signs cannot be read ({error!r}).")
            vitals = None
        return cls(*outcome, notes.get("trained"), collector.path, vitals, notes.get("modules"))

    @property
    def blind(self) -> list[Check]:
        return [check for check in self.checks if check.blind]

    def headline(self) -> str:
        parts = []
        for severity, noun in ((Severity.ERROR, "error"), (Severity.WARNING, "warning")):
            codes = [finding.code for finding in self.findings if finding.severity is severity]
            parts += [f"{counted(len(codes), noun)} ({first_few(dict.fromkeys(codes))})"] if codes else []
        ending = _ENDINGS.get(self.status)
        if self.lapses:
            causes = dict.fromkeys(_LAPSES.get(lapse.cause, lapse.cause) for lapse in self.lapses)
            parts.append(f"incomplete ({first_few(causes)})")
        elif not parts and all(check.status is Status.SKIPPED for check in self.checks):
            parts.append("nothing was checked")
        elif not parts:
            parts.append("the checks had seen no fault by then" if ending else "no faults found")
        if notes := sum(not finding.is_alarm for finding in self.findings):
            parts.append(counted(notes, "note"))
        if self.blind:
            parts.append(f"{counted(len(self.blind), 'check')} blind")
        return (f"{ending} after {counted(self.steps, 'step')}; " if ending else "") + ", ".join(parts)

    def lapse_lines(self) -> list[str]:
        lines = []
        for lapse in self.lapses[:MOST_LISTED]:
            lines += [f"Incomplete: {lapse.message}.", *[f"What to do: {lapse.advice}"] * bool(lapse.advice)]
        more = len(self.lapses) - MOST_LISTED
        return lines + [f"And {more:,} more reasons."] * (more > 0)

    def signs(self) -> list[tuple[str, str]]:
        """The vital signs, and what is trained and frozen, each as a title and a text."""
        return (vital_signs(self.vitals) if self.vitals else []) + trained_signs(self.trained, self.modules)

    def closing_lines(self) -> str:
        counts = Counter(check.status for check in self.checks)
        lines = [f"hyperhooks: {self.headline()}", *(f"  {line}" for line in self.lapse_lines())]
        for reason, count in Counter(check.reason for check in self.blind).most_common(1):
            if not any(reason in lapse.message for lapse in self.lapses):
                lines.append(f"  Blind{'' if count == len(self.blind) else ', mainly'}: {reason}")
        lines += [f"  {title}: {text}" for title, text in self.signs()]
        lines += ["  Checks: " + ", ".join(f"{counts[status]} {status}" for status in Status)]
        lines += [f"  Record: {_short(self.path)}" if self.path else "  Record: none could be written"]
        return "\n".join(map(printable, lines))


def _stored_vitals(collector: Collector) -> Vitals:
    """From two ranks' files at most, however large the job is."""
    from hyperhooks.analysis.vitals import Vitals
    from hyperhooks.store import Run

    if collector.path is None:
        return Vitals()
    return Vitals.of(Run(collector.path, only=(collector.run.rank, collector.run.world_size - 1)))


def _short(path: str | os.PathLike[str]) -> str:
    try:
        return min(
            os.fspath(path), os.path.relpath(path), key=lambda text: (text.startswith(".."), len(text))
        )
    except (OSError, ValueError):  # the working directory is gone, or on another drive
        return os.fspath(path)
