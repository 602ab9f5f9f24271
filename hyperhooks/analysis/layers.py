"""How each tensor of a run fares over the steps: the numbers behind the heat maps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hyperhooks.analysis.tensors import GRADIENT_KINDS, Catalog, Rows, Window
from hyperhooks.records import SKETCH_SIZE
from hyperhooks.store.schema import is_valid, to_numpy

MOST_COLUMNS = 400


class Grid:
    """The largest value of each tensor in each column of steps. NaN stands for nothing recorded."""

    def __init__(self, columns: int) -> None:
        self.cells: np.ndarray = np.zeros((0, columns), np.float32)

    def add(self, tensors: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        self._grow(int(tensors.max(initial=-1)) + 1)
        largest = np.finfo(np.float32).max
        np.fmax.at(self.cells, (tensors, columns), np.minimum(values, largest).astype(np.float32))

    def rows(self, tensors: Sequence[int]) -> np.ndarray:
        self._grow(max(tensors, default=-1) + 1)
        return self.cells[list(tensors)]

    @property
    def recorded(self) -> list[int]:
        return np.flatnonzero(~np.isnan(self.cells).all(1)).tolist()

    def _grow(self, rows: int) -> None:
        if rows > len(self.cells):
            self.cells = np.pad(self.cells, ((0, rows - len(self.cells)), (0, 0)), constant_values=np.nan)


class NonFinite(NamedTuple):
    step: int
    tensor: int
    rank: int
    nan: int
    inf: int


class Layers:
    """`starts` has the first step of each column. With `loss_is_scaled`, a gradient may overflow."""

    def __init__(self, catalog: Catalog, steps: Sequence[int], loss_is_scaled: bool) -> None:
        recorded = np.array(steps, np.int64)
        width = max(1, -(-len(recorded) // MOST_COLUMNS))
        self.starts = recorded[::width]
        self.ends = np.append(recorded[width - 1 : -1 : width], recorded[-1:])
        self.gradient, self.activation, self.update, self.non_finite = (
            Grid(len(self.starts)) for _ in range(4)
        )
        self.first_non_finite: NonFinite | None = None
        self._catalog = catalog
        self._loss_is_scaled = loss_is_scaled
        self._began_infinite: np.ndarray = np.zeros(0, bool)
        self._last_weights = (np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros((0, SKETCH_SIZE + 1)))

    def column_of(self, steps: np.ndarray) -> np.ndarray:
        return np.maximum(np.searchsorted(self.starts, steps, side="right") - 1, 0)

    def add(self, window: Window) -> None:
        local, whole = window
        is_float = np.array(["float" in tensor.dtype for tensor in self._catalog.tensors])
        self._fill(self.gradient, whole, self._catalog.of_kind("grad"), whole["norm"])
        self._fill(self.activation, whole, self._catalog.of_kind("output") & is_float, whole.rms)
        self._fill(self.update, whole, self._catalog.of_kind("update"), self._over_weight_norm(whole))
        counts = np.where(is_valid(local.table["nan"]), local["nan"] + local["inf"], np.nan)
        self._fill(self.non_finite, local, is_float | (self._peak_counts(local, counts) > 0), counts)
        self.first_non_finite = self.first_non_finite or self._find_non_finite(local)

    def _fill(self, grid: Grid, rows: Rows, tensors: np.ndarray, values: np.ndarray) -> None:
        chosen = tensors[rows.tensor]
        grid.add(rows.tensor[chosen], self.column_of(rows["step"][chosen]), values[chosen])

    def _peak_counts(self, rows: Rows, counts: np.ndarray) -> np.ndarray:
        return np.bincount(rows.tensor, np.nan_to_num(counts), len(self._catalog.tensors))

    def _over_weight_norm(self, rows: Rows) -> np.ndarray:
        """Each row's norm over that of the parameter of its name, in the same step."""
        catalog = self._catalog
        weights = (catalog.find(tensor.root, tensor.name, "param") for tensor in catalog.tensors)
        weight = np.array([-1 if number is None else number for number in weights])[rows.tensor]
        offsets = np.unique(rows["step"], return_inverse=True)[1] * (len(catalog.tensors) + 1)
        keys, wanted = offsets + rows.tensor, offsets + weight
        order = np.argsort(keys)
        partner = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
        return _ratio(rows["norm"], np.where(keys[partner] == wanted, rows["norm"][partner], 0))

    def estimate_updates(self, weights: Rows) -> None:
        """From how far each weight's sketch moves until the next recorded step, per step."""
        sketched = is_valid(weights.table["sketch"]) & (weights["nan"] + weights["inf"] == 0)
        sketches = np.zeros((len(sketched), SKETCH_SIZE))
        flat = to_numpy(weights.table["sketch"].combine_chunks().flatten())
        sketches[is_valid(weights.table["sketch"])] = flat.reshape(-1, SKETCH_SIZE)
        fresh = (weights.tensor, weights["step"], np.column_stack([weights["norm"], sketches]))
        parts = [
            np.concatenate([old, new[sketched]]) for old, new in zip(self._last_weights, fresh, strict=True)
        ]
        tensor, step, values = (part[np.lexsort((parts[1], parts[0]))] for part in parts)
        goes_on = np.append(tensor[1:] == tensor[:-1], False)[: len(tensor)]
        self._last_weights = (tensor[~goes_on], step[~goes_on], values[~goes_on])
        before = np.flatnonzero(goes_on)
        with np.errstate(all="ignore"):
            moved = np.linalg.norm(values[before + 1, 1:] - values[before, 1:], axis=1)
        ratio = _ratio(moved, values[before, 0] * (step[before + 1] - step[before]))
        self.update.add(tensor[before], self.column_of(step[before]), ratio)

    def _find_non_finite(self, rows: Rows) -> NonFinite | None:
        """Infinities do not count in a tensor that had them from the start, as a mask has."""
        known, step = len(self._began_infinite), rows["step"]
        first_step = np.full(len(self._catalog.tensors), np.iinfo(np.int64).max)
        np.minimum.at(first_step, rows.tensor, step)
        began = np.zeros(len(first_step), bool)
        began[rows.tensor[(step == first_step[rows.tensor]) & (rows["inf"] > 0)]] = True
        self._began_infinite = np.append(self._began_infinite, began[known:])
        bad = (rows["nan"] > 0) | ((rows["inf"] > 0) & ~self._began_infinite[rows.tensor])
        if self._loss_is_scaled:
            bad &= ~self._catalog.of_kind(*GRADIENT_KINDS)[rows.tensor]
        places = np.flatnonzero(bad)
        if not len(places):
            return None
        first = places[np.lexsort((rows["order"][places], step[places]))[0]]
        found = (step, rows.tensor, rows["rank"], rows["nan"], rows["inf"])
        return NonFinite(*(int(column[first]) for column in found))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """NaN where `whole` is 0, as for a bias that starts there."""
    with np.errstate(all="ignore"):
        return np.where(whole > 0, part / whole, np.nan)
