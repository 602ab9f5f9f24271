"""What `nn.DataParallel` does around its replicas. Their module events carry the original modules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hyperhooks.events.loop import Event

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(slots=True)
class TensorsMoved(Event):
    """Tensors have been copied, scattered or gathered between devices, where no function event shows it."""

    moves: Sequence[tuple[Tensor, Sequence[Tensor]]]
    """Each result, with what it was made from."""


@dataclass(slots=True)
class ReplicaStart(Event):
    """The events up to `ReplicaEnd` come from another thread, which numbers its autograd nodes from 0."""


@dataclass(slots=True)
class ReplicaEnd(Event):
    pass
