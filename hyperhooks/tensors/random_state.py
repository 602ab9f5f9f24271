"""The state of the default generators of torch, Python and NumPy. Reading it waits for no device."""

from __future__ import annotations

import ctypes
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

HostStates = tuple[Any, Any]
"""Python's and NumPy's."""

_CPU = torch.device("cpu")
_ON_HOST = ("cpu", "meta")
_TWISTER_WORDS = 624


def random_state(device: torch.device) -> Tensor:
    if device.type in _ON_HOST:
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def random_states(devices: Iterable[torch.device]) -> dict[torch.device, Tensor]:
    """The CPU's, and those of these devices."""
    states = {_CPU: torch.get_rng_state()}
    for device in devices:
        if device.type not in _ON_HOST:
            states[device] = random_state(device)
    return states


def set_random_states(states: dict[torch.device, Tensor]) -> None:
    for device, state in states.items():
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


def host_random_states() -> HostStates:
    return random.getstate(), np.random.get_state()


def quick_host_random_states() -> HostStates:
    """For every step, where NumPy's `get_state` is too slow. It leaves out NumPy's spare normal number."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
    if type(generator) is not np.random.MT19937:
        return random.getstate(), np.random.get_state(legacy=False)
    words = np.frombuffer(
        ctypes.string_at(generator.ctypes.state_address, 4 * (_TWISTER_WORDS + 1)), np.uint32
    )
    return random.getstate(), ("MT19937", words[:_TWISTER_WORDS], int(words[_TWISTER_WORDS]))


def set_host_random_states(states: HostStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
