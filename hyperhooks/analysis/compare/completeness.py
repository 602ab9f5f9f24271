"""Why two records that agree may still not show that their runs are equal."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence

from hyperhooks.analysis.digest import Digest
from hyperhooks.files import InputError
from hyperhooks.findings import NO_TRAINING
from hyperhooks.store import Run

_LISTED = 10
_ENDINGS = {"failed": "crashed", "running": "has not been closed"}


def refuse_one_run_twice(a: Run, b: Run) -> None:
    if not isinstance(a, Digest) and os.path.samefile(a.path, b.path):
        raise InputError(
            f"{a.path} was given twice, and is of course equal to itself. A folder of runs stands for its "
            "newest, so name the two runs in it."
        )


def doubts(runs: Sequence[Run], steps: Sequence[set[int]]) -> Iterator[str]:
    """`steps` are those that each run has recorded."""
    # A step that was cut off has some numbers too, so the steps that were completed count.
    reached = [min(found, default=0) + run.steps for found, run in zip(steps, runs, strict=True)]
    for side, (run, other) in enumerate((runs, runs[::-1])):
        name, ending = "AB"[side], _ENDINGS.get(run.status, f"was {run.status}")
        if (lapses := run.lapses) != [NO_TRAINING]:  # one pass can be compared
            yield from (f"In {name}, {lapse.message}." for lapse in lapses[:_LISTED])
        stopped_short = reached[side] < reached[1 - side]
        both_broke_off = run.status == "failed" and other.status != "finished"
        if run.status not in ("finished", "unknown") and (stopped_short or both_broke_off):
            yield f"{name} {ending} after {run.steps:,} step{'s' * (run.steps != 1)}."


def has_lost_rows(run: Run) -> bool:
    """Then the rest may be paired or added up wrongly, and so differ for no other reason."""
    return any("/stats-" in file for file in run.damaged)
