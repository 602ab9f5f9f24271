"""The C kernel's two functions in NumPy, for installations without a compiler."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy as np

from hyperhooks.records import PACKED, SKETCH_SIZE
from hyperhooks.tensors import hashing
from hyperhooks.tensors.formats import BY_CODE, Format, byte_values
from hyperhooks.tensors.hashing import ROW
from hyperhooks.tensors.packed import merge

_CHUNK = 1 << 15
_WEIGHTS = hashing.column_weights(np.arange(ROW, dtype=np.int64))
_SIGNS = hashing.column_signs(np.arange(2 * ROW, dtype=np.int64))


def measure(address: int, plan: bytes, per_sample: bool, fingerprint: bool, threads: int) -> bytes:
    """`PACKED` for the memory that a `geometry.plan` describes."""
    code, start, period, memory_axes, _, *words = memoryview(plan).cast("q")
    axes = list(zip(words[::2], words[1::2], strict=True))
    form = BY_CODE[code]
    parts = []
    with np.errstate(all="ignore"):
        for position, bits in _chunks(address, form, axes[:memory_axes]):
            values = _decode(bits, form)
            marks: Sequence[float] = [0] * (1 + SKETCH_SIZE)
            if fingerprint:
                index = start + _offsets(position, bits.size, axes[memory_axes:])
                sketch_index = index % period if per_sample and period else index
                marks = [_checksum(bits, index), *_sketch(values, sketch_index)]
            parts.append(PACKED.pack(*_summary(values, form), *marks))
    return merge(parts)


def norms(addresses: list[int], counts: list[int], codes: list[int], threads: int) -> bytes:
    """A float64 L2 norm for each buffer, which has an address, a count and a format code."""
    triples = zip(addresses, counts, codes, strict=True)
    with np.errstate(all="ignore"):
        return np.array([_norm(address, count, BY_CODE[code]) for address, count, code in triples]).tobytes()


def _norm(address: int, count: int, form: Format) -> float:
    parts = []
    for _, bits in _chunks(address, form, [(count, form.width)]):
        values = _decode(bits, form)
        part = math.sqrt(np.einsum("i,i", values, values))
        if not 1e-140 < part < math.inf:
            part = peak = float(np.abs(values).max())
            if 0 < peak < math.inf:
                part = min(peak * math.sqrt(np.square(values / peak).sum()), sys.float_info.max)
        parts.append(part)
    return min(math.hypot(*parts), sys.float_info.max) if all(map(math.isfinite, parts)) else sum(parts)


def _chunks(address: int, form: Format, axes: list[tuple[int, int]]) -> Iterator[tuple[int, np.ndarray]]:
    shape, strides = zip(*reversed(axes), strict=True)
    if 0 in shape:
        return
    interface = {"data": (address, True), "shape": shape, "strides": strides, "typestr": f"=i{form.width}"}
    bits = np.asarray(SimpleNamespace(__array_interface__={**interface, "version": 3}))
    flat = bits if bits.ndim == 1 else bits.flat
    for position in range(0, bits.size, _CHUNK):
        yield position, flat[position : position + _CHUNK]


def _decode(bits: np.ndarray, form: Format) -> np.ndarray:
    if form.tabulated:
        return np.array(byte_values(form.name))[bits.view(np.uint8)]
    if form.name == "bfloat16":
        return (bits.astype(np.int32) << 16).view(np.float32).astype(np.float64)
    return bits.view(form.name).astype(np.float64)


def _offsets(position: int, count: int, axes: list[tuple[int, int]]) -> np.ndarray:
    rest: np.ndarray = np.arange(position, position + count, dtype=np.int64)
    offsets = np.zeros_like(rest)
    for size, step in axes[:-1]:
        rest, along = np.divmod(rest, size)
        offsets += along * step
    return offsets + rest * axes[-1][1]


def _summary(values: np.ndarray, form: Format) -> tuple[float, ...]:
    finite = values[np.isfinite(values)]
    nan = int(np.count_nonzero(np.isnan(values)))
    saturated = int(np.count_nonzero(np.abs(finite) == form.limit)) if form.limit else 0
    spread = finite.min(initial=math.inf), finite.max(initial=-math.inf)
    counts = nan, values.size - finite.size - nan, int(np.count_nonzero(finite == 0)), saturated
    return *spread, finite.sum(), np.square(finite).sum(), *counts


def _checksum(bits: np.ndarray, index: np.ndarray) -> int:
    words = hashing.unsigned(bits.astype(np.int64), bits.itemsize)
    return int((words * _WEIGHTS[index & (ROW - 1)] * (hashing.mix(index // ROW) | 1)).sum()) % 2**64


def _sketch(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    hashes, columns = hashing.mix(index // ROW), index & (ROW - 1)
    signs = hashing.sign(hashes) * _SIGNS[columns + hashing.column_shift(hashes)]
    terms = np.where(np.isfinite(values), values, 0) * signs
    return np.bincount(hashing.sketch_bins(hashes, columns), terms, SKETCH_SIZE)
