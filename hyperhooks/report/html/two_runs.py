"""A comparison of two runs: its verdict, both runs' curves, and the error along the model's depth."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hyperhooks.analysis.compare.text import describe, setup_lines
from hyperhooks.analysis.curves import Series
from hyperhooks.analysis.vitals import main_curves
from hyperhooks.files import InputError
from hyperhooks.findings import printable
from hyperhooks.report.html import cells
from hyperhooks.report.html.figures import figures
from hyperhooks.store import load

if TYPE_CHECKING:
    from hyperhooks.analysis.compare import Comparison, Entry

_MOST_POINTS = 3_000
_HEADLINES = {
    "identical": ("passed", "The two runs are identical"),
    "drift": ("passed", "The two runs are equal within rounding"),
    "different": ("error", "The two runs differ"),
    "different-data": ("warning", "The two runs got different batches"),
    "nothing-in-common": ("warning", "The two runs have nothing in common"),
    "incomplete": ("warning", "The two records are incomplete, so the runs cannot be called equal"),
}


class TwoRuns:
    def __init__(self, comparison: Comparison) -> None:
        self.tone, self.headline = _HEADLINES[comparison.verdict]
        a, b = _without_shared_folder(comparison.a, comparison.b)
        self.names = {"A": cells.short(a), "B": cells.short(b)}
        self.setup = [cells.short(line, 400) for line in setup_lines(comparison.setup)]
        self.figures = figures([_curves(comparison.a), _curves(comparison.b)])
        self.account = describe(replace(comparison, a=a, b=b))
        first = comparison.first_divergence
        self.place = self.cause = ""
        if first is not None:
            what = "other dropout masks" if first.cause == "dropout" else first.entry.label
            self.place = cells.short(f"step {first.step:,}, {what}", 400)
            self.cause = cells.short(first.message, 3_000)
        self.step = comparison.depth[0].step if comparison.depth else None
        self.depth = [_point(entry) for entry in _worst(comparison.depth)]


def _curves(path: str) -> dict[str, Series]:
    try:
        run = load(path)
    except InputError:  # a checkpoint or another tool's dump, or a run that has since been moved
        return {}
    return main_curves(run)


def _without_shared_folder(*paths: str) -> list[str]:
    """Enough of each path to tell them apart. The page may be sent to anyone."""
    whole = [os.path.abspath(path) for path in paths]
    folder = os.path.commonprefix([os.path.dirname(path) + os.sep for path in whole]).rpartition(os.sep)[0]
    return [os.sep.join(path.removeprefix(folder + os.sep).split(os.sep)[-3:]) for path in whole]


def _worst(entries: list[Entry]) -> list[Entry]:
    """Of too many, the first divergence and the largest error of each stretch."""
    width = max(1, -(-len(entries) // _MOST_POINTS))
    stretches = (entries[start : start + width] for start in range(0, len(entries), width))
    return [max(stretch, key=_badness) for stretch in stretches]


def _badness(entry: Entry) -> tuple[bool, float]:
    return entry.status == "first", math.inf if entry.error is None else entry.error


def _point(entry: Entry) -> dict[str, Any]:
    error, limit = (
        float(f"{value:.4g}") if value is not None and math.isfinite(value) else None
        for value in (entry.error, entry.limit)
    )
    label = printable(cells.short(entry.label + (f", rank {entry.rank}" if entry.rank else "")))
    kind = printable(cells.short(entry.kind))
    return {"label": label, "kind": kind, "status": entry.status, "error": error, "limit": limit}
