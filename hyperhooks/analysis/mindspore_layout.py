"""A MindSpore layout, in the terms of the record that a DTensor's goes into."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from hyperhooks.records import Layout

FIELDS = ("device_matrix", "alias_name", "partial", "tensor_map", "rank_list")


def mesh_axes(fields: Mapping[str, Any]) -> list[list[int]]:
    """For each dimension, the mesh axes that cut it, outermost first.

    A tensor map counts the axes from the right, and -1 stands for none.
    """
    last = len(fields["device_matrix"]) - 1
    entries = (entry if isinstance(entry, Sequence) else [entry] for entry in fields["tensor_map"])
    return [[last - axis for axis in entry if axis >= 0] for entry in entries]


def layout_from(
    fields: Mapping[str, Any], shape: Sequence[int], hsdp_size: int | None, **known: Any
) -> Layout:
    """`fields` has any of `FIELDS`. `shape` is the local one, and `known` has further fields of `Layout`."""
    fields = {name: fields[name] for name in FIELDS if fields.get(name) is not None}
    extra = {name: value for name, value in fields.items() if name != "partial"}
    if hsdp_size is not None:
        extra["hsdp_effective_shard_size"] = hsdp_size
    if "alias_name" in fields:
        known["mesh_names"] = tuple(fields["alias_name"])
        extra["interleaved"] = "interleaved_parallel" in fields["alias_name"]
    reductions = fields.get("partial")
    if reductions is not None:
        known["partial"] = any(reductions) if isinstance(reductions, Sequence) else bool(reductions)
        extra["partial_reductions"] = reductions
    if "rank_list" in fields:
        known["ranks"] = tuple(fields["rank_list"])
    if "device_matrix" in fields:
        mesh = known["mesh_shape"] = tuple(fields["device_matrix"])
        known["local_shape"] = tuple(shape)
        if "tensor_map" in fields and len(fields["tensor_map"]) == len(shape):
            cuts = mesh_axes(fields)
            known["placements"] = _placements(cuts, len(mesh), reductions)
            # Interleaving and HSDP cut a tensor in ways that the map does not tell.
            if not extra.get("interleaved") and hsdp_size in (None, 1):
                parts = (math.prod(mesh[axis] for axis in axes) for axes in cuts)
                known["global_shape"] = tuple(size * count for size, count in zip(shape, parts, strict=True))
    return Layout(**known, extra=extra)


def _placements(cuts: list[list[int]], count: int, reductions: Any) -> tuple[str, ...]:
    placements = {axis: f"Shard({dim})" for dim, axes in enumerate(cuts) for axis in axes}
    for axis, reduction in enumerate(reductions if isinstance(reductions, (list, tuple)) else ()):
        if reduction:
            placements[axis] = f"Partial({reduction})"
    return tuple(placements.get(axis, "Replicate()") for axis in range(count))
