"""Tensors as plain bytes, to and from safetensors files.

The safetensors library reads bf16 and fp8 only through torch, and copies what it writes.
"""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

_DTYPES = {  # name: code in the file, bytes per element
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "float8_e4m3fnuz": ("F8_E4M3FNUZ", 1),
    "float8_e5m2fnuz": ("F8_E5M2FNUZ", 1),
    "float8_e8m0fnu": ("F8_E8M0", 1),
    "complex64": ("C64", 8),
    "bool": ("BOOL", 1),
    **{f"int{bits}": (f"I{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (f"U{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
_NAMES = {code: name for name, (code, _) in _DTYPES.items()}
_AS_BYTES = "hyperhooks.as_bytes"
"""A metadata key: the true dtype and shape of tensors whose dtype safetensors lacks, stored as U8."""
_MAX_HEADER_BYTES = 100_000_000  # the library's own limit


class RawTensor(NamedTuple):
    dtype: str
    """Without a framework's prefix: `bfloat16`, `float8_e4m3fn`."""
    shape: tuple[int, ...]
    data: Any
    """A contiguous buffer, row-major and little-endian. Nothing may change it once it is handed over."""


class Artifact(NamedTuple):
    tensors: dict[str, RawTensor]
    metadata: dict[str, str]


def encode(tensors: Mapping[str, RawTensor], metadata: Mapping[str, str]) -> list[memoryview]:
    """The parts of a safetensors file, in order. The tensors' data is not copied."""
    header: dict[str, Any] = {}
    parts, as_bytes, offset = [], {}, 0
    # The widest elements come first, so that every tensor is aligned.
    for key in sorted(tensors, key=lambda key: -_DTYPES.get(tensors[key].dtype, ("", 1))[1]):
        dtype, shape, data = tensors[key]
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        if dtype not in _DTYPES:
            as_bytes[key] = [dtype, list(shape)]
            dtype, shape = "uint8", (len(view),)
        _check_size(key, dtype, shape, len(view))
        offsets = [offset, offset + len(view)]
        header[key] = {"dtype": _DTYPES[dtype][0], "shape": list(shape), "data_offsets": offsets}
        parts.append(view)
        offset += len(view)
    notes = {str(key): str(value) for key, value in metadata.items()}
    header["__metadata__"] = {**notes, _AS_BYTES: json.dumps(as_bytes)} if as_bytes else notes
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    return [memoryview(len(text).to_bytes(8, "little") + text), *parts]


def read_safetensors(path: Path) -> Artifact:
    """Any safetensors file, mapped into memory rather than read. Raises ValueError if it is damaged."""
    with open(path, "rb") as file:
        content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    start = 8 + int.from_bytes(content[:8], "little")
    if start > min(len(content), _MAX_HEADER_BYTES):
        raise ValueError("it does not start with a safetensors header")
    try:
        header = json.loads(bytes(content[8:start]))
        metadata = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
        tensors = {key: _tensor(key, entry, content[start:]) for key, entry in header.items()}
        for key, (dtype, shape) in json.loads(metadata.pop(_AS_BYTES, "{}")).items():
            if dtype in _DTYPES or not isinstance(dtype, str):
                raise ValueError(f"'{key}' has two dtypes")
            tensors[key] = RawTensor(dtype, _sizes(shape), tensors[key].data)
    except (AttributeError, LookupError, TypeError, RecursionError, json.JSONDecodeError):
        raise ValueError("its safetensors header is not valid") from None
    return Artifact(tensors, metadata)


def _tensor(key: str, entry: dict[str, Any], body: memoryview) -> RawTensor:
    begin, end = _sizes(entry["data_offsets"])
    if end > len(body):
        raise ValueError(f"it ends before the tensor '{key}' does")
    tensor = RawTensor(
        _NAMES.get(entry["dtype"], entry["dtype"].lower()), _sizes(entry["shape"]), body[begin:end]
    )
    if tensor.dtype in _DTYPES:
        _check_size(key, tensor.dtype, tensor.shape, end - begin)
    return tensor


def _sizes(values: list[int]) -> tuple[int, ...]:
    if len(values) > 64 or not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise TypeError
    return tuple(values)


def _check_size(key: str, dtype: str, shape: tuple[int, ...], size: int) -> None:
    if math.prod(shape) * _DTYPES[dtype][1] != size:
        raise ValueError(f"the tensor '{key}' has {size} bytes, which does not fit {dtype} {list(shape)}")
