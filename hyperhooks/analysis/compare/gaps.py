"""One step's pairs, measured and made ready for the judge."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from hyperhooks.analysis.compare.frames import Catalog, Frame
from hyperhooks.analysis.compare.pairs import Pairs, distance, mismatched, relative, same_bits, size
from hyperhooks.analysis.compare.result import Entry, Status
from hyperhooks.analysis.compare.tolerance import Gap, StepScales, floor_of
from hyperhooks.analysis.compare.values import ValueErrors, value_errors
from hyperhooks.analysis.merge import STATE_KINDS
from hyperhooks.files import InputError
from hyperhooks.records import SAVED_ROOT
from hyperhooks.store import Run

Judged = dict[int, tuple[Status, float | None]]
"""By row, the status and the limit of each pair whose bits differ."""


class Gaps:
    """How far apart the partners of one step are. The pairs are in execution order."""

    def __init__(self, pairs: Pairs, catalog: Catalog) -> None:
        self.pairs, self.catalog = pairs, catalog
        a, b = pairs.a, pairs.b
        self.same, self.mismatched = same_bits(a, b), mismatched(a, b)
        # An activation may be viewed in another shape, but a weight has its own.
        self.mismatched |= (a["shape"] != b["shape"]) & catalog.of_kind(a, *STATE_KINDS)
        self.same &= ~self.mismatched
        self.checked = a["has_checksum"] & b["has_checksum"]
        self.distance, self.size = np.fmax(distance(a, b), 0), np.fmax(size(a, b), 0)
        self.floors = np.maximum(floors(a, catalog), floors(b, catalog))
        self.is_data = _is_data(a, catalog, self.floors)
        self.value_errors: dict[int, ValueErrors] = {}

    def read_values(self, a: Run, b: Run) -> None:
        """Where both runs saved a tensor, its true distance takes the estimate's place."""
        saved = (self.pairs.a["values"] > 0) & (self.pairs.b["values"] > 0)
        rows = np.flatnonzero(saved & ~(self.same & self.checked) & ~self.mismatched)
        for row in sorted(rows.tolist(), key=self.pairs.a["rank"].__getitem__):  # file after file
            with suppress(InputError):  # a file that is missing or damaged leaves the statistics
                tensors = [
                    run.values(str(self.catalog.texts.items[frame["values"][row]]), int(frame["rank"][row]))
                    for run, frame in ((a, self.pairs.a), (b, self.pairs.b))
                ]
                if errors := value_errors(*tensors):
                    self.value_errors[row] = errors
                    self.distance[row] = errors.distance
                    self.size[row] = np.fmax(self.pairs.a["norm"][row], self.pairs.b["norm"][row])
                    self.mismatched[row] = not errors.same_non_finite
                    equal = not (
                        errors.distance or self.mismatched[row] or tensors[0].dtype != tensors[1].dtype
                    )
                    self.same[row] = equal and not self.checked[row]  # a checksum tells 0 from -0

    def unequal(self, start: int, end: int) -> Iterator[tuple[int, Gap]]:
        rows = start + np.flatnonzero(~self.same[start:end])
        a, b = self.pairs.a, self.pairs.b
        zeros = np.where((a["zeros"] < 0) | (b["zeros"] < 0), 0, np.abs(a["zeros"] - b["zeros"]))
        with np.errstate(all="ignore"):
            norms = np.abs(a["norm"] - b["norm"])
        columns = (a["tensor"], a["shape"], self.floors, a["numel"], self.distance, self.size, norms, zeros)
        values = (column[rows].tolist() for column in (*columns, self.is_data))
        for row, tensor, shape, floor, numel, *rest in zip(rows.tolist(), *values, strict=True):
            dimensions = sum(side > 1 for side in self.catalog.shapes.items[shape])
            yield row, Gap(self.catalog.tensors[tensor], floor, numel, dimensions, *rest)

    def entries(self, judged: Judged, rows: Any = slice(None)) -> list[Entry]:
        a, b = self.pairs.a, self.pairs.b
        errors = np.where(self.mismatched, np.nan, relative(self.distance, self.size))
        places = (a[name] for name in ("step", "rank", "tensor", "micro", "call"))
        columns = (
            column[rows].tolist() for column in (np.arange(len(a)), *places, errors, a["norm"], b["norm"])
        )
        found = []
        for row, step, rank, tensor, micro, call, error, *norms in zip(*columns, strict=True):
            status, limit = judged.get(row, ("identical", None))
            measured = list(map(known, (error, limit, *norms)))
            if exact := self.value_errors.get(row):
                measured += exact.cosine, exact.max_abs_error, exact.max_rel_error
            cells: list[Any] = [step, rank, *self.catalog.tensors[tensor], micro, call, status, *measured]
            found.append(Entry(*cells))
        return found


