"""Describing and measuring one torch tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.modes import function_modes_apply, no_function_modes
from hyperhooks._torch.tensors import jagged_values
from hyperhooks.records import Layout, TensorInfo
from hyperhooks.tensors import kernel, operators, shards
from hyperhooks.tensors.formats import PACKED_FLOAT4
from hyperhooks.tensors.geometry import Place, plan, reach
from hyperhooks.tensors.gpu import launch as gpu
from hyperhooks.tensors.packed import EMPTY, merge
from hyperhooks.tensors.transfer import Copied, Merged, Pending
from hyperhooks.tensors.unwrap import (
    PLAIN_TYPES,
    TORCH_FORMATS,
    dtype_name,
    has_memory,
    is_being_captured,
    is_distributed,
    local,
    readable,
    unobserved,
)

_CACHE_SIZE = 8192
_CPU = torch.device("cpu")
_run = kernel.load().measure
_reach = lru_cache(maxsize=_CACHE_SIZE)(reach)
_thread_count = torch.get_num_threads
_distributed_infos: dict[tuple[Any, ...], TensorInfo] = {}


def measure(
    tensor: Tensor, per_sample: bool = False, fingerprint: bool = True, later: bool = False
) -> tuple[TensorInfo, bytes | Pending | None]:
    """The description, and `PACKED` bytes, or a result for `Fetch`, or None if there are no values.

    With `per_sample` the sketch's index restarts at each index of dimension 0. Without `fingerprint` the
    checksum and the sketch may be zero. With `later` a GPU reads the tensor only at `launch_waiting` or
    `Fetch`, in one launch with the others.
    """
    # This runs a thousand times a step, so a plain CPU tensor takes no detour, not even to `has_memory`.
    if type(tensor) in PLAIN_TYPES and not function_modes_apply() and tensor.is_cpu and not tensor.is_neg():
        try:
            info, walk, width, span = _prepare(tensor.dtype, tensor.shape, tensor.stride())
            address, offset = tensor.data_ptr(), tensor.storage_offset() * width
            if walk and address > offset and offset + span * width <= tensor.untyped_storage().nbytes():
                return info, _run(address, walk, per_sample, fingerprint, _thread_count())
            if walk and not span:  # such as the start of every key-value cache
                return info, EMPTY
        except RuntimeError:  # nested, sparse, or inside a function transform
            pass
    measured: Any = None
    if type(tensor) in PLAIN_TYPES and not function_modes_apply() and not tensor.is_cpu:
        measured = _measure_ordinary_on_gpu(tensor, per_sample)
    if measured is None:
        with unobserved():
            measured = _describe(tensor), _measure_any(tensor, per_sample, fingerprint)
            later = later and not (tensor.is_quantized or tensor.is_nested)  # their copies would pile up
    if not later:
        gpu.launch_waiting()
    return measured


def measure_piece(tensor: Tensor, piece: shards.FlatPiece) -> tuple[TensorInfo, bytes | Pending | None]:
    """As `measure` with `later`. The checksums and sketches of all pieces add up to those of the whole."""
    with unobserved():
        flat = tensor.reshape(-1)
        info = _describe_piece(_describe_local(flat), piece._replace(start=0))
        if (values := readable(flat)) is None:
            return info, None
        read = _measure_on_host if values.is_cpu else _measure_on_device
        return info, read(values, Place(piece.start, (1,), 0), False, True)


@lru_cache(maxsize=_CACHE_SIZE)
def _describe_piece(info: TensorInfo, piece: shards.FlatPiece) -> TensorInfo:
    return _as_shard(info, piece.fields())


def _as_shard(info: TensorInfo, mesh_fields: dict[str, Any]) -> TensorInfo:
    fields = {**vars(Layout.loads(info.layout)), **mesh_fields, "local_shape": info.shape}
    return info._replace(layout=Layout(**fields).dumps())


def _measure_ordinary_on_gpu(tensor: Tensor, per_sample: bool) -> tuple[TensorInfo, Pending] | None:
    device = tensor.device
    if is_being_captured(device) or not gpu.serves(device):
        return None
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        return None
    shape, strides = tensor.shape, tensor.stride()
    info, span = _info(tensor.dtype, tuple(shape), strides, device, torch.strided), _reach(shape, strides)
    task = (
        gpu.task_for(tensor, per_sample) if span and has_memory(tensor, span, tensor.element_size()) else None
    )
    return task and (info, gpu.Measurement(task, tensor))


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
        known = _distributed_infos[key] = _as_shard(info, shards.mesh_fields(tensor))
    return known


def _measure_any(tensor: Tensor, per_sample: bool, fingerprint: bool) -> bytes | Pending | None:
    values = readable(local(tensor))
    if values is None:
        return None
    if values.numel() == 0:
        return EMPTY
    if values.is_sparse:
        on_gpu = not values.is_cpu and gpu.serves(values.device)
        values = values if on_gpu else values.cpu()
        records = operators.measure_sparse(values, Place.whole(values.shape), per_sample, fingerprint)
        return Copied(records, operators.finish) if on_gpu else operators.finish(records)
    whole = not is_distributed(tensor)
    blocks = [(values, Place.whole(values.shape))] if whole else shards.blocks(tensor, values)
    if values.is_cpu:
        return merge([_measure_on_host(block, place, per_sample, fingerprint) for block, place in blocks])
    return Merged([_measure_on_device(block, place, per_sample, fingerprint) for block, place in blocks])


def _measure_on_host(block: Tensor, place: Place, per_sample: bool, fingerprint: bool) -> bytes:
    if block.dtype not in TORCH_FORMATS:
        return operators.finish(operators.measure_block(block, place, per_sample, fingerprint))
    _, walk, _, _ = _prepare(block.dtype, block.shape, block.stride(), place)
    return _run(block.data_ptr(), walk, per_sample, fingerprint, _thread_count())


def _measure_on_device(block: Tensor, place: Place, per_sample: bool, fingerprint: bool) -> Pending:
    if not gpu.serves(block.device):
        # Operators would move a hundred times the bytes that a copy for the C kernel does.
        dtype = block.dtype
        bits = block.view(torch.uint8) if dtype.itemsize == 1 else block  # torch 2.8 cannot copy float4

        def finish(at: Place, copy: Tensor) -> bytes:
            return _measure_on_host(copy.view(dtype), at, per_sample, fingerprint)

        return Merged([Copied(piece, partial(finish, at)) for piece, at in operators.pieces(bits, place)])
    if task := gpu.task_for(block, per_sample, place):
        return gpu.Measurement(task, block)
    return Copied(operators.measure_block(block, place, per_sample, fingerprint), operators.finish)
