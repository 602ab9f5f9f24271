"""Says in words what the first difference is, and where its cause can be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hyperhooks.analysis.compare.frames import Catalog, Frame
from hyperhooks.analysis.compare.gaps import known
from hyperhooks.analysis.compare.result import Divergence, Entry
from hyperhooks.analysis.compare.text import share
from hyperhooks.findings import Finding
from hyperhooks.records import REAL

_CAUSES = {
    **dict.fromkeys(("param", "main_param", "buffer"), "weight"),
    **dict.fromkeys(("grad", "grad_output", "grad_input"), "gradient"),
    **dict.fromkeys(("optimizer_state", "update"), "optimizer"),
}


def summary(row: Frame, catalog: Catalog, side: int) -> dict[str, Any]:
    tensor = catalog.tensor(int(row["tensor"]), side)
    return {
        "name": tensor.name,
        "dtype": catalog.texts.items[row["dtype"]],
        "origin": catalog.texts.items[row["origin"]] or REAL,
        "shape": list(catalog.shapes.items[row["shape"]]),
        **{name: known(float(row[name])) for name in ("min", "max", "mean", "norm")},
        **{name: int(row[name]) if row[name] >= 0 else None for name in ("nan", "inf")},
    }


def of_tensor(
    entry: Entry,
    a: dict[str, Any],
    b: dict[str, Any],
    is_data: bool,
    before: Sequence[Entry],
    later_step: bool,
) -> Divergence:
    """`before` is what agreed earlier in the step. `later_step` says whether earlier steps agreed."""
    cause = "data" if is_data else _CAUSES.get(entry.kind, "computation")
    sentences = [f"{_subject(entry)} {_how(entry, a, b)}.", _where(entry, cause, before, later_step)]
    return Divergence(entry, cause, " ".join(filter(None, sentences)), a, b)


def _subject(entry: Entry) -> str:
    return entry.label if entry.kind == "param" else f"The {entry.label}"


def _how(entry: Entry, a: dict[str, Any], b: dict[str, Any]) -> str:
    if entry.error is None:
        if a["shape"] != b["shape"]:
            return f"has the shape {a['shape']} in A and {b['shape']} in B"
        counts = [(side["nan"] or 0) + (side["inf"] or 0) for side in (a, b)]
        if all(counts):
            return "has other non-finite values in A than in B"
        return (
            f"has non-finite values in {'A' if counts[0] else 'B'} only" if any(counts) else "differs in size"
        )
    if not entry.error:
        return f"is {a['dtype']} in A and {b['dtype']} in B" if a["dtype"] != b["dtype"] else "has other bits"
    text = f"differs by about {share(entry.error)}"
    text += f", against a limit of {share(entry.limit)}" if entry.limit and entry.error > entry.limit else ""
    if not (a["norm"] and b["norm"]):
        return text
    norm_error = abs(b["norm"] / a["norm"] - 1)
    if (a["min"], a["max"]) == (b["min"], b["max"]) and norm_error < 1e-6 and entry.error > 1e-3:
        return f"{text}, yet has the same extremes and norm: its values are in another order"
    if norm_error > entry.error / 4:
        return (
            f"{text}; its norm is {share(norm_error)} {'larger' if b['norm'] > a['norm'] else 'smaller'} in B"
        )
    return text


def _where(entry: Entry, cause: str, before: Sequence[Entry], later_step: bool) -> str:
    if cause == "data":
        return "The runs were given different batches, so the models could not be compared from here on."
    if cause == "weight":
        if later_step:
            return "All that came before agrees, so look at the update, or at code that loads or sets it."
        return (
            "" if entry.step else "The runs start from different weights: check the seed and the checkpoint."
        )
    if entry.kind == "grad":
        if any(earlier.kind in ("grad_output", "grad") for earlier in before):
            return "All before it agrees, so look at its module's backward, a hook on it, or the reduction."
        return ""
    family = ("grad_output", "grad_input") if cause == "gradient" else ("input", "output")
    last = next((earlier for earlier in reversed(before) if earlier.kind in family), None)
    if cause == "gradient":
        if last is None:
            return "The forward pass agrees, so look at the loss and at how it is scaled."
        return f"The last to agree is the {last.label}, so the cause is in the backward between the two."
    if cause != "computation" or last is None:
        return ""
    if entry.slot == "loss":
        return "The outputs before it agree, so look at the loss code, its targets and its divisor."
    if entry.kind == "input":
        return f"The last to agree is the {last.label}, so the cause is in the code between the two."
    place = "this operator" if "/" in entry.name else "this module"
    if last.kind == "input" and last.name == entry.name:
        return f"Its inputs agree, so the cause is in {place}."
    return (
        f"The last to agree is the {last.label}, so the cause is in {place} or in the code between the two."
    )


def of_other_masks(entry: Entry, a: dict[str, Any], b: dict[str, Any], same_layout: bool) -> Divergence:
    cure = (
        "give both runs the same seed and the same kernels: torch.compile and fused attention draw their own"
        if same_layout
        else "split the batch alike in both"
    )
    message = (
        "The runs drew different random numbers, so their dropout masks differ. That is no module's fault, "
        f"and nothing can be compared from there on. Turn dropout off for the comparison, or {cure}."
    )
    return Divergence(entry, "dropout", message, a, b)


def of_compiler(found: Divergence, side: str, finding: Finding) -> Divergence:
    message = f"All that was recomputed before it agrees. In {side}: {finding.message}"
    return Divergence(found.entry, "compiler", message, found.a, found.b)


def of_missing_gradient(entry: Entry, found: dict[str, Any]) -> Divergence:
    has, lacks = ("A", "B") if entry.norm_b is None else ("B", "A")
    message = (
        f"{entry.name} gets a gradient in {has} and none in {lacks}, where it is frozen, detached or unused."
    )
    return Divergence(entry, "gradient", message, *((found, {}) if has == "A" else ({}, found)))


def of_series(entry: Entry, has_statistics: bool) -> Divergence:
    words = {"loss": "loss", "grad_norm": "gradient norm", "lr": "learning rate"}[entry.name]
    message = f"The {words} is {entry.norm_a:.9g} in A and {entry.norm_b:.9g} in B."
    if entry.name == "lr":
        cause, advice = "optimizer", "Look at the schedule, and at whether a resume restored it."
    elif has_statistics and entry.name == "loss":
        cause, advice = (
            "computation",
            "The recorded outputs agree, so look at the loss code, its targets and its divisor.",
        )
    else:
        cause = "gradient" if entry.name == "grad_norm" else "unknown"
        advice = (
            "To see the tensor where it begins, record both runs with "
            f"HYPERHOOKS=stats HYPERHOOKS_STEPS={max(entry.step - 1, 0)}-{entry.step}."
        )
    return Divergence(entry, cause, f"{message} {advice}", {"value": entry.norm_a}, {"value": entry.norm_b})
