"""A comparison in words, for the terminal and for a failed test."""

from __future__ import annotations

import json
import re
from typing import Any

from hyperhooks.analysis.compare.result import Divergence, Outcome, SetupDifference
from hyperhooks.findings import printable
from hyperhooks.phrases import first_few
from hyperhooks.records import REAL

_SETUP_LINES, _LONE_NAMES = 20, 5
_BLIND = 0.5
"""From this limit on, hardly any fault would show."""


def share(value: float) -> str:
    return f"{value:.1%}" if value >= 0.01 else f"{value:.2%}" if value >= 0.001 else f"{value:.1e}"


def describe(comparison: Outcome) -> str:
    blocks = [
        [f"A: {comparison.a}", f"B: {comparison.b}"],
        _section("The set-up differs:", setup_lines(comparison.setup)),
        _verdict(comparison),
        _section("Besides:", comparison.incomplete if comparison.verdict != "incomplete" else []),
        _section("No partner:", _lone("A", comparison.only_a) + _lone("B", comparison.only_b)),
        _section("Notes:", comparison.notes),
    ]
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks if block)


def headline(comparison: Outcome) -> str:
    return printable(_verdict(comparison)[0])


def _section(title: str, lines: list[str]) -> list[str]:
    return [title, *(f"  {line}" for line in lines)] if lines else []


def setup_lines(differences: list[SetupDifference]) -> list[str]:
    """A setting that differs alike in many layers stands once."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for topic, name, a, b in differences:
        values = "" if a is None and b is None else f": {_value(a)} in A, {_value(b)} in B"
        kind = name.rpartition(".")[2] if topic in ("module", "parameter") else name
        alike.setdefault((topic, kind, values), []).append(name)
    lines = [f"{topic}: {first_few(names, 1)}{values}" for (topic, _, values), names in alike.items()]
    more = len(lines) - _SETUP_LINES
    # The weights and the batch come last, and are never cut.
    return (
        lines
        if more <= 1
        else [*lines[: _SETUP_LINES - 2], f"({more:,} more; --json lists them)", *lines[-2:]]
    )


def _value(value: Any) -> str:
    text = "nothing" if value in (None, []) else value if isinstance(value, str) else json.dumps(value)
    return re.sub(r"(?s)^(.{77}).{4,}", r"\1...", text)


def _lone(side: str, labels: list[str]) -> list[str]:
    return [f"only in {side}: {first_few(labels, _LONE_NAMES)}"] if labels else []


def _verdict(comparison: Outcome) -> list[str]:
    if comparison.verdict == "incomplete":
        if (found := comparison.first_divergence) is not None:
            rest = f"What is left differs at step {found.step}, {found.entry.label}, perhaps for that reason."
        else:
            rest = (
                f"No difference shows in what they have in common: {len(comparison.steps):,} of their steps."
            )
        return _section(
            "Incomplete: these records cannot show that the runs agree.", [*comparison.incomplete, rest]
        )
    if comparison.verdict == "nothing-in-common":
        advice = (
            "If their names differ, give a mapping file." if comparison.only_a and comparison.only_b else ""
        )
        return [f"Not compared: the two have nothing in common. {advice}".strip()]
    if (divergence := comparison.first_divergence) is not None:
        return _divergence(comparison, divergence)
    steps = comparison.steps
    span = f"step {steps[0]}" if len(steps) == 1 else f"{len(steps):,} steps, from {steps[0]} to {steps[-1]}"
    extent = f"{comparison.tensors:,} tensors" + ("" if comparison.checkpoints else f" in {span}")
    if (first := comparison.first_drift) is None:
        return [f"Equal: no difference at all in {extent if comparison.tensors else span}."]
    when = "" if comparison.checkpoints else f"step {first.step}, "
    lines = [f"Drift begins at {when}{first.label}."]
    if (worst := comparison.worst_drift) is not None and worst.error:
        when = "" if comparison.checkpoints else f"step {worst.step}, "
        lines.append(f"It reaches {share(worst.error)} at {when}{worst.label}.")
    title = f"Equal within tolerance, with drift from rounding: {extent if comparison.tensors else span}."
    return _section(title, lines + _sensitivity(comparison))


def _sensitivity(comparison: Outcome) -> list[str]:
    if comparison.checkpoints:
        limits = [entry.limit for entry in comparison.depth if entry.limit]
        return [f"A change of a weight by more than {share(max(limits))} would show."] if limits else []
    return [
        f"By step {step} the drift is so large that a fault may not show."
        if distance > _BLIND
        else f"At step {step} a fault would show if it moved an output by more than {share(distance)}"
        + (f", or its norm by {share(norm)}." if norm < distance else ".")
        for step, distance, norm in comparison.sensitivity
    ]


def _divergence(comparison: Outcome, divergence: Divergence) -> list[str]:
    entry = divergence.entry
    place = [] if comparison.checkpoints else [f"step {entry.step}"]
    place += [f"rank {entry.rank}"] if entry.rank else []
    place += [
        f"{word} {number}" for word, number in (("micro-batch", entry.micro), ("call", entry.call)) if number
    ]
    if divergence.cause == "dropout":
        return _section(f"Different dropout masks: {', '.join(place)}", [divergence.message])
    title = "Different batches" if divergence.cause == "data" else f"First divergence [{divergence.cause}]"
    lines = [divergence.message, *_sides(divergence)]
    if entry.max_abs_error is not None:
        cosine = "" if entry.cosine is None else f"cosine {entry.cosine:.6f}, "
        errors = f"{entry.max_abs_error:.3g} absolute, {entry.max_rel_error:.3g} relative"
        lines.append(f"Values: {cosine}largest error {errors}")
    if comparison.follows:
        what = (
            "1 more tensor differs"
            if comparison.follows == 1
            else f"{comparison.follows:,} more tensors differ"
        )
        where = "" if comparison.checkpoints else " after it in this step"
        lines.append(f"{what}{where}; --csv lists them all.")
    if (drift := comparison.first_drift) is not None and not comparison.checkpoints:
        lines.append(f"Before it there is only drift from rounding, which begins at step {drift.step}.")
    return _section(f"{title}: {', '.join([*place, entry.label])}", lines)


def _sides(divergence: Divergence) -> list[str]:
    lines = []
    for side, found in (("A", divergence.a), ("B", divergence.b)):
        if "dtype" in found:
            numbers = [
                f"{name} {found[name]:.6g}"
                for name in ("norm", "mean", "min", "max")
                if found[name] is not None
            ]
            name = "" if found["name"] == divergence.name else f"{found['name']}, "
            numbers += [] if found["origin"] == REAL else ["recomputed from the compiled graph"]
            lines.append(f"{side}: {name}" + ", ".join([f"{found['dtype']} {found['shape']}", *numbers]))
    return lines
