"""What `hyperhooks show` says about a run, as text and as JSON."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from hyperhooks.analysis.progress import behind, positions, spans
from hyperhooks.findings import Check, Finding, Severity, Status, printable
from hyperhooks.report.summary import closing_lines, counted, listed
from hyperhooks.store import Run

_PER_CODE = 3
_LINES = 10
_ENDINGS = {"unknown": "end unknown", "abandoned": "recording was abandoned after a failed write"}


def overview_json(run: Run) -> dict[str, Any]:
    return {
        "path": str(run.path),
        "format": run.format,
        "status": run.status,
        "steps": run.steps,
        "ranks": run.ranks,
        "findings": run.findings,
        "checks": run.checks,
        "trained": run.note("trained"),
        "progress": [{"rank": rank, **asdict(state)} for rank, state in run.progress.items()],
        "behind": behind(run.progress),
        "missing_ranks": _missing(run),
        "damaged": [{"file": file, "cause": cause} for file, cause in run.damaged.items()],
    }


def overview(run: Run, findings: Sequence[Finding]) -> str:
    """The whole text, in which `findings` are spelt out."""
    sections = [
        printable(f"Run {run.path.absolute().name}: {state_line(run)}"),
        *finding_blocks(findings),
        _section("Where the ranks were last seen:", position_lines(run)),
        _section("Skipped checks:", _check_lines(run.checks, Status.SKIPPED)),
        _section("Failed checks:", _check_lines(run.checks, Status.FAILED)),
        _section("Damaged files, whose content is left out:", damage_lines(run)),
        closing_lines(run.note("trained"), run.checks, run.findings, run.path),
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


def finding_blocks(findings: Sequence[Finding]) -> list[str]:
    """Errors first, and only the first few of each code."""
    blocks = []
    seen: Counter[str] = Counter()
    for finding in sorted(findings, key=lambda finding: list(Severity).index(finding.severity)):
        seen[finding.code] += 1
        if seen[finding.code] <= _PER_CODE:
            ranks = finding.facts.get("ranks")
            shared = isinstance(ranks, list) and len(ranks) > 1 and all(type(rank) is int for rank in ranks)
            blocks.append(f"{finding}\n  On {_ranks(finding.facts['ranks'])}." if shared else str(finding))
    more = [f"{count - _PER_CODE:,} more of [{code}]" for code, count in seen.items() if count > _PER_CODE]
    return blocks + ([printable(f"And {', '.join(more)}; --json lists them all.")] if more else [])


def damage_lines(run: Run) -> list[str]:
    return _capped([f"{file}: {cause}." for file, cause in run.damaged.items()], "files")


def position_lines(run: Run) -> list[str]:
    missing = _missing(run)
    if run.status == "finished" and not missing:
        return []
    lines = [
        f"{_ranks(place.ranks)}: step {place.step}, {place.phase}"
        + ("" if place.status == "running" else f", {place.status}")
        for place in positions(run.progress)
    ]
    lines = _capped(lines, "positions")
    lines += (
        [f"{_ranks(missing)}: never wrote (not started, not watched, or not copied here)"] if missing else []
    )
    if late := behind(run.progress):
        lines.append(f"Behind the others: {_ranks(late)}.")
    return lines


def _missing(run: Run) -> list[int]:
    return sorted(set(range(run.ranks)).difference(run.recorded_ranks))


def _check_lines(checks: Sequence[Check], status: Status) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for check in checks:
        if check.status is status:
            by_reason.setdefault(check.reason, []).append(check.name)
    return [", ".join(names) + (f": {reason}" if reason else "") for reason, names in by_reason.items()]


def _section(title: str, lines: Sequence[str]) -> str:
    return "\n".join([title, *(f"  {printable(line)}" for line in lines)]) if lines else ""


def _capped(lines: list[str], noun: str) -> list[str]:
    rest = [f"and {len(lines) - _LINES:,} more {noun}"] if lines[_LINES:] else []
    return lines[:_LINES] + rest


def _ranks(ranks: Sequence[int]) -> str:
    return f"rank {ranks[0]}" if len(ranks) == 1 else f"ranks {listed(spans(ranks))}"


def _ago(moment: float) -> str:
    seconds = max(0.0, time.time() - moment)
    for size, unit in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:,.0f} {unit} ago"
    return f"{seconds:.0f} s ago"
