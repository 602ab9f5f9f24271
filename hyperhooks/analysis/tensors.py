"""Reads the statistics table a few steps at a time, and numbers its tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hyperhooks.analysis import merge
from hyperhooks.analysis.groups import Groups
from hyperhooks.store import Run
from hyperhooks.store.schema import to_numpy

_COLUMNS = (*merge.COLUMNS, "dtype", "order")
_WINDOW_ROWS = 400_000
GRADIENT_KINDS = ("grad", "grad_output")


class SeenTensor(NamedTuple):
    """A tensor as it recurs over steps, ranks, micro-batches and calls, described as first seen."""

    root: str
    name: str
    kind: str
    slot: str
    dtype: str
    shape: list[int]
    layout: str


class Catalog:
    """Tensors are numbered in order of first appearance."""

    def __init__(self) -> None:
        self.tensors: list[SeenTensor] = []
        self._numbers: dict[tuple[str, ...], int] = {}

    def number(self, table: pa.Table) -> np.ndarray:
        """The number of each row's tensor."""
        groups = Groups.by_text(table.select(SeenTensor._fields[:4])).in_order()
        found = []
        for tensor in map(SeenTensor._make, groups.earliest_rows(table.select(SeenTensor._fields))):
            found.append(self._numbers.setdefault(tensor[:4], len(self.tensors)))
            if found[-1] == len(self.tensors):
                self.tensors.append(tensor)
        return np.array(found)[groups.ids]

    def find(self, root: str, name: str, kind: str, slot: str = "") -> int | None:
        return self._numbers.get((root, name, kind, slot))

    def of_kind(self, *kinds: str) -> np.ndarray:
        """For each tensor, whether it is of one of these kinds."""
        return np.array([tensor.kind in kinds for tensor in self.tensors], bool)


@dataclass
class Rows:
    """Rows of the statistics table. A column comes as an array, with NaN for a float that was not read."""

    table: pa.Table
    tensor: np.ndarray

    def __getitem__(self, column: str) -> np.ndarray:
        values = self.table[column]
        return to_numpy(values, np.nan if pa.types.is_floating(values.type) else 0)

    @property
    def rms(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self["norm"] / np.sqrt(self["numel"] - self["nan"] - self["inf"])


class Window(NamedTuple):
    local: Rows
    """As each rank recorded them."""
    whole: Rows
    """Merged over the ranks."""


def plan_windows(run: Run, steps: Sequence[int]) -> list[Sequence[int]]:
    """`steps` in stretches that fit into memory."""
    samples = {steps[0], steps[len(steps) // 2], steps[-1]} if steps else ()
    rows = max((len(run.stats(step, columns="step")) for step in samples), default=1)
    size = max(1, _WINDOW_ROWS // max(rows, 1))
    return [steps[start : start + size] for start in range(0, len(steps), size)]


def read_window(
    run: Run, catalog: Catalog, steps: Sequence[int], kinds: str | None = None, more: Sequence[str] = ()
) -> Window | None:
    table = run.stats(steps, kinds=kinds, columns=[*_COLUMNS, *more], encoded=True)
    if not len(table):
        return None
    local = Rows(table, catalog.number(table))
    if len(run.recorded_ranks) == 1:
        return Window(local, local)
    merged = merge.merge(table)
    return Window(local, Rows(merged, catalog.number(merged)))


def ancestry(name: str) -> Iterator[str]:
    """The modules that hold `name`, outermost first, and then itself."""
    path, slash, _ = name.partition("/")
    parts = path.split(".", 32) if path else []
    yield from (".".join(parts[:depth]) for depth in range(1, len(parts) + 1))
    if slash:
        yield name
