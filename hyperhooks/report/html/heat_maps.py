"""The heat maps: a row for each tensor in model order, a column for each recorded step or stretch of them."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hyperhooks.analysis.layers import Grid
from hyperhooks.analysis.survey import Survey
from hyperhooks.analysis.tensors import ancestry
from hyperhooks.findings import printable
from hyperhooks.report.html import cells, notes
from hyperhooks.report.html.cells import Labels

_MOST_ROWS = 2_000
_MOST_CELLS = 80_000
_OF_PARAMETERS = ("param", "grad", "update")
_ESTIMATE = (
    "An estimate, good to a factor of about 2: how far each weight moved until the next recorded step, per "
    "step, judged by its sketch. Updates that cancel make it too low. HYPERHOOKS=stats,state measures it."
)
_NO_UPDATES = "This needs updates, or weights at two steps. HYPERHOOKS=stats,state records them."
_EVERY_STEP = "HYPERHOOKS=stats takes them on every step."


class BadCell(NamedTuple):
    step: int
    tensors: set[int]
    text: str


class HeatMaps(NamedTuple):
    data: list[dict[str, Any]]
    bad_cell: str
    extent: str


def heat_maps(survey: Survey) -> HeatMaps:
    if not survey.steps:
        return HeatMaps([], "", f"No tensor statistics were recorded. {_EVERY_STEP}")
    layers, trees = survey.layers, notes.trees(survey.run)
    builder = _Builder(survey, trees)
    blank = _weights_without_gradient(survey, trees)
    gradient_note = "The norm of each gradient, before clipping." + " A blank row got none." * bool(blank)
    update_note = _ESTIMATE if survey.updates_are_estimated else "Each update's norm over its weight's."
    maps = [
        builder.build("Gradient norm", layers.gradient, layers.gradient.recorded + blank, gradient_note),
        builder.build("Activation size", layers.activation, None, "The root mean square of each output."),
        builder.build("Update / weight", layers.update, None, update_note, if_empty=_NO_UPDATES),
        builder.build("NaN and inf", layers.non_finite, _counted(survey), "How many, on the worst rank."),
    ]
    sparse = f"{len(survey.steps):,} of {survey.run.steps:,} steps have statistics. {_EVERY_STEP}"
    extent = sparse if len(survey.steps) < survey.run.steps else ""
    return HeatMaps(maps, builder.bad.text if builder.bad else "", extent)


def _counted(survey: Survey) -> list[int]:
    """Outputs and gradients, and any other tensor that was ever not finite."""
    grid = survey.layers.non_finite
    affected = np.count_nonzero(np.nan_to_num(grid.rows(grid.recorded)), axis=1)
    always = survey.catalog.of_kind("output", "grad")
    return [index for index, hit in zip(grid.recorded, affected, strict=True) if hit or always[index]]


def _weights_without_gradient(survey: Survey, trees: Sequence[notes.Tree]) -> list[int]:
    catalog = survey.catalog
    trainable = dict.fromkeys(
        (tree.root, item.name) for tree in trees for item in tree.parameters if item.trainable
    )
    found = (catalog.find(*name, "param") for name in trainable if catalog.find(*name, "grad") is None)
    return [index for index in found if index is not None]


def _first_bad_cell(survey: Survey, labels: Labels) -> BadCell | None:
    """The earlier of the first NaN and the first error, or else warning, that names a part of the model."""
    found = []
    if first := survey.layers.first_non_finite:
        rank = f", rank {first.rank}" if survey.run.ranks > 1 else ""
        counts = f"{first.nan:,} NaN and {first.inf:,} infinite values"
        text = f"step {first.step:,}{rank}, {labels.full(first.tensor)}, with {counts}"
        found.append(BadCell(first.step, {first.tensor}, text))
    inside: dict[str, set[int]] = {}
    alarms = [item for item in survey.run.findings if item.is_alarm and item.step is not None]
    for index, tensor in enumerate(survey.catalog.tensors if alarms else ()):
        for prefix in ancestry(tensor.name):
            inside.setdefault(prefix, set()).add(index)
    for finding in sorted(alarms, key=lambda item: item.severity != "error"):
        root, members = finding.facts.get("root"), inside.get(finding.name_in_model, ())
        if tensors := {index for index in members if root in (None, survey.catalog.tensors[index].root)}:
            text = cells.short(f"step {finding.step:,}, {finding.owner_fqn}, named by {finding.code}", 400)
            found.append(BadCell(finding.step or 0, tensors, text))
            break
    return min(found, key=lambda cell: cell.step, default=None)


def _model_order(survey: Survey, trees: Sequence[notes.Tree]) -> list[tuple[float, ...]]:
    """A sort key for each tensor: modules as they ran, or else were defined, and each after its parts."""
    places: dict[tuple[str, str], int] = {}

    def key(root: str, name: str) -> tuple[float, ...]:
        path = (places.setdefault((root, prefix), len(places)) for prefix in ("", *ancestry(name)))
        return (*path, np.inf)

    for tensor in survey.catalog.tensors:
        if tensor.kind == "output":
            key(tensor.root, tensor.name)
    for tree in trees:
        for module in tree.modules:
            key(tree.root, module.name)
    return [key(tensor.root, tensor.name) for tensor in survey.catalog.tensors]


class _Builder:
    def __init__(self, survey: Survey, trees: Sequence[notes.Tree]) -> None:
        self._layers = survey.layers
        self._tensors = survey.catalog.tensors
        self._labels = Labels(survey.catalog)
        self._types = {(tree.root, module.name): module.type for tree in trees for module in tree.modules}
        self._order = _model_order(survey, trees)
        self.bad = _first_bad_cell(survey, self._labels)

    def build(
        self,
        title: str,
        grid: Grid,
        tensors: list[int] | None,
        note: str,
        if_empty: str = "None was recorded.",
    ) -> dict[str, Any]:
        """A cell is NaN where nothing was recorded, and infinite where the tensor was not finite."""
        rows = sorted(grid.recorded if tensors is None else tensors, key=self._order.__getitem__)
        counts = grid is self._layers.non_finite
        found = {"title": title, "note": note, "counts": counts}
        if not rows:
            return {**found, "rows": [], "note": if_empty}
        values = grid.rows(rows)
        if not counts:
            values[self._layers.non_finite.rows(rows) > 0] = np.inf
        height = -(-len(rows) // _MOST_ROWS)
        groups = [rows[start : start + height] for start in range(0, len(rows), height)]
        values = np.fmax.reduceat(values, range(0, len(rows), height), axis=0)
        values, columns = self._narrowed(values)
        values, mark = self._marked(values, groups, columns)
        if height > 1 or any(first < last for first, last in columns):
            found["note"] = f"{note} A cell has the largest of the values that it stands for."
        packed = base64.b64encode(values.astype("<f4").tobytes()).decode()
        labels = [self._describe(group, counts) for group in groups]
        return {**found, "rows": labels, "columns": columns, "cells": packed, "mark": mark}

    def _narrowed(self, values: np.ndarray) -> tuple[np.ndarray, list[tuple[int, int]]]:
        starts, ends = self._layers.starts, self._layers.ends
        width = -(-values.size // _MOST_CELLS)
        firsts = np.arange(0, len(starts), width)
        lasts = np.minimum(firsts + width, len(starts)) - 1
        columns = list(zip(starts[firsts].tolist(), ends[lasts].tolist(), strict=True))
        return np.fmax.reduceat(values, firsts, axis=1), columns

    def _marked(
        self, values: np.ndarray, groups: list[list[int]], columns: list[tuple[int, int]]
    ) -> tuple[np.ndarray, dict[str, Any] | None]:
        """A bad step that has no statistics gets a blank column, so that no healthy cell is marked."""
        bad = self.bad
        rows = [place for place, group in enumerate(groups) if bad and not bad.tensors.isdisjoint(group)]
        if bad is None or not rows:
            return values, None
        column = sum(last < bad.step for _, last in columns)
        if column == len(columns) or columns[column][0] > bad.step:
            columns.insert(column, (bad.step, bad.step))
            values = np.insert(values, column, np.nan, axis=1)
        return values, {"rows": rows, "column": column}

    def _describe(self, group: list[int], with_kind: bool) -> tuple[str, str]:
        label = self._labels.full if with_kind else self._labels.bare
        if group[1:]:
            bad = (index for index in group if self.bad and index in self.bad.tensors)
            return label(next(bad, group[0])), f"one of {len(group)}, {label(group[0])} to {label(group[-1])}"
        tensor = self._tensors[group[0]]
        # As in the module tree, so that one search finds a tensor in both.
        kind = "parameter" if tensor.kind in _OF_PARAMETERS else self._types.get((tensor.root, tensor.name))
        facts = ", ".join(filter(None, [kind, tensor.dtype, cells.shape(tensor.shape)]))
        return label(group[0]), printable(cells.short(facts))
