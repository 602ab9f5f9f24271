"""How much of its format's range each fp16 or fp8 tensor uses."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hyperhooks.analysis.groups import Groups, text_codes
from hyperhooks.analysis.tensors import Rows
from hyperhooks.tensors.formats import FORMATS, byte_values

_EXTENTS = {
    name: (min(value for value in byte_values(name) if value > 0) if item.tabulated else 2.0**-24, item.limit)
    for name, item in FORMATS.items()
    if item.limit is not None
}
"""The smallest and the largest magnitude of each narrow format."""


class RangeUse(NamedTuple):
    """Each figure is that of the tensor's worst step and rank."""

    tensor: int
    dtype: str
    smallest: float
    limit: float
    lowest_rms: float
    peak: float
    saturated: float
    zeros: float
    non_finite: float
    """These three are shares of the elements."""


class Ranges:
    def __init__(self) -> None:
        self._worst: dict[tuple[int, str], np.ndarray] = {}

    def add(self, rows: Rows) -> None:
        codes, texts = text_codes(rows.table["dtype"])
        dtypes = texts.to_pylist()
        narrow = np.array([dtype in _EXTENTS for dtype in dtypes])[codes] & ~np.isnan(rows["norm"])
        if not narrow.any():
            return
        numel = np.maximum(rows["numel"], 1)
        figures = [
            -rows.rms,
            np.fmax(np.abs(rows["min"]), np.abs(rows["max"])),
            *(count / numel for count in (rows["saturated"], rows["zeros"], rows["nan"] + rows["inf"])),
        ]
        tensors, codes = rows.tensor[narrow], codes[narrow]
        groups = Groups.by(tensors, codes)
        worst = np.column_stack([groups.reduce(np.fmax, figure[narrow], np.nan) for figure in figures])
        for place, found in zip(groups.earliest(), worst, strict=True):
            key = int(tensors[place]), dtypes[codes[place]]
            self._worst[key] = np.fmax(self._worst.get(key, found), found)

    def fullest_first(self) -> list[RangeUse]:
        uses = []
        for (tensor, dtype), worst in self._worst.items():
            negated_rms, *rest = np.nan_to_num(worst).tolist()
            uses.append(RangeUse(tensor, dtype, *_EXTENTS[dtype], abs(negated_rms), *rest))
        return sorted(uses, key=lambda use: (not use.non_finite, -use.peak / use.limit, -use.saturated))
