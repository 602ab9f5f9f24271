"""Finds 16-bit copies of the weights among the script's variables. No model or optimizer leads to them."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from hyperhooks._torch.modes import no_function_modes
from hyperhooks._torch.modules import buffer_table, child_table, is_built, named_tensors, parameters_in
from hyperhooks.objects import attributes, first_items

_HALF = (torch.bfloat16, torch.float16)
_MOST_OBJECTS = 3000
_MOST_MEMBERS = 128
_DEEPEST = 5
_CLOSED = (
    str,
    bytes,
    int,
    float,
    type,
    type(None),
    FunctionType,
    MethodType,
    ModuleType,
    Dataset,
    DataLoader,
)
_MODULE_TABLES = frozenset(vars(Module()))

Copy = dict[str, Tensor]


def _is_half(value: Any) -> bool:
    with no_function_modes():
        return issubclass(type(value), Tensor) and value.dtype in _HALF


def _members(value: Any, count: int) -> list[tuple[Any, Any]]:
    kind = type(value)
    if issubclass(kind, (dict, list, tuple)):
        return first_items(value, count)
    left_out = ("state", "param_groups") if issubclass(kind, Optimizer) else ()
    children = list(child_table(value).items()) if is_built(value) else []
    own = (
        item
        for item in attributes(value).items()
        if item[0] not in left_out and item[0] not in _MODULE_TABLES
    )
    return [*children, *own][:count]


def _copy_in(value: Any, trained: Collection[int]) -> tuple[Copy, bool]:
    """The 16-bit tensors of a container, and whether it is a whole model apart from the trained one."""
    if is_built(value):
        if any(id(tensor) in trained for tensor in parameters_in(value)):
            return {key: tensor for key, tensor in buffer_table(value).items() if _is_half(tensor)}, False
        tensors = named_tensors(value)
        return {key: tensor for key, tensor in tensors if _is_half(tensor)}, bool(tensors)
    first = first_items(value, 4) if issubclass(type(value), (dict, list, tuple)) else []
    if not any(issubclass(type(item), Tensor) for _, item in first):
        return {}, False
    members = enumerate(first_items(value, _MOST_OBJECTS))
    named = ((str(key if type(key) in (str, int) else index), item) for index, (key, item) in members)
    return {key: item for key, item in named if _is_half(item) and id(item) not in trained}, True


def find_copies(variables: Mapping[str, Any], trained: Collection[int]) -> dict[str, Copy]:
    """By a path such as `ema.shadow`. `trained` has the ids of the tensors that optimizers hold."""
    found: dict[str, Copy] = {}
    seen: set[int] = set()
    queue = deque((name, value, 0, 0) for name, value in variables.items())
    while queue and len(seen) < _MOST_OBJECTS:
        path, value, depth, modules_above = queue.popleft()
        if id(value) in seen or issubclass(type(value), (*_CLOSED, Tensor)):
            continue
        seen.add(id(value))
        copy, is_whole = _copy_in(value, trained)
        if copy:
            found[path] = copy
        modules_above += issubclass(type(value), Module)
        if depth < _DEEPEST and modules_above <= 2 and not is_whole:
            members = _members(value, _MOST_MEMBERS)
            queue += [
                (f"{path}.{key}", item, depth + 1, modules_above)
                for key, item in members
                if type(key) in (str, int)
            ]
    return found
