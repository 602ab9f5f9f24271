"""What `compare` must know beside an activation's statistics: its padding, and the random state."""

from __future__ import annotations

import ctypes
import zlib
from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hyperhooks.events import RootCall
from hyperhooks.events.compiled import Recomputation
from hyperhooks.records import Padding, RowKey, Unpadded
from hyperhooks.tensors.padding import Tokens, measure_tokens, tokens_of
from hyperhooks.tensors.random_state import random_state

_CPU = torch.device("cpu")
_DEVICES_WITH_HOST_STATE = ("cuda", "xpu", "mps")
_STATE_BYTES = 64
"""Enough for the seed, the position and, on the CPU, the start of the current block."""


@cache
def _may_draw(operator: str) -> bool:
    """Reading the state after every operator would cost a tenth of the `ops` preset."""
    packet: Any = getattr(torch.ops.aten, operator, None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if hasattr(packet, "overloads") else []
    return not overloads or any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


@cache
def _first_bytes(size: int) -> Any:
    return ctypes.c_char * min(size, _STATE_BYTES)


class Batches:
    """Those of one step."""

    def __init__(self) -> None:
        self.have_tokens = False
        self._call: object = None
        self._device = _CPU
        self._current: list[Tokens] = []
        self._of_micro: defaultdict[int, list[Tokens]] = defaultdict(list)
        self._of_output: dict[RowKey, list[Tokens]] = {}
        self._read_state: Callable[[], Tensor] = torch.default_generator.get_state
        self._read_at, self._random = -1, 0
        self._recomputation: Recomputation | None = None

    def begin(self, event: RootCall) -> None:
        if event.call is not self._call:
            self._call, self._current = event.call, tokens_of(event.fields)
            self._of_micro[event.micro] += self._current
            self.have_tokens |= bool(self._current)
            weights = (param.tensor for param in event.call.root.parameters)
            self._device = next((weight.device for weight in weights if weight is not None), self._device)
            on_device = self._device.type in _DEVICES_WITH_HOST_STATE
            self._read_state = (
                partial(random_state, self._device) if on_device else torch.default_generator.get_state
            )

    def padding_of(self, tensor: Tensor, key: RowKey, operator: str | None) -> tuple[int, Unpadded | None]:
        """The fields `padding` and `unpadded` of an activation's row, or of its gradient's."""
        root, name, kind, micro, call, slot = key
        if kind == "grad_output":
            batches = self._of_output.get((root, name, "output", micro, call, slot), self._of_micro[micro])
        elif batches := self._current:
            self._of_output[key] = batches
        if not batches:
            return Padding.UNRELATED, None
        return measure_tokens(tensor, batches, slot == "labels", operator is not None)

    def random_state(
        self, event_order: int, operator: str | None, recomputation: Recomputation | None
    ) -> int:
        """The field `random`. It is read at most once for each event."""
        if event_order != self._read_at and (
            operator is None or _may_draw(operator) or recomputation is not self._recomputation
        ):
            self._read_at, self._recomputation = event_order, recomputation
            own = None if recomputation is None else recomputation.generators.get(self._device)
            state = self._read_state() if own is None else own.get_state()
            # By address, since `numpy()` would double what this costs for every module.
            self._random = zlib.crc32(_first_bytes(state.numel()).from_address(state.data_ptr())) + 1
        return self._random
