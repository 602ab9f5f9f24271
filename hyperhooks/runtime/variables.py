"""The running code's variables, for state that no model or optimizer leads to."""

from __future__ import annotations

import functools
from collections import deque
from types import CellType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from hyperhooks.events.source import frames, is_library
from hyperhooks.objects import attributes, class_name, first_items
from hyperhooks.runtime.stack import objects_in_scope, variables

_DEEPEST = 3
_MOST_OBJECTS = 20_000
_MOST_ITEMS = 64
_CLOSED = (str, bytes, int, float, type, NoneType, Tensor, Dataset)


def variables_in_scope() -> dict[str, Any]:
    """Those of the user's own code, innermost first, and then each library's `self`, named by its class."""
    own: dict[str, Any] = {}
    receivers: dict[str, Any] = {}
    for frame in frames():
        if is_library(frame.f_code.co_filename):
            if frame.f_code.co_varnames[:1] == ("self",):
                receiver = variables(frame).get("self")
                receivers.setdefault(class_name(receiver), receiver)
            continue
        for name, value in [*variables(frame).items(), *dict.items(frame.f_globals)]:
            if type(name) is str and name[:2] != "__" and own.setdefault(name, value) is not value:
                own.setdefault(f"{frame.f_code.co_name}.{name}", value)
    return own | {name: value for name, value in receivers.items() if name not in own}


def instances_in_scope(kinds: tuple[type, ...]) -> list[Any]:
    """Those that the running code's variables hold, or lead to through a few attributes or items."""
    found, seen = [], set[int]()
    queue = deque((value, 0) for value in objects_in_scope())
    while queue and len(seen) < _MOST_OBJECTS:
        value, depth = queue.popleft()
        if id(value) in seen or issubclass(type(value), _CLOSED):
            continue
        seen.add(id(value))
        if issubclass(type(value), kinds):
            found.append(value)
            depth = 0  # it may hold more of its kind, as a chain of schedulers does
        if depth < _DEEPEST:
            queue += [(member, depth + 1) for member in _members(value)]
    return found


def _members(value: Any) -> list[Any]:
    kind = type(value)
    if kind is MethodType:
        return [value.__self__]
    if kind is FunctionType:
        return [*(value.__defaults__ or ()), *map(_content, value.__closure__ or ())]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    own = attributes(value)
    if issubclass(kind, ModuleType) and (type(file := own.get("__file__")) is not str or is_library(file)):
        return []
    items = first_items(value, _MOST_ITEMS) if issubclass(kind, (dict, list, tuple, set)) else []
    return [*(item for _, item in items), *own.values()]


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # its variable has no value yet
        return None
