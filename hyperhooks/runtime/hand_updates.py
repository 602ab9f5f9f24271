"""Notices an update that no optimizer made."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from hyperhooks._torch import Unavailable
from hyperhooks._torch.tensors import version_of
from hyperhooks.events import Param
from hyperhooks.tensors.unwrap import local, readable, unobserved

_WITNESSES = 4
_MOST_ELEMENTS = 4096


def _sample(param: Param) -> torch.Tensor | None:
    tensor = param.tensor
    if tensor is None or tensor.layout is not torch.strided:
        return None
    with unobserved():
        values = readable(local(tensor))
    if type(values) is not torch.Tensor:
        return None
    while values.numel() > _MOST_ELEMENTS and not values.is_contiguous() and values.dim() > 1:
        values = values[0]
    values = values.reshape(-1)
    return values[:: max(1, values.numel() // _MOST_ELEMENTS)].clone().view(torch.uint8)


class WeightWitness:
    """Remembers a few values of a few weights, since `p.data -= ...` leaves no other trace."""

    def __init__(self, parameters: Sequence[Param]) -> None:
        self.parameters = parameters
        last = len(parameters) - 1
        spread = {parameters[last * index // (_WITNESSES - 1)] for index in range(_WITNESSES)}
        self._samples = {param: _sample(param) for param in spread}
        self._versions = self._read_versions()

    def _read_versions(self) -> list[int]:
        try:
            return [version_of(tensor) for param in self.parameters if (tensor := param.tensor) is not None]
        except Unavailable:
            return []  # the samples still tell

    def moved(self) -> bool:
        if any(type(param.tensor) is torch.Tensor and not param.tensor.is_leaf for param in self._samples):
            return False  # `functional_call` has put other weights in their place for one call
        if self._versions != self._read_versions():
            return True
        for param, before in self._samples.items():
            now = _sample(param)
            if (
                before is not None
                and now is not None
                and before.device == now.device
                and not before.equal(now)
            ):
                return True
        return False
