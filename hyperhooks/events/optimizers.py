"""What an optimizer holds. Its tensors, unlike a module's, stay the same while FSDP runs a pass."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from hyperhooks.events.run import RunState


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def held_ids(run: RunState) -> set[int]:
    return {id(tensor) for optimizer in list(run.optimizers) for tensor in held_by(optimizer)}
