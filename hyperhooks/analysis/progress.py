"""Where did a job stop, and which rank were the others waiting for?"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hyperhooks.findings import Finding
from hyperhooks.store import Progress

_PHASES = ("start", "data", "forward", "backward", "update", "evaluation", "between")
"""In the order of a step. Evaluation comes before "between", where other ranks wait for it."""


class Position(NamedTuple):
    step: int
    phase: str
    status: str
    ranks: list[int]


def positions(progress: Mapping[int, Progress]) -> list[Position]:
    """Ranks grouped by where they were last seen, the least advanced first."""
    groups: dict[tuple[int, str, str], list[int]] = {}
    for rank, state in sorted(progress.items()):
        groups.setdefault((state.step, state.phase, state.status), []).append(rank)
    places = (Position(*place, ranks) for place, ranks in groups.items())
    return sorted(places, key=lambda place: _advance(progress[place.ranks[0]]))


def behind(progress: Mapping[int, Progress]) -> list[int]:
    """The unfinished ranks that got least far, if others got further."""
    least = min(map(_advance, progress.values()), default=None)
    late = [
        rank for rank, state in progress.items() if _advance(state) == least and state.status != "finished"
    ]
    return sorted(late) if len(late) < len(progress) else []


def _advance(state: Progress) -> tuple[bool, int, int]:
    before_training = state.phase == "evaluation" and not state.steps
    order = _PHASES.index(state.phase) if state.phase in _PHASES and not before_training else 0
    return state.status == "finished", state.step, order


def ranks_of(finding: Finding) -> list[int]:
    """The ranks that have a finding. Its facts come from a file, so they can hold anything."""
    shared = finding.facts.get("ranks")
    return [rank for rank in (shared if isinstance(shared, list) else [finding.rank]) if type(rank) is int]


def spans(ranks: Iterable[int]) -> list[str]:
    """Sorted ranks as short runs, such as `0-6` and `9`."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return [str(first) if first == last else f"{first}-{last}" for first, last in runs]
