"""Calls the user's models again under the tracer. That has side effects, so it is for lost models alone."""

from __future__ import annotations

import contextlib
import copy
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from hyperhooks._torch.modes import no_dispatch
from hyperhooks._torch.modules import live_parameter_table
from hyperhooks._torch.tensors import base_of
from hyperhooks.collector.context import Context
from hyperhooks.events.operators import Operator
from hyperhooks.hooks.nan.entries import Entry, Kept, Link, Opened, Segment, rebuild
from hyperhooks.hooks.nan.player import Player, is_stand_in
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.origins import ByStorage
from hyperhooks.tensors.random_state import set_host_random_states, set_random_states
from hyperhooks.tensors.unwrap import unobserved


class Rerun(Player):
    def __init__(self, earlier_weights: dict[int, Tensor]) -> None:
        super().__init__()
        self._earlier_weights = earlier_weights
        self._own: ByStorage[bool] = ByStorage()
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._reaches_real_graph = False

    @contextlib.contextmanager
    def _safely(self, segment: Segment, context: Context) -> Iterator[None]:
        roots = context.run.roots
        tables = [live_parameter_table(module) for root in roots for _, module in root.named_modules()]
        real = [(table, key, item) for table in tables for key, item in table.items() if item is not None]
        with context.replay(self):
            try:
                for table, key, item in real:
                    table[key] = self._stand_in(item)
                yield
            finally:
                for table, key, item in real:
                    table[key] = item
                with unobserved():
                    for tensor, earlier in reversed(self._undo):
                        tensor.copy_(earlier)

    def on_operator(self, event: Operator, context: Context) -> None:
        super().on_operator(event, context)
        for tensor, earlier in event.overwritten:
            if earlier is not None and not self._is_own(tensor):
                self._undo.append((tensor.data, earlier))
        if not (event.node or event.overwritten):
            weights = (
                tensor if (base := base_of(tensor)) is None else base for _, tensor in flatten(event.args)
            )
            self._reaches_real_graph |= any(map(self._is_real, weights))
        for _, tensor in () if event.overwritten else flatten(event.result):
            self._claim(tensor)

    def _claim(self, tensor: Tensor) -> Tensor:
        self._own.set(tensor, True)
        return tensor

    def _is_own(self, tensor: Tensor) -> bool:
        return bool(self._own.get(tensor))

    def _is_real(self, tensor: Tensor) -> bool:
        """Whether backward would reach something of the user's through it, such as an unregistered weight."""
        return tensor.requires_grad and not is_stand_in(tensor) and not self._is_own(tensor)

    def _only_leaves(self) -> list[Parameter] | None:
        return list(self._stand_ins.values()) if self._reaches_real_graph else None

    def _plays(self, entry: Entry) -> bool:
        return not entry.inside

    def _forward(self, segment: Segment) -> None:
        if segment.host_random_states is not None:
            set_host_random_states(segment.host_random_states)
        super()._forward(segment)

    def _set_random_state(self, device: torch.device, state: Tensor) -> None:
        set_random_states({device: state})

    def _value(self, item: Any, path: str) -> Any:
        if isinstance(item, Opened):
            return self._closed(item)
        if isinstance(item, (Link, Kept, Tensor, torch.Generator, Module)) or callable(item):
            return super()._value(item, path)
        with no_dispatch():
            return copy.deepcopy(item)  # the model may change it, as it does a cache

    def _closed(self, opened: Opened) -> Any:
        kind: Any = opened.kind
        whole = kind.__new__(kind)
        if opened.attributes:
            vars(whole).update(rebuild(opened.attributes, self._value))
        if isinstance(whole, UserDict):
            vars(whole)["data"] = {}
        for key, item in rebuild(opened.items, self._value).items():
            whole[key] = item
        return whole

    def _copy(self, kept: Kept) -> Tensor:
        return self._claim(super()._copy(kept))

    def _stand_in(self, weight: Tensor) -> Tensor:
        if not (weight.requires_grad and weight.is_leaf) or is_stand_in(weight):
            return weight
        stand_in = super()._stand_in(weight)
        vars(stand_in).update(vars(weight))
        return stand_in

    def _values_of(self, weight: Tensor) -> Tensor:
        return self._earlier_weights.get(id(weight), weight.data).to(weight.device)
