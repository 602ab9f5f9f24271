"""A few evenly spaced values of a tensor, for where reading all of it would cost too much."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperhooks.tensors.unwrap import local, readable, unobserved


def sample(tensor: Tensor | None, most: int) -> Tensor | None:
    """A copy of at most `most` local values, on their device. None if the tensor has none to read.

    Tensors of one shape and layout are read at the same places.
    """
    with unobserved():
        if tensor is None or tensor.layout is not torch.strided:
            return None
        values = readable(local(tensor))
        if type(values) is not Tensor or not values.numel():
            return None
        while values.numel() > most and values.dim() > 1 and not values.is_contiguous():
            values = values[0]  # flattening it would copy it whole
        stride = -(-values.numel() // most) | 1  # odd, so as not to stay in one column
        return values.reshape(-1)[::stride].clone()
