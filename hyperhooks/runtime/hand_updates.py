"""Notices an update that no optimizer made."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from hyperhooks._torch import Unavailable
from hyperhooks._torch.modes import no_function_modes
from hyperhooks._torch.tensors import version_of
from hyperhooks.events import Param
from hyperhooks.sampling import spread
from hyperhooks.tensors.samples import sample
from hyperhooks.tensors.unwrap import unobserved

_WITNESSES = 4
_MOST_ELEMENTS = 4096


class Sample:
    """A few values of a tensor, since `p.data -= ...` leaves no other trace. Comparing them is a sync."""

    def __init__(self, tensor: torch.Tensor | None) -> None:
        self._values = sample(tensor, _MOST_ELEMENTS)

    def _differs(self, now: torch.Tensor | None) -> bool:
        before = self._values
        if before is None or now is None:
            return False
        with unobserved():
            alike = (before.device, before.dtype, before.shape) == (now.device, now.dtype, now.shape)
            return alike and not before.view(torch.uint8).equal(now.view(torch.uint8))

    def differs(self, tensor: torch.Tensor | None) -> bool:
        return self._differs(sample(tensor, _MOST_ELEMENTS))

    def was_refilled(self, gradient: torch.Tensor | None) -> bool:
        """Whether it has new values, and has not just been zeroed."""
        now = sample(gradient, _MOST_ELEMENTS)
        with unobserved():
            return now is not None and self._differs(now) and bool(now.ne(0).any())


def spread_over(parameters: Sequence[Param]) -> list[Param]:
    return list(dict.fromkeys(spread(parameters, _WITNESSES)))


def writes_to(parameters: Sequence[Param]) -> list[int]:
    """How often each has been changed in place, as far as torch counts."""
    with no_function_modes():
        return [_writes(param.tensor) for param in parameters]


def _writes(tensor: torch.Tensor | None) -> int:
    try:
        return 0 if tensor is None else version_of(tensor)
    except (Unavailable, RuntimeError):  # an inference tensor has no count
        return 0  # the samples still tell


class WeightWitness:
    def __init__(self, parameters: Sequence[Param]) -> None:
        self.parameters = parameters
        self._samples = {param: Sample(param.tensor) for param in spread_over(parameters)}
        self._versions = writes_to(self.parameters)

    def moved(self) -> bool:
        if any(param.tensor is None for param in self._samples):
            return False  # the model is gone
        if any(type(param.tensor) is torch.Tensor and not param.tensor.is_leaf for param in self._samples):
            return False  # `functional_call` has put other weights in their place for one call
        return self._versions != writes_to(self.parameters) or any(
            sample.differs(param.tensor) for param, sample in self._samples.items()
        )
