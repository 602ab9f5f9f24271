"""Which shard of a distributed tensor each rank holds, from the layouts in a run."""

from __future__ import annotations

import json
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hyperhooks.analysis.groups import Groups

_WHOLE_VALUES = ("Replicate", "Shard", "StridedShard")


class Mesh(NamedTuple):
    shape: tuple[int, ...]
    """Of the whole tensor."""
    ranks: tuple[int, ...]
    positions: dict[int, int]
    """For each rank, which shard it holds."""
    partial: bool


@lru_cache(maxsize=1024)
def parse_mesh(text: str) -> Mesh | None:
    """None for a plain tensor, and for a layout that makes no sense."""
    try:
        layout = json.loads(text)
        cuts = list(zip(layout["mesh_shape"], layout["placements"], strict=True))
        shape, ranks = tuple(layout["global_shape"]), tuple(layout["ranks"])
        if not all(type(size) is int and 0 <= size < 2**62 for size in (*shape, math.prod(shape))):
            return None
        partial = any(size > 1 and not placement.startswith(_WHOLE_VALUES) for size, placement in cuts)
        return Mesh(shape, *_shard_numbers(ranks, tuple(cuts)), partial)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
        return None


@lru_cache(maxsize=1024)
def _shard_numbers(
    ranks: tuple[int, ...], cuts: tuple[tuple[int, str], ...]
) -> tuple[tuple[int, ...], dict[int, int]]:
    """`ranks` itself, so that equal meshes share one tuple, and each rank's shard."""
    sizes = [size for size, _ in cuts]
    coordinates = np.unravel_index(np.arange(len(ranks)), sizes)
    cut = [
        axis * (not placement.startswith("Replicate"))
        for axis, (_, placement) in zip(coordinates, cuts, strict=True)
    ]
    return ranks, dict(zip(ranks, np.ravel_multi_index(cut, sizes).tolist(), strict=True))


def locate(meshes: list[Mesh | None], layout: np.ndarray, rank: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row: who holds its copy (a rank, or a mesh as a negative number), and which shard it is."""
    if not any(meshes):
        return rank, np.zeros(len(rank), np.int32)
    known: dict[tuple[int, ...], int] = {}
    holders = [known.setdefault(mesh.ranks, -1 - len(known)) if mesh else 0 for mesh in meshes]
    holder = np.array(holders)[layout]
    pairs = Groups.by(layout, rank)
    sample = pairs.first(rank)
    positions = [
        mesh.positions.get(member, -1) if (mesh := meshes[code]) else 0
        for code, member in zip(layout[sample].tolist(), rank[sample].tolist(), strict=True)
    ]
    return np.where(holder < 0, holder, rank), np.array(positions)[pairs.ids]
