"""The few lines that end a run, and that `hyperhooks show` ends with."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hyperhooks.findings import Check, Finding, Lapse, Severity, Status, printable

if TYPE_CHECKING:
    from hyperhooks.collector import Collector
    from hyperhooks.store import Run

_LISTED = 6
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

    @classmethod
    def of_run(cls, run: Run) -> Summary:
        trained = run.note("trained")
        return cls(run.findings, run.checks, run.lapses, run.status, run.steps, trained, run.path)

    @classmethod
    def of_collector(cls, collector: Collector, status: str) -> Summary:
        findings = collector.findings + collector.found_elsewhere()
        lapses = list(dict.fromkeys(collector.lapses + collector.lapses_elsewhere()))
        trained = collector.outlet.notes.get("trained")
        return cls(findings, collector.checks, lapses, status, collector.run.steps, trained, collector.path)

    @property
    def blind(self) -> list[Check]:
        return [check for check in self.checks if check.blind]

    def headline(self) -> str:
        parts = []
        for severity, noun in ((Severity.ERROR, "error"), (Severity.WARNING, "warning")):
            codes = [finding.code for finding in self.findings if finding.severity is severity]
            parts += [f"{counted(len(codes), noun)} ({listed(dict.fromkeys(codes))})"] if codes else []
        ending = _ENDINGS.get(self.status)
        if self.lapses:
            causes = dict.fromkeys(_LAPSES.get(lapse.cause, lapse.cause) for lapse in self.lapses)
            parts.append(f"incomplete ({listed(causes)})")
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
        for lapse in self.lapses[:_LISTED]:
            lines += [f"Incomplete: {lapse.message}.", *[f"What to do: {lapse.advice}"] * bool(lapse.advice)]
        return lines + [f"And {len(self.lapses) - _LISTED:,} more reasons."] * (len(self.lapses) > _LISTED)

    def closing_lines(self) -> str:
        counts = Counter(check.status for check in self.checks)
        lines = [f"hyperhooks: {self.headline()}", *(f"  {line}" for line in self.lapse_lines())]
        for reason, count in Counter(check.reason for check in self.blind).most_common(1):
            if not any(reason in lapse.message for lapse in self.lapses):
                lines.append(f"  Blind{'' if count == len(self.blind) else ', mainly'}: {reason}")
        lines += trained_lines(self.trained)
        lines += ["  Checks: " + ", ".join(f"{counts[status]} {status}" for status in Status)]
        lines += [f"  Record: {_short(self.path)}" if self.path else "  Record: none could be written"]
        return "\n".join(map(printable, lines))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str]) -> str:
    names = list(names)
    rest = f" and {len(names) - _LISTED:,} more" if names[_LISTED:] else ""
    return ", ".join(names[:_LISTED]) + rest


def trained_lines(trained: Any) -> list[str]:
    parts = [part for part in trained if _is_part(part)] if isinstance(trained, (list, tuple)) else []
    if not parts:
        return []
    several_roots = len({str(part.get("root")) for part in parts}) > 1
    learning, frozen = [], []
    for part in parts:
        path = [part.get("root") if several_roots or not part.get("part") else None, part.get("part")]
        name = ".".join(str(piece) for piece in path if piece) or "model"
        if part["trainable"]:
            share = f" of {_size(part['total'])}" if part["trainable"] < part["total"] else ""
            learning.append(f"{name}: {_size(part['trainable'])}{share}")
        else:
            frozen.append(f"{name}: {_size(part['total'])}")
    trainable, total = (sum(part[key] for part in parts) for key in ("trainable", "total"))
    amount = f"all {_size(total)}" if trainable == total else f"{_size(trainable)} of {_size(total)}"
    lines = [f"  Trained: {amount} parameters" + (f" ({listed(learning)})" if learning else "")]
    return lines + ([f"  Frozen: {listed(frozen)}"] if frozen else [])


def _is_part(part: Any) -> bool:
    """A stored note can hold anything."""
    counts = [part.get("trainable"), part.get("total")] if isinstance(part, Mapping) else [None]
    return all(isinstance(count, int) and 0 <= count < 2**63 for count in counts) and bool(counts[-1])


def _size(count: int) -> str:
    for unit, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= unit:
            return f"{count / unit:.1f}{suffix}"
    return f"{count:,}"


def _short(path: str | os.PathLike[str]) -> str:
    try:
        return min(
            os.fspath(path), os.path.relpath(path), key=lambda text: (text.startswith(".."), len(text))
        )
    except (OSError, ValueError):  # the working directory is gone, or on another drive
        return os.fspath(path)
