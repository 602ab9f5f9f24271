"""The state of torch's default generators. Reading it waits for no device."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_CPU = torch.device("cpu")


def random_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """The CPU's, and those of these devices."""
    others = (device for device in devices if device.type not in ("cpu", "meta"))
    return {_CPU: torch.get_rng_state(), **{d: torch.get_device_module(d).get_rng_state(d) for d in others}}


def set_random_states(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
