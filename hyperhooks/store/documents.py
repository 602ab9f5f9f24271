"""The JSON documents of a run, checked field by field, and their merging over ranks."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hyperhooks.files import MAX_DEPTH
from hyperhooks.findings import Check, Finding, Lapse, Status

MAX_RANKS = 2**20
_FILE = re.compile(r"([a-z]+/)?[\w.%~-]+", re.ASCII)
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


class Listed(NamedTuple):
    """A line of `contents.jsonl`."""

    file: str
    size: int | None
    crc32: int | None
    steps: list[int] | None
    """Of a sealed segment of statistics."""


def loads(text: bytes) -> Any:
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
    """The named fields of `data`. Others are ignored, so that a format can gain fields."""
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
    return [
        Check(**_typed(item, name=str, status=str, reason=str), blind=item.get("blind") is True)
        for item in data
    ]


def parse_lapses(data: Any) -> list[Lapse]:
    return [Lapse(**_typed(item, cause=str, message=str, advice=str)) for item in data]


def parse_lengths(progress: Any) -> dict[str, int]:
    lengths = progress.get("lengths", {})
    return _typed(lengths, **dict.fromkeys(map(_file_of_a_rank, lengths), int))


def parse_listed(data: Any) -> Listed:
    listed = Listed(**_typed(data, file=str, size=int | None, crc32=int | None, steps=list | None))
    if not all(type(step) is int and abs(step) < 2**63 for step in listed.steps or ()):
        raise ValueError("'steps' holds something other than steps")
    _file_of_a_rank(listed.file)
    return listed


def _file_of_a_rank(name: str) -> str:
    if not _FILE.fullmatch(name) or {".", ".."} & set(name.split("/")):
        raise ValueError("it names a file outside the rank's folder")
    return name


def parse_finding(data: Any) -> Finding:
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
    # The last line about a NaN's birth depends on which ranks had answered by then.
    message = finding.message.rpartition("\n")[0] if "born_on" in finding.facts else finding.message
    wording = _NUMBER.sub("", message)
    return (finding.code, finding.severity, finding.step, finding.owner_fqn, wording, *place)


def merge_checks(checks: Iterable[Check]) -> list[Check]:
    """The worst outcome of each check."""
    weight = [Status.PASSED, Status.SKIPPED, Status.FAILED].index
    worst: dict[str, Check] = {}
    for check in checks:
        worst[check.name] = max(
            worst.get(check.name, check), check, key=lambda item: (weight(item.status), item.blind)
        )
    return list(worst.values())
