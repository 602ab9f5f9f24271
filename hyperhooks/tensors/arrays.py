"""Statistics of NumPy arrays, without torch."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from hyperhooks.records import Layout, TensorInfo
from hyperhooks.tensors import kernel
from hyperhooks.tensors.formats import FORMATS, PACKED_FLOAT4, Format
from hyperhooks.tensors.geometry import Place, plan
from hyperhooks.tensors.packed import FINGERPRINT_AT

_kernel = kernel.load()


def measure_array(
    array: Any, dtype_name: str | None = None, per_sample: bool = False, place: Place | None = None
) -> tuple[TensorInfo, bytes]:
    """What `measure` gives for a tensor with these values.

    `dtype_name` says what the bits stand for where NumPy has no such dtype, as for bfloat16 in uint16.
    `place` says where a shard of real numbers lies in its whole tensor.
    """
    array = np.asarray(array)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    name = dtype_name or array.dtype.name
    if name == PACKED_FLOAT4 and array.itemsize == 1:
        packed = _measure_float4(array.view(np.uint8), per_sample)
    elif name in ("complex64", "complex128") and name == array.dtype.name:
        packed = _measure_complex(array, per_sample)
    elif name in FORMATS and FORMATS[name].width == array.itemsize and not array.dtype.hasobject:
        packed = _run(array, FORMATS[name], per_sample, place)
    else:
        raise TypeError(f"cannot measure an array of {array.dtype}" + (f" as {name}" if dtype_name else ""))
    return _describe(name, array.shape, array.strides, array.itemsize, array.size), packed


@lru_cache(maxsize=4096)
def _describe(
    name: str, shape: tuple[int, ...], strides: tuple[int, ...], width: int, size: int
) -> TensorInfo:
    layout = Layout(strides=tuple(stride // width for stride in strides))
    return TensorInfo(name, shape, 2 * size if name == PACKED_FLOAT4 else size, layout.dumps())


@lru_cache(maxsize=4096)
def _plan(form: Format, shape: tuple[int, ...], strides: tuple[int, ...], place: Place | None) -> bytes:
    return plan(form, shape, strides, place or Place.whole(shape))


def _run(array: np.ndarray, form: Format, per_sample: bool, place: Place | None = None) -> bytes:
    layout = _plan(form, array.shape, array.strides, place)
    return _kernel.measure(array.ctypes.data, layout, per_sample, True, 1)


def _measure_float4(array: np.ndarray, per_sample: bool) -> bytes:
    halves = np.stack([array & 15, array >> 4], axis=-1)
    return _run(halves, FORMATS["float4_e2m1fn"], per_sample and array.ndim > 1)


def _measure_complex(array: np.ndarray, per_sample: bool) -> bytes:
    parts = np.stack([array.real, array.imag], axis=-1)
    with np.errstate(all="ignore"):
        magnitudes = np.where(np.isnan(array), np.nan, np.hypot(array.real, array.imag, dtype=np.float64))
    summary = _run(magnitudes, FORMATS["float64"], False)
    fingerprint = _run(parts, FORMATS[parts.dtype.name], per_sample and array.ndim > 1)
    return summary[:FINGERPRINT_AT] + fingerprint[FINGERPRINT_AT:]
