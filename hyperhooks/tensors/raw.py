"""A tensor's values as plain bytes in its own dtype, and back."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hyperhooks._torch.modes import no_function_modes
from hyperhooks.tensors.unwrap import dtype_name, local, readable, unobserved

if TYPE_CHECKING:
    from hyperhooks.store.artifacts import RawTensor


def size_in_bytes(tensor: Tensor) -> int:
    """Of the local values, were they dense."""
    with no_function_modes():
        values = local(tensor, wait=False)
        return values.numel() * values.element_size()


def to_bytes(tensor: Tensor) -> tuple[str, tuple[int, ...], memoryview] | None:
    """The fields of a `RawTensor`: a dense copy on the host. None if there are no values, as on meta."""
    with unobserved():
        values = readable(local(tensor))
        if values is None:
            return None
        values = values.to_dense() if values.is_sparse else values
        shape, dtype = tuple(values.shape), values.dtype
        # Packed and bare-bit dtypes have no copy kernel, so these go as integers of their width.
        width = {1: torch.uint8, 2: torch.int16}.get(dtype.itemsize, dtype)
        copy = torch.empty(shape, dtype=width, device="cpu").copy_(values.view(width))
        data = copy.reshape(-1).view(torch.uint8).numpy().data if copy.numel() else memoryview(b"")
    return dtype_name(dtype), shape, data


def to_tensor(raw: RawTensor) -> Tensor:
    """A copy of saved values. Raises ValueError if torch lacks the dtype or the size does not fit."""
    dtype = vars(torch).get(raw.dtype)
    if not isinstance(dtype, torch.dtype) or raw.dtype.startswith("q"):
        raise ValueError(f"torch has no dtype '{raw.dtype}'")
    data = bytearray(raw.data)
    if math.prod(raw.shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes do not fit {raw.dtype} {list(raw.shape)}")
    if not data:
        return torch.empty(raw.shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8).view(dtype).reshape(raw.shape)
