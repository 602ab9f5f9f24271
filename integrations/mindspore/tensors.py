"""Reads a MindSpore tensor's bits, so that bf16 and fp8 need no cast, which its CPU build lacks."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
from mindspore import Tensor

from hyperhooks.analysis.mindspore_layout import FIELDS, layout_from, mesh_axes
from hyperhooks.records import Layout, TensorInfo
from hyperhooks.tensors.arrays import measure_array
from hyperhooks.tensors.geometry import Place

_FP8 = {"float8e4m3fn": "float8_e4m3fn", "float8e5m2": "float8_e5m2"}
_MOST_ITEMS, _MOST_DEPTH = 256, 3


def flatten(value: Any, prefix: str = "", depth: int = 0) -> list[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        return [(prefix.removesuffix("."), value)]
    if depth > _MOST_DEPTH or not isinstance(value, (Mapping, tuple, list)):
        return []
    items = islice(value.items() if isinstance(value, Mapping) else enumerate(value), _MOST_ITEMS)
    found: list[tuple[str, Tensor]] = []
    for key, item in items:
        if len(found) < _MOST_ITEMS:
            found += flatten(item, f"{prefix}{key}.", depth + 1)
    return found


def dtype_name(tensor: Tensor) -> str:
    name = str(tensor.dtype).lower()
    return _FP8.get(name, name)


def _layout_fields(tensor: Tensor) -> dict[str, Any]:
    layout = getattr(tensor, "layout", None)
    if layout is None:
        return {}
    # `mindspore.parallel.Layout` shows its fields only through `to_dict`.
    given = layout.to_dict() if hasattr(layout, "to_dict") and not hasattr(layout, "device_matrix") else {}
    return {name: getattr(layout, name, given.get(name)) for name in FIELDS}


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _layout(tensor: Tensor) -> Layout:
    local, hsdp_size = _local(tensor), getattr(tensor, "hsdp_effective_shard_size", None)
    return layout_from(_layout_fields(tensor), local.shape, hsdp_size, device=str(local.device).lower())


def describe(tensor: Tensor) -> TensorInfo:
    local = _local(tensor)
    return TensorInfo(dtype_name(tensor), tuple(local.shape), int(local.size), _layout(tensor).dumps())


def host_copy(tensor: Tensor) -> np.ndarray:
    """The local values. A dtype that NumPy lacks comes as unsigned integers of its width."""
    local, name = _local(tensor), dtype_name(tensor)
    if "float8" not in name and name != "bfloat16":
        return np.array(local.asnumpy(), order="C")
    data = (local if local.is_contiguous() else local.contiguous()).get_bytes()
    return np.frombuffer(data, f"u{local.itemsize}").reshape(local.shape)


def measure(tensor: Tensor, values: np.ndarray, per_sample: bool, rank: int) -> bytes | None:
    """Statistics of `values`, a copy of `tensor`. None for a dtype that has no known format."""
    try:
        return measure_array(values, dtype_name(tensor), per_sample, _place(tensor, rank))[1]
    except TypeError:
        return None


def _place(tensor: Tensor, rank: int) -> Place | None:
    """Where a shard lies in the whole tensor, so that the shards' fingerprints add up."""
    layout = _layout(tensor)
    if not (
        layout.global_shape and layout.mesh_shape and layout.local_shape and rank in (layout.ranks or ())
    ):
        return None
    position = np.unravel_index((layout.ranks or ()).index(rank), layout.mesh_shape)
    whole, start = Place.whole(layout.global_shape), 0
    for axes, size, step in zip(mesh_axes(layout.extra), layout.local_shape, whole.steps, strict=True):
        block = 0
        for axis in axes:
            block = block * layout.mesh_shape[axis] + int(position[axis])
        start += block * size * step
    return whole._replace(start=start)
