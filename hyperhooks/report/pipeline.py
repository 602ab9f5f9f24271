"""A pipeline plan in the terminal."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from typing import TextIO

from hyperhooks.findings import printable
from hyperhooks.plan.pipeline.formats import Export
from hyperhooks.plan.pipeline.result import Chunk, Plan
from hyperhooks.report.table import print_table

_CUT = "The time limit cut the search, so another run may give another plan."


def print_plan(plan: Plan) -> None:
    if plan.sweep:
        _print_sweep(plan.sweep)
    for index, each in enumerate(plan.evaluated or [plan]):
        if index:
            print()
        print(printable(f"{each.label}: " if plan.evaluated else "") + heading(each))
        if each.chunks:
            print()
            _print_stages(each)
            print()
        print("\n".join(_verdict(each)))
    _print_notes(plan.notes, sys.stdout)


def print_export(plan: Plan, written: Export) -> None:
    """The text alone on standard output, so that it can go straight into a file."""
    print(written.text)
    doubts = [_CUT] if plan.status == "time_limit" else []
    _print_notes([*_over_limit(plan), *doubts, *plan.notes, *written.notes], sys.stderr)


def heading(plan: Plan) -> str:
    schedule, limit = plan.schedule, plan.problem.limit
    chunks = f" of {schedule.interleave} chunks" if schedule.interleave > 1 else ""
    within = f", within {figure(limit)} MB" if math.isfinite(limit) else ""
    return (
        f"{plan.problem.profile.layers} layers on {schedule.stages} stages{chunks}, "
        f"{schedule.micro_batches} micro-batches, {schedule.title}{within}"
    )


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.1f}".removesuffix(".0") if value >= 100 else f"{value:.4g}"


def _print_notes(notes: Iterable[str], file: TextIO) -> None:
    for note in notes:
        print(f"Note: {printable(note)}", file=file)


def _print_stages(plan: Plan) -> None:
    assert plan.split is not None and plan.step_time is not None
    problem, chunks, peaks = plan.problem, plan.chunks, plan.peak_memory
    busy = problem.durations(plan.split).reshape(-1, 2).sum(axis=1) * plan.schedule.micro_batches
    rows = []
    for stage, cells in enumerate(problem.stage_cells):
        share = f"{busy[cells].sum() / plan.step_time:.0%}" if plan.step_time else ""
        layers = " | ".join(_layers(plan, cell, chunks[cell]) for cell in cells)
        recompute = " | ".join(_recompute(plan, chunks[cell]) for cell in cells)
        rows.append([stage, layers, recompute, share, figure(peaks[stage])])
    print_table(
        ["stage", "layers", "recomputed", "busy", "peak MB"], rows, numeric=["stage", "busy", "peak MB"]
    )


def _layers(plan: Plan, cell: int, chunk: Chunk) -> str:
    profile = plan.problem.profile
    counts = {run.group: sum(r.count for r in chunk.layers if r.group == run.group) for run in chunk.layers}
    parts = [f"{count} {name}" if len(profile.body) > 1 else str(count) for name, count in counts.items()]
    head = ["head"] if cell == 0 and profile.heads else []
    tail = ["tail"] if cell == plan.schedule.cells - 1 and profile.tails else []
    return " + ".join(head + parts + tail) or "0"


def _recompute(plan: Plan, chunk: Chunk) -> str:
    mixed = len({run.group for run in chunk.layers}) > 1
    runs = [run for run in chunk.layers if run.recompute != "none"]
    return ", ".join(f"{run.count} {run.recompute}" + f" ({run.group})" * mixed for run in runs) or "-"


def _over_limit(plan: Plan) -> list[str]:
    over = [str(stage) for stage, peak in enumerate(plan.peak_memory) if peak > plan.problem.limit]
    if not over:
        return []
    return [f"Over the memory limit on stage {', '.join(over)}: it needs {figure(max(plan.peak_memory))} MB."]


def _verdict(plan: Plan) -> list[str]:
    cut = [_CUT] if plan.status == "time_limit" else []
    if plan.smallest_limit is not None:
        none = "No split fits." if plan.status == "infeasible" else "No split that fits was found."
        return [f"{none} The smallest limit that would do is {_rounded_up(plan.smallest_limit)} MB.", *cut]
    lines = [f"Step time {figure(plan.step_time)} ({plan.status}).", *cut, *_over_limit(plan)]
    if plan.gain_over_even is not None:
        gain = f"{abs(plan.gain_over_even):.1%} {'less' if plan.gain_over_even >= 0 else 'more'}"
        lines.append(f"That is {gain} than the even split's {figure(plan.even.step_time)}.")
    elif not plan.even.fits:
        lines.append(f"The even split does not fit: it needs {figure(max(plan.even.peak_memory))} MB.")
    if plan.gap:
        lines.append(
            f"No split is faster than {figure(plan.lower_bound)}, so at most {plan.gap:.1%} is left."
        )
    elif plan.gap is not None:
        lines.append("It meets the lower bound: no split is faster.")
    return lines


def _rounded_up(megabytes: float) -> str:
    return f"{math.ceil(round(megabytes * 10, 6)) / 10:,.1f}".removesuffix(".0")


def _print_sweep(plans: Iterable[Plan]) -> None:
    header = ["stages", "chunks", "micro-batches", "device time", "step time", "peak MB", "status"]
    rows = [
        [
            plan.schedule.stages,
            plan.schedule.interleave,
            plan.schedule.micro_batches,
            figure(plan.device_time),
            figure(plan.step_time),
            figure(plan.smallest_limit or max(plan.peak_memory)),
            plan.status,
        ]
        for plan in plans
    ]
    print_table(header, rows, numeric=header[:-1])
    print("\nRanked by device time for one micro-batch: step time * stages / micro-batches. The best:\n")
