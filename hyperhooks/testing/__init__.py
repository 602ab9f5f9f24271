"""Assertions for the tests of training code.

with hyperhooks.attach(model, optimizer, dir=tmp_path) as run:
    train(steps=3)
assert_healthy(run)
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # pytest imports this package in every suite, for its plugin
    from hyperhooks.analysis.compare import Renames, Source, Tolerances

__all__ = ["assert_healthy", "assert_same"]


def assert_healthy(run: Source) -> None:
    """Fails unless the run's verdict is clean, it ended well, and some check has passed."""
    __tracebackhide__ = True
    from hyperhooks.analysis import open_run
    from hyperhooks.findings import Status

    # What `attach` returned knows its findings even while it is open.
    seen = open_run(run) if isinstance(run, (str, os.PathLike)) and not hasattr(run, "findings") else run
    findings, checks = getattr(seen, "findings", []), getattr(seen, "checks", [])
    problems = [str(finding) for finding in findings if finding.is_alarm]
    if (status := getattr(seen, "status", "finished")) not in ("finished", "running"):
        problems.append(f"It did not finish: its status is '{status}'.")
    problems += [f"It is incomplete: {lapse.message}." for lapse in getattr(seen, "lapses", [])]
    if not any(check.status is not Status.SKIPPED for check in checks):
        problems.append("No check ran, so nothing is known. Did it train, and is HYPERHOOKS other than 0?")
    if problems:
        raise AssertionError("\n\n".join(["The run is not healthy.", *problems]))


def assert_same(
    a: Source, b: Source, *, exact: bool = False, tolerances: Tolerances = None, mapping: Renames = None
) -> None:
    """Fails, and names the first divergence, unless `hyperhooks compare` calls the two equal."""
    __tracebackhide__ = True
    from hyperhooks.analysis.compare import compare
    from hyperhooks.analysis.compare.text import headline

    comparison = compare(a, b, exact=exact, tolerances=tolerances, mapping=mapping)
    if not comparison.equal:
        raise AssertionError(f"{headline(comparison)}\n\n{comparison}")
