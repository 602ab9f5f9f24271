"""A comparison that shows its verdict and both runs' curves in a notebook."""

from __future__ import annotations

from functools import wraps
from typing import Any

from hyperhooks.analysis import compare as analysis


class ShownComparison(analysis.Comparison):
    def _repr_html_(self) -> str:
        from hyperhooks.report.html.templating import fill
        from hyperhooks.report.html.two_runs import TwoRuns

        return fill("notebook.html", first=None, two_runs=TwoRuns(self))


@wraps(analysis.compare)
def compare(*runs: Any, **options: Any) -> analysis.Comparison:
    return ShownComparison(**vars(analysis.compare(*runs, **options)))
