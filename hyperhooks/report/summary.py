"""The few lines that end a run, and that `hyperhooks show` ends with."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hyperhooks.findings import Check, Finding, Severity, Status, printable

_LISTED = 6


def closing_lines(
    trained: Sequence[Mapping[str, Any]] | None,
    checks: Sequence[Check],
    findings: Sequence[Finding],
    path: str | os.PathLike[str] | None,
) -> str:
    """`trained` has a {"root", "part", "trainable", "total"} for each top-level part, in elements."""
    lines = [f"hyperhooks: {verdict(findings, checks)}"]
    lines += trained_lines(trained)
    lines += [f"  Checks: {_check_counts(checks)}"]
    lines += [f"  Record: {_short(path)}" if path else "  Record: none could be written"]
    return "\n".join(map(printable, lines))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Iterable[str]) -> str:
    names = list(names)
    rest = f" and {len(names) - _LISTED:,} more" if names[_LISTED:] else ""
    return ", ".join(names[:_LISTED]) + rest


def verdict(findings: Sequence[Finding], checks: Sequence[Check]) -> str:
    parts = []
    for severity, noun in ((Severity.ERROR, "error"), (Severity.WARNING, "warning")):
        codes = [finding.code for finding in findings if finding.severity is severity]
        parts += [f"{counted(len(codes), noun)} ({listed(dict.fromkeys(codes))})"] if codes else []
    notes = sum(not finding.is_alarm for finding in findings)
    checked = any(check.status is not Status.SKIPPED for check in checks)
    parts = parts or ["no faults found" if checked else "nothing was checked"]
    return ", ".join(parts) + (f", {counted(notes, 'note')}" if notes else "")


def _check_counts(checks: Sequence[Check]) -> str:
    counts = Counter(check.status for check in checks)
    return ", ".join(f"{counts[status]} {status}" for status in Status)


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
