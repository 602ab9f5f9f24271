"""What `hyperhooks show` says about a run, as text and as JSON."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from typing import Any

from hyperhooks.analysis.progress import behind, positions, ranks_of, spans
from hyperhooks.findings import Check, Finding, Severity, Status, printable
from hyperhooks.phrases import counted, first_few
from hyperhooks.records import RECOMPUTED_NOTE
from hyperhooks.report.summary import Summary
from hyperhooks.report.trained import frozen_parts
from hyperhooks.report.vitals import course
from hyperhooks.store import Run

RECOMPUTED_ROWS = (
    "Statistics from inside compiled code are recomputed from its graph; each row's origin says which. "
    "Output gradients exist only at its edges."
)
_PER_CODE = 3
_LINES = 10
_ENDINGS = {
    "failed": "failed: the script crashed",
    "unknown": "end unknown",
    "abandoned": "recording was abandoned after a failed write",
}


def overview_json(run: Run) -> dict[str, Any]:
    summary = Summary.of_run(run)
    frozen = frozen_parts(summary.trained, summary.modules)
    return {
        "path": str(run.path),
        "format": run.format,
        "verdict": run.verdict,
        "incomplete": summary.lapses,
        "status": run.status,
        "steps": run.steps,
        "ranks": run.ranks,
        "findings": run.findings,
        "checks": run.checks,
        "vitals": summary.vitals,
        "trained": summary.trained,
        "frozen": [{"name": name, "parameters": size} for name, size in frozen.items()],
        "progress": [{"rank": rank, **asdict(state)} for rank, state in run.progress.items()],
        "behind": behind(run.progress),
        "missing_ranks": run.missing_ranks,
        "damaged": [{"file": file, "cause": cause} for file, cause in run.damaged.items()],
    }


def overview(run: Run, findings: Sequence[Finding]) -> str:
    """The whole text, in which `findings` are spelt out."""
    summary = Summary.of_run(run)
    failed = (check for check in run.checks if check.status is Status.FAILED)
    logged = summary.vitals.trainer if summary.vitals else {}
    unread = f"This run is large, so {counted(run.unread_files, 'file')} had only their size checked."
    sections = [
        printable(f"Run {run.path.absolute().name}: {state_line(run)}"),
        *finding_blocks(findings),
        _section("Failed checks:", _check_lines(failed)),
        _section("Damaged files, whose damaged part is left out:", damage_lines(run)),
        _section("Where the ranks were last seen:", position_lines(run)),
        _section("Blind checks:", _check_lines(summary.blind)),
        _section(
            "The trainer logged:", _capped([f"{name}: {course(logged[name])}" for name in logged], "series")
        ),
        _other_checks(run.checks),
        RECOMPUTED_ROWS if run.note(RECOMPUTED_NOTE) else "",
        unread if run.unread_files else "",
        summary.closing_lines(),
    ]
    return "\n\n".join(filter(None, sections))


def state_line(run: Run) -> str:
    line = f"{counted(run.steps, 'step')}, {counted(run.ranks, 'rank')}, "
    if run.status not in ("running", "killed"):
        return line + _ENDINGS.get(run.status, run.status)
    moved = max(state.moved for state in run.progress.values())
    alive = max(state.alive for state in run.progress.values())
    state = "killed" if run.status == "killed" else "not closed yet"
    return f"{line}{state} (last progress {_ago(moved)}, last write {_ago(alive)})"


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: list(Severity).index(finding.severity))


def finding_blocks(findings: Sequence[Finding]) -> list[str]:
    """Errors first, and only the first few of each code."""
    blocks = []
    seen: Counter[str] = Counter()
    for finding in gravest_first(findings):
        seen[finding.code] += 1
        if seen[finding.code] <= _PER_CODE:
            ranks = ranks_of(finding)
            blocks.append(f"{finding}\n  On {rank_list(ranks)}." if ranks[1:] else str(finding))
    more = [f"{count - _PER_CODE:,} more of [{code}]" for code, count in seen.items() if count > _PER_CODE]
    return blocks + ([printable(f"And {', '.join(more)}; --json lists them all.")] if more else [])


def damage_lines(run: Run) -> list[str]:
    return _capped([f"{file}: {cause}." for file, cause in run.damaged.items()], "files")


def position_lines(run: Run) -> list[str]:
    missing = run.missing_ranks
    if run.status == "finished" and not missing:
        return []
    lines = [
        f"{rank_list(place.ranks)}: step {place.step}, {place.phase}"
        + ("" if place.status == "running" else f", {place.status}")
        for place in positions(run.progress)
    ]
    lines = _capped(lines, "positions")
    if missing:
        lines.append(f"{rank_list(missing)}: never wrote (not started, not watched, or not copied here)")
    if late := behind(run.progress):
        lines.append(f"Behind the others: {rank_list(late)}.")
    return lines


def _check_lines(checks: Iterable[Check]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for check in checks:
        by_reason.setdefault(check.reason, []).append(check.name)
    return [", ".join(names) + (f": {reason}" if reason else "") for reason, names in by_reason.items()]


def _other_checks(checks: Sequence[Check]) -> str:
    passed = sum(check.status is Status.PASSED for check in checks)
    idle = sum(check.status is Status.SKIPPED and not check.blind for check in checks)
    line = f"Other checks: {passed:,} passed, and {idle:,} had nothing to look at; --json has their reasons."
    return line if passed or idle else ""


def _section(title: str, lines: Sequence[str]) -> str:
    return "\n".join([title, *(f"  {printable(line)}" for line in lines)]) if lines else ""


def _capped(lines: list[str], noun: str) -> list[str]:
    rest = [f"and {len(lines) - _LINES:,} more {noun}"] if lines[_LINES:] else []
    return lines[:_LINES] + rest


def rank_list(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {first_few(spans(ranks))}"


def _ago(moment: float) -> str:
    seconds = max(0.0, time.time() - moment)
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit} ago"
    return f"{seconds:.0f} s ago"
