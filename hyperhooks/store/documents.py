"""Reads the JSON files of a run, which may be torn, damaged or a stranger's."""

from __future__ import annotations

import json
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from hyperhooks.files import MAX_DEPTH
from hyperhooks.findings import Check, Finding, Status

Parsed = TypeVar("Parsed")

MAX_BYTES = 128 * 2**20
MAX_RANKS = 2**20
_NUMBER = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")


@dataclass(frozen=True)
class Progress:
    """Where one rank was when it last wrote. Times are seconds since 1970, by that rank's clock."""

    step: int
    phase: str
    steps: int
    """How many steps it completed in this launch."""
    status: str
    """One of finished, failed, interrupted, abandoned, and running, which a killed rank also leaves."""
    moved: float
    """When its step or phase last changed."""
    alive: float
    """When it last wrote. A living rank does so every few seconds, even if training hangs."""


class Folder:
    """The files under a run's root. It follows no link, and remembers what could not be read."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.damaged: dict[str, str] = {}

    def names(self, folder: str) -> list[str]:
        return self.read(folder, lambda path: sorted(os.listdir(path)), stat.S_ISDIR) or []

    def read(
        self, name: str, parse: Callable[[Path], Parsed], is_expected: Callable[[int], bool] = stat.S_ISREG
    ) -> Parsed | None:
        """`parse` of the file `name`, or None if it is absent or damaged."""
        path = self.root
        try:
            for part in name.split("/"):
                path = path / part
                mode = path.lstat().st_mode
                if stat.S_ISLNK(mode):
                    raise ValueError("it is behind a symbolic link, and those are not followed")
            if not is_expected(mode):
                raise ValueError("it is not the kind of file that belongs there")
            return parse(path)
        except FileNotFoundError:
            return None
        except Exception as error:  # parsers of damaged bytes raise all kinds
            self.note_damage(name, error)
            return None

    def note_damage(self, name: str, error: Exception) -> None:
        words = str(getattr(error, "strerror", None) or error).split() or [type(error).__name__]
        self.damaged[name] = " ".join(words)[:200].rstrip(".")

    def json(self, name: str, parse: Callable[[Any], Parsed]) -> Parsed | None:
        return self.read(name, lambda path: parse(_loads(_content(path))))

    def findings(self, name: str) -> list[Finding]:
        found = []
        *lines, rest = (self.read(name, _content) or b"").split(b"\n")
        if rest and not b'{"code"'.startswith(rest[:7]):  # the start of a line is a torn write, not damage
            lines.append(rest)
        for number, line in enumerate(lines, 1):
            try:
                found += [_finding(_loads(line))] if line.strip() else []
            except (ValueError, TypeError):
                self.note_damage(name, ValueError(f"line {number} is not a finding"))
        return found


def _content(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
    return path.read_bytes()


def _loads(text: bytes) -> Any:
    try:
        level = [data := json.loads(text)]
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    for _ in range(MAX_DEPTH):
        nested = (value for value in level if isinstance(value, (dict, list)))
        level = [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]
        if not level:
            return data
    raise ValueError(f"its nesting is deeper than the limit of {MAX_DEPTH}")


def _typed(data: Any, **types: Any) -> dict[str, Any]:
    """The named fields of `data`. Others are ignored, so that format 1 can gain fields."""
    for name, expected in types.items():
        if not isinstance(data, dict) or not isinstance(data.get(name), expected):
            raise ValueError(f"'{name}' is missing or of the wrong type")
        if isinstance(data.get(name), (int, float)) and not abs(data[name]) < 2**63:
            raise ValueError(f"'{name}' is out of range")
    return {name: data.get(name) for name in types}


def parse_format(data: Any) -> int:
    return int(_typed(data, format=int)["format"])


def parse_header(data: Any) -> dict[str, Any]:
    header = _typed(data, world_size=int, started=float | int)
    if not 0 < header["world_size"] <= MAX_RANKS:
        raise ValueError(f"'world_size' is not between 1 and {MAX_RANKS:,}")
    return header


def parse_progress(data: Any) -> Progress:
    return Progress(
        **_typed(data, step=int, phase=str, steps=int, status=str, moved=float | int, alive=float | int)
    )


def parse_checks(data: Any) -> list[Check]:
    if not isinstance(data, list):
        raise ValueError("it is not a list of checks")
    return [Check(**_typed(item, name=str, status=str, reason=str)) for item in data]


def _finding(data: Any) -> Finding:
    fields = _typed(data, code=str, severity=str, message=str, why_unsafe=str, remediation=str, facts=dict)
    fields |= _typed(data, step=int | None, rank=int | None, phase=str | None, owner_fqn=str | None)
    return Finding(**fields, related_config=tuple(map(str, data.get("related_config") or ())))


def merge_findings(by_rank: Mapping[int, Iterable[Finding]]) -> list[Finding]:
    """All findings by step. One that several ranks share stands once, with `facts["ranks"]`."""
    shared: dict[tuple[Any, ...], tuple[Finding, list[int]]] = {}
    for rank, findings in by_rank.items():
        repeats: Counter[tuple[Any, ...]] = Counter()
        for finding in findings:
            cause = _cause(finding)
            repeats[cause] += 1
            key = (*cause, repeats[cause])
            first, ranks = shared.get(key, (finding, []))
            shared[key] = (max(first, finding, key=_score), ranks)
            ranks.append(rank)
    merged = [
        replace(
            finding,
            rank=ranks[0] if finding.rank is None else finding.rank,
            facts={**finding.facts, "ranks": finding.facts.get("ranks", ranks)}
            if ranks[1:]
            else finding.facts,
        )
        for finding, ranks in shared.values()
    ]
    return sorted(merged, key=lambda finding: finding.step or 0)


def _score(finding: Finding) -> float:
    """Of an event that many ranks see, such as a spike: how likely it is that this rank caused it."""
    score = finding.facts.get("score")
    return score if isinstance(score, (int, float)) else 0.0


def _cause(finding: Finding) -> tuple[Any, ...]:
    if finding.facts.get("recurs") and "score" in finding.facts:
        return (finding.code, finding.step)
    # Each rank measures figures of its own, so those do not tell findings apart.
    place = [str(finding.facts.get(name)) for name in ("ranks", "operator", "source")]
    wording = _NUMBER.sub("", finding.message)
    return (finding.code, finding.severity, finding.step, finding.owner_fqn, wording, *place)


def merge_checks(checks: Iterable[Check]) -> list[Check]:
    """The worst outcome of each check."""
    weight = [Status.PASSED, Status.SKIPPED, Status.FAILED].index
    worst: dict[str, Check] = {}
    for check in checks:
        worst[check.name] = max(worst.get(check.name, check), check, key=lambda item: weight(item.status))
    return list(worst.values())
