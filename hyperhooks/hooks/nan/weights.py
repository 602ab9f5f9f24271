"""A copy of the weights from before an update that may ruin them."""

from __future__ import annotations

from torch import Tensor

from hyperhooks.events import RunState
from hyperhooks.tensors.raw import size_in_bytes
from hyperhooks.tensors.unwrap import unobserved


def spare_host_bytes() -> int:
    """A small share of what is free, since other ranks may want as much, and a container may have less."""
    import psutil

    return int(psutil.virtual_memory().available) // 16


def copy_weights(run: RunState) -> dict[int, Tensor] | None:
    """On the host, by the id of each trainable parameter. None if they do not fit."""
    weights = [param.tensor for root in run.roots for param in root.parameters if param.trainable]
    present = [weight for weight in weights if weight is not None]
    if sum(map(size_in_bytes, present)) > spare_host_bytes():
        return None
    with unobserved():
        return {id(weight): weight.detach().to("cpu", copy=True) for weight in present}
