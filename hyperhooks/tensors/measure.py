"""Describing and measuring one torch tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.modes import function_modes_apply, no_function_modes
from hyperhooks._torch.tensors import jagged_values
from hyperhooks.records import Layout, TensorInfo
from hyperhooks.tensors import kernel, operators, shards
from hyperhooks.tensors.formats import PACKED_FLOAT4
from hyperhooks.tensors.geometry import Place, plan, reach
from hyperhooks.tensors.packed import EMPTY, merge
from hyperhooks.tensors.unwrap import (
    PLAIN_TYPES,
    TORCH_FORMATS,
    dtype_name,
    has_memory,
    is_distributed,
    local,
    readable,
    unobserved,
)

__all__ = ["describe", "local", "measure"]

_CACHE_SIZE = 8192
_CPU = torch.device("cpu")
_run = kernel.load().measure
_thread_count = torch.get_num_threads
_distributed_infos: dict[tuple[Any, ...], TensorInfo] = {}


def measure(
    tensor: Tensor, per_sample: bool = False, fingerprint: bool = True
) -> tuple[TensorInfo, bytes | Tensor | None]:
    """The description, and `PACKED` bytes, or a device tensor for `Fetch`, or None if there are no values.

    With `per_sample` the sketch's index restarts at each index of dimension 0. Without `fingerprint` the
    checksum and the sketch are zero.
    """
    # This runs a thousand times a step, so a plain CPU tensor takes no detour.
    if type(tensor) in PLAIN_TYPES and not function_modes_apply() and tensor.is_cpu and not tensor.is_neg():
        try:
            info, walk, width, span = _prepare(tensor.dtype, tensor.shape, tensor.stride())
        except RuntimeError:  # nested or compressed sparse
            pass
        else:
            if walk and has_memory(tensor, span, width):
                return info, _run(tensor.data_ptr(), walk, per_sample, fingerprint, _thread_count())
            if walk and not span:  # such as the start of every key-value cache
                return info, EMPTY
    with unobserved():
        return _describe(tensor), _measure_any(tensor, per_sample, fingerprint)


def describe(tensor: Tensor) -> TensorInfo:
    """Dtype, shape and layout. No value is read."""
    with no_function_modes():
        if type(tensor) in PLAIN_TYPES:
            return _describe_local(tensor)
    with unobserved():
        return _describe(tensor)


@lru_cache(maxsize=_CACHE_SIZE)
def _prepare(
    dtype: torch.dtype, shape: Sequence[int], strides: tuple[int, ...], place: Place | None = None
) -> tuple[TensorInfo, bytes, int, int]:
    """A strided CPU tensor's description, its plan if the kernel reads it, its item size and its reach."""
    info = _info(dtype, tuple(shape), strides, _CPU, torch.strided)
    form = TORCH_FORMATS.get(dtype)
    if form is None:
        return info, b"", 0, 0
    walk = plan(form, shape, [stride * form.width for stride in strides], place or Place.whole(shape))
    return info, walk, form.width, reach(shape, strides)


@lru_cache(maxsize=_CACHE_SIZE)
def _info(
    dtype: torch.dtype,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    device: torch.device,
    storage: torch.layout | str,
) -> TensorInfo:
    name = dtype_name(dtype)
    layout = Layout(str(device), strides, str(storage).removeprefix("torch.").lstrip("_"))
    numel = 0 if -1 in shape else math.prod(shape) * (2 if name == PACKED_FLOAT4 else 1)
    return TensorInfo(name, shape, numel, layout.dumps())


def _known(sizes: Sequence[int]) -> tuple[int, ...]:
    """A fake tensor's symbolic sizes become -1: asking for their values would add guards."""
    return tuple([size if type(size) is int else -1 for size in sizes])


def _describe_local(tensor: Tensor) -> TensorInfo:
    dtype, device, layout = tensor.dtype, tensor.device, tensor.layout
    if layout == torch.jagged:
        return _info(dtype, _known(jagged_values(tensor).shape), None, device, layout)
    if tensor.is_nested:
        return _info(dtype, (tensor.numel(),), None, device, "nested")
    strides = _known(tensor.stride()) if layout == torch.strided else None
    return _info(dtype, _known(tensor.shape), strides, device, layout)


def _describe(tensor: Any) -> TensorInfo:
    info = _describe_local(local(tensor, wait=False))
    if not is_distributed(tensor):
        return info
    # Keyed by value, since a mesh in a cache would keep its process groups alive.
    key = (info, _known(tensor.shape), tuple(tensor.placements), hash(tensor.device_mesh))
    if (known := _distributed_infos.get(key)) is None:
        if len(_distributed_infos) >= _CACHE_SIZE:
            _distributed_infos.clear()
        fields = {**vars(Layout.loads(info.layout)), **shards.mesh_fields(tensor), "local_shape": info.shape}
        known = _distributed_infos[key] = info._replace(layout=Layout(**fields).dumps())
    return known


def _measure_any(tensor: Tensor, per_sample: bool, fingerprint: bool) -> bytes | Tensor | None:
    values = readable(local(tensor))
    if values is None:
        return None
    if values.numel() == 0:
        return EMPTY
    if values.is_sparse:
        records = operators.measure_sparse(values, Place.whole(values.shape), per_sample, fingerprint)
    else:
        whole = not is_distributed(tensor)
        blocks = [(values, Place.whole(values.shape))] if whole else shards.blocks(tensor, values)
        if values.is_cpu and values.dtype in TORCH_FORMATS:
            return merge([_measure_block(block, place, per_sample, fingerprint) for block, place in blocks])
        records = operators.measure_blocks(blocks, per_sample, fingerprint)
    return operators.finish(records.numpy().tobytes(), records.shape[1]) if records.is_cpu else records


def _measure_block(block: Tensor, place: Place, per_sample: bool, fingerprint: bool) -> bytes:
    _, walk, _, _ = _prepare(block.dtype, block.shape, block.stride(), place)
    return _run(block.data_ptr(), walk, per_sample, fingerprint, _thread_count())
