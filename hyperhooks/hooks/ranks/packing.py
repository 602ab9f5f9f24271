"""Puts arrays into the JSON messages that ranks exchange."""

from __future__ import annotations

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np


def pack(numbers: Any, dtype: type = np.float32) -> list[Any]:
    with np.errstate(all="ignore"):
        array: np.ndarray = np.asarray(numbers).astype(dtype)
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def unpack(packed: Sequence[Any]) -> np.ndarray:
    dtype, shape, text = packed
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape)
