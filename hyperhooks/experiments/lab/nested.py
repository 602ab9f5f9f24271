"""Finds and replaces the tensors, or the `Value`s that stand for them, in a call's arguments."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hyperhooks.experiments.lab.graph import Value
from hyperhooks.objects import attributes, is_plain_list

_DEEPEST = 6


def mapped(value: Any, change: Callable[[Any, str], Any], path: str = "", objects: bool = False) -> Any:
    """`value` with `change(item, path)` in place of each tensor or `Value`. Containers are copied.

    With `objects`, so is any other object that holds some, as a batch of the user's own class does.
    """
    if isinstance(value, (Tensor, Value)):
        return change(value, path)
    if path.count(".") > _DEEPEST or isinstance(value, (torch.Size, Module, type)) or is_plain_list(value):
        return value

    def inner(key: Any, item: Any) -> Any:
        return mapped(item, change, f"{path}.{key}" if path else str(key), objects)

    if isinstance(value, (tuple, list)):
        items = [inner(index, item) for index, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if type(value) is dict:
        return {key: inner(key, item) for key, item in value.items()}
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = inner(key, item)
        return result
    own = attributes(value) if objects and not callable(value) else {}
    if not (isinstance(value, Mapping) or any(map(_holds_tensor, own.values()))) or not own:
        return value
    result = copy.copy(value)
    vars(result).update({key: inner(key, item) for key, item in own.items() if _holds_tensor(item)})
    return result


def _holds_tensor(value: Any) -> bool:
    items = (
        value.values() if isinstance(value, Mapping) else value if type(value) in (list, tuple) else [value]
    )
    return any(isinstance(item, (Tensor, Value)) for item in items)


def members(value: Any, objects: bool = False) -> Iterator[tuple[str, Any]]:
    """Each tensor or `Value` in it, with its path."""
    found: list[tuple[str, Any]] = []

    def note(item: Any, path: str) -> Any:
        found.append((path, item))
        return item

    mapped(value, note, objects=objects)
    return iter(found)
