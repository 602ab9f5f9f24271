"""Where padding could make two partners differ, compares their real tokens instead."""

from __future__ import annotations

import numpy as np

from hyperhooks.analysis.compare.frames import Catalog, Frame
from hyperhooks.analysis.compare.pairs import Pairs, same_bits
from hyperhooks.records import Padding


def without_padding(pairs: Pairs, catalog: Catalog, reshaped: np.ndarray) -> tuple[Pairs, np.ndarray]:
    """The pairs that can be compared, and which of them now stand for real tokens alone.

    `reshaped` marks those whose samples have another size in A than in B.
    """
    a, b = pairs.a, pairs.b
    if not (a["padding"].any() and b["padding"].any()):  # one run had no mask, or did not record it
        return pairs, np.zeros(len(a), bool)
    kinds = np.stack([a["padding"], b["padding"]])
    holds_padding = np.isin(kinds, (Padding.MASKED, Padding.MIXED)).any(0)
    affected = (holds_padding | (reshaped & kinds.any(0))) & ~same_bits(a, b)
    with np.errstate(all="ignore"):
        widths = [frame["unpadded"]["numel"] / frame["unpadded"]["tokens"] for frame in (a, b)]
    unpadded = affected & np.isin(kinds, (Padding.NONE, Padding.MASKED)).all(0) & (widths[0] == widths[1])
    kept = unpadded | ~affected
    catalog.padded_only.update(a["tensor"][~kept].tolist())
    a, b, unpadded = a[kept], b[kept], unpadded[kept]
    for frame in (a, b):
        _take_real_tokens(frame, unpadded, catalog)
    return pairs._replace(a=a, b=b), unpadded


def _take_real_tokens(frame: Frame, rows: np.ndarray, catalog: Catalog) -> None:
    found = frame["unpadded"][rows]
    for name in ("numel", "nan", "zeros", "norm", "sketch"):
        frame[name][rows] = found[name]
    shapes = ((int(tokens), int(numel // tokens)) for tokens, numel in found[["tokens", "numel"]].tolist())
    frame["shape"][rows] = [catalog.shapes.number(shape) for shape in shapes]
    for name, unknown in (("min", np.nan), ("max", np.nan), ("mean", np.nan), ("inf", 0), ("values", 0)):
        frame[name][rows] = unknown
    frame["has_checksum"][rows] = False
