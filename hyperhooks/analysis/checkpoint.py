"""A safetensors checkpoint, presented as a run of one step."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from hyperhooks.analysis.foreign import ForeignRun, Record
from hyperhooks.files import InputError
from hyperhooks.records import Stats
from hyperhooks.store import RawTensor
from hyperhooks.store.artifacts import read_safetensors
from hyperhooks.tensors.arrays import measure_array
from hyperhooks.tensors.formats import FORMATS, byte_values

SUFFIX = ".safetensors"


class Checkpoint(ForeignRun):
    """One file, or a folder of shards."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, {0: [0]})
        self._tensors: dict[str, RawTensor] = {}
        self._rows: list[Record] | None = None
        for file in sorted(path.glob(f"*{SUFFIX}")) if path.is_dir() else [path]:
            try:
                tensors = read_safetensors(file).tensors
            except (OSError, ValueError) as error:
                cause = getattr(error, "strerror", None) or f"this is no safetensors file: {error}"
                raise InputError(f"{file}: {cause}.") from None
            for name in tensors.keys() & self._tensors.keys():
                raise InputError(f"{file}: another file in its folder has '{name}' too. Name one file.")
            self._tensors |= tensors

    def rows(self, step: int, rank: int) -> list[Record]:
        if self._rows is None:
            self._rows = [
                {"name": name, "kind": "param", "values": name, **_statistics(self._tensors[name])}
                for name in sorted(self._tensors, key=_layer_order)
            ]
        return self._rows

    def values(self, reference: str, rank: int = 0) -> RawTensor:
        return self._tensors[reference]


def _layer_order(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _statistics(tensor: RawTensor) -> Record:
    known = tensor.dtype in FORMATS or tensor.dtype == "complex64"
    stats = Stats.unpack(*measure_array(as_array(tensor), tensor.dtype if known else None))
    return {**vars(stats), "dtype": tensor.dtype, "shape": tensor.shape, "layout": "{}"}


def as_array(tensor: RawTensor) -> np.ndarray:
    """The elements, flat and not copied. Where NumPy lacks the dtype, they are its bits or bytes."""
    try:
        dtype = np.dtype(
            tensor.dtype if re.fullmatch(r"bool|(u?int|float|complex)\d+", tensor.dtype) else "?!"
        )
    except TypeError:
        dtype = np.dtype(np.uint16 if tensor.dtype == "bfloat16" else np.uint8)
    data = memoryview(tensor.data)
    return np.frombuffer(data, dtype, data.nbytes // dtype.itemsize)


def as_numbers(elements: np.ndarray, dtype: str) -> np.ndarray:
    """What elements from `as_array` stand for, in float64."""
    if dtype == "bfloat16":
        elements = (elements.astype(np.uint32) << 16).view(np.float32)
    elif dtype in FORMATS and FORMATS[dtype].tabulated:
        return np.array(byte_values(dtype))[elements]
    elif elements.dtype.kind == "c":
        elements = elements.view(elements.real.dtype)
    with np.errstate(all="ignore"):
        return elements.astype(np.float64)