def lone_entries(frame: Frame, side: int, catalog: Catalog) -> list[Entry]:
    """For rows that only one of the runs has."""
    columns = (frame[name].tolist() for name in ("step", "rank", "tensor", "micro", "call", "norm"))
    entries = []
    for step, rank, tensor, micro, call, norm in zip(*columns, strict=True):
        entry = Entry(step, rank, *catalog.tensors[tensor])._replace(micro=micro, call=call)
        entries.append(
            entry._replace(status="only-b", norm_b=known(norm))
            if side
            else entry._replace(status="only-a", norm_a=known(norm))
        )
    return entries


def known(value: float | None) -> float | None:
    """None for the NaN that stands for an unknown value in a frame."""
    return None if value is None or math.isnan(value) else value


def floors(frame: Frame, catalog: Catalog) -> np.ndarray:
    """For each row, the relative error that rounding in its dtype can cause."""
    dtypes, places = np.unique(frame["dtype"], return_inverse=True)
    return np.array([floor_of(str(catalog.texts.items[dtype])) for dtype in dtypes], float)[places]


def _is_data(frame: Frame, catalog: Catalog, floor: np.ndarray) -> np.ndarray:
    """What the loop hands to a model, unless it may be what another model has just made."""
    inputs = catalog.where(frame, lambda tensor: tensor.kind == "input" and not tensor.is_operator)
    inputs &= frame["parent"] == 0
    outputs = catalog.where(frame, lambda tensor: tensor.kind == "output" and tensor.root != SAVED_ROOT)
    first_output = np.full(frame["micro"].max(initial=0) + 1, len(frame))
    np.minimum.at(first_output, frame["micro"][outputs], np.flatnonzero(outputs))
    return inputs & ((floor == 0) | (np.arange(len(frame)) < first_output[frame["micro"]]))


class Scales:
    """Follows one run's weights and gradients from step to step."""

    def __init__(self, rates: dict[int, float]) -> None:
        self._rates = rates
        self._weights: Frame | None = None
        self._step = 0

    def at(self, step: int, frame: Frame, catalog: Catalog, floor: np.ndarray) -> StepScales:
        activations = catalog.of_kind(frame, "output", "grad_output")
        gradients = frame[catalog.of_kind(frame, "grad")]
        return StepScales(
            float(floor[activations].max(initial=0)),
            self._travel(step, frame[catalog.of_kind(frame, "param")]),
            _typical(gradients["norm"], gradients["numel"]),
        )

    def _travel(self, step: int, weights: Frame) -> float:
        earlier, since = self._weights, self._step
        self._weights, self._step = weights, step
        if earlier is not None and np.array_equal(earlier["tensor"], weights["tensor"]):
            comparable = (earlier["rank"] == weights["rank"]) & ~np.isnan(weights["sketch"][:, 0])
            if travel := _typical(distance(earlier, weights)[comparable], weights["numel"][comparable]):
                return travel
        # Adam moves each element by about its rate.
        rate = self._rates.get(max(step - 1, 0), 1e-3)
        return (
            rate * (step - since)
            if step - since > 10**4
            else sum(self._rates.get(past, rate) for past in range(since, step))
        )


def _typical(norms: np.ndarray, numel: np.ndarray) -> float:
    moving = (norms > 0) & (numel > 0)
    return float(np.median(norms[moving] / np.sqrt(numel[moving]))) if moving.any() else 0.0
