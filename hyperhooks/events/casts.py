"""The event of low-precision training."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from hyperhooks.events.loop import Event

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class Cast(Event):
    """torchao has cast an operand of a matmul to fp8. For a distributed tensor, these are local shards."""

    operand: str
    """`input`, `weight` or `grad_output`."""
    original: Tensor
    scale: Tensor
    result: Tensor
    """`original * scale`, in fp8."""
