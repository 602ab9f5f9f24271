"""Copies of what a model holds, on the host: its modes, buffers and plain attributes, or chosen tensors."""

from __future__ import annotations

import copy
import random
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from hyperhooks._torch.modules import live_buffer_table, parts_in
from hyperhooks.events.source import is_library
from hyperhooks.objects import attributes

_LARGEST_COPY = 2**22
"""In elements. A larger tensor is taken for a table that never changes."""
_LONGEST_LIST = 1024
_OWN_ATTRIBUTES = frozenset(vars(Module()))
_ABSENT: Any = object()
_NUMBERS = (type(None), bool, int, float, np.number)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)

Slot = tuple[int, str]
"""An attribute: the id of its table, and its key there."""


@dataclass(eq=False)
class _Copy:
    original: Any
    content: Any


def _saved(value: Any, depth: int = 0) -> Any:
    """A copy of a plain value, or `_ABSENT` for any other."""
    if isinstance(value, _NUMBERS):
        return value
    if type(value) is Tensor and value.layout is torch.strided and not (value.is_meta or value.is_nested):
        is_small = value.numel() <= _LARGEST_COPY
        return _Copy(value, value.detach().to("cpu", copy=True) if is_small else None)
    if isinstance(value, torch.Generator):
        return _Copy(value, value.get_state())
    if isinstance(value, _GENERATORS) or (isinstance(value, np.ndarray) and value.size <= _LARGEST_COPY):
        return _Copy(value, copy.deepcopy(value))
    if type(value) in (list, tuple, deque, dict) and len(value) <= _LONGEST_LIST and depth < 3:
        pairs = value.items() if type(value) is dict else enumerate(value)
        items = {key: _saved(item, depth + 1) for key, item in pairs}
        return _ABSENT if any(item is _ABSENT for item in items.values()) else _Copy(value, items)
    return _ABSENT


def _write_back(tensor: Tensor, values: Tensor) -> None:
    """torch refuses writes to inference tensors and to broadcast ones, such as a `meshgrid`."""
    is_broadcast = any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if not (is_broadcast or tensor.is_inference()):
        tensor.data.copy_(values)


def _restored(saved: Any, in_place: bool) -> Any:
    if not isinstance(saved, _Copy):
        return saved
    original, content = saved.original, saved.content
    if isinstance(original, Tensor):
        if content is None or original.is_inference():
            return original
        if not in_place or original.shape != content.shape or original.grad_fn is not None:
            return content.to(original.device, copy=True)
        _write_back(original, content)
        return original
    if isinstance(original, torch.Generator):
        return original.set_state(content)
    if not isinstance(content, dict):
        return copy.deepcopy(content)
    items = {key: _restored(item, in_place) for key, item in content.items()}
    if type(original) is tuple:
        return tuple(items.values())
    target = original if in_place else copy.copy(original)
    target.clear()
    target.update(items) if type(target) is dict else target.extend(items.values())
    return target


def _leaves(saved: Any) -> Iterator[Any]:
    if isinstance(saved, _Copy) and isinstance(saved.content, dict):
        for item in saved.content.values():
            yield from _leaves(item)
    elif not (isinstance(saved, _Copy) and isinstance(saved.original, (torch.Generator, *_GENERATORS))):
        yield saved


def _same(a: Any, b: Any) -> bool:
    if not (isinstance(a, _Copy) and isinstance(b, _Copy)):
        return not isinstance(a, _Copy) and not isinstance(b, _Copy) and bool(a == b)
    if a.content is None or b.content is None:
        return a.original is b.original
    if isinstance(a.content, Tensor) and isinstance(b.content, Tensor):
        return torch.equal(a.content, b.content)
    return bool(np.array_equal(a.content, b.content))


def _is_flag(value: Any) -> bool:
    """A new one says that something was set up on first use, such as hooks. That cannot be undone."""
    return type(value) is bool


def _tables(module: Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """Its attributes, its buffers, and by name the attributes of the user's helpers, such as a normaliser."""
    yield "", vars(module)
    if isinstance(buffers := live_buffer_table(module), dict):
        yield "", buffers
    for key, item in vars(module).items():
        file = getattr(sys.modules.get(type(item).__module__), "__file__", None)
        is_own = type(item).__module__ == "__main__" or (file is not None and not is_library(file))
        if is_own and attributes(item) and not isinstance(item, (Module, Parameter)):
            yield key, vars(item)


class Backup:
    """The values of these tensors at this moment, whatever their size."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._copies = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors]

    def restore(self) -> None:
        for tensor, values in self._copies:
            if tensor.shape == values.shape:
                _write_back(tensor, values)


class State:
    """The state of these models at this moment, apart from their parameters."""

    def __init__(self, *models: Module) -> None:
        self._tables: dict[int, dict[str, Any]] = {}
        self._keys: dict[int, set[str]] = {}
        self._owners: dict[int, tuple[Module, str]] = {}
        self._saved: dict[Slot, Any] = {}
        self._modes: dict[Module, bool] = {}
        for model in models:
            self.add(model)

    def add(self, model: Module) -> None:
        """Parts that it has already stay as they were."""
        for module in parts_in(model):
            self._modes.setdefault(module, getattr(module, "training", False))  # a frozen one has none
            for prefix, table in _tables(module):
                if id(table) not in self._tables:
                    self._tables[id(table)], self._keys[id(table)] = table, set(table)
                    self._owners[id(table)] = module, prefix
                    copies = {key: _saved(table[key]) for key in table if key not in _OWN_ATTRIBUTES}
                    self._saved |= {(id(table), key): it for key, it in copies.items() if it is not _ABSENT}

    def owner(self, slot: Slot) -> tuple[Module, str]:
        """The module that holds it, and its name there."""
        module, prefix = self._owners[slot[0]]
        return module, f"{prefix}.{slot[1]}".lstrip(".")

    def tensors(self, slot: Slot) -> list[Tensor]:
        held = (item.original for item in _leaves(self._saved.get(slot)) if isinstance(item, _Copy))
        return [item for item in held if isinstance(item, Tensor)]

    def differences(self, earlier: State) -> list[Slot]:
        """The attributes whose values are not what they were. One that is new counts."""
        changed = []
        for slot in self._saved:
            if slot in earlier._saved:
                now, then = list(_leaves(self._saved[slot])), list(_leaves(earlier._saved[slot]))
                if len(now) != len(then) or not all(map(_same, now, then)):
                    changed.append(slot)
            elif slot[0] in earlier._tables and slot[1] not in earlier._keys[slot[0]]:
                changed += [] if _is_flag(self._saved[slot]) else [slot]
        return changed

    def restore(self) -> None:
        for module, training in self._modes.items():
            module.training = training
        for number, table in self._tables.items():
            for key in table.keys() - self._keys[number]:
                if _saved(table[key]) is not _ABSENT and not _is_flag(table[key]):
                    del table[key]
        for (number, key), saved in self._saved.items():
            self._tables[number][key] = _restored(saved, in_place=True)

    def put(self, slots: Collection[Slot]) -> None:
        """Give these attributes copies of the values that they had, and leave the rest."""
        for slot in slots:
            if slot in self._saved:
                self._tables[slot[0]][slot[1]] = _restored(self._saved[slot], in_place=False)
            else:
                self._tables[slot[0]].pop(slot[1], None)
