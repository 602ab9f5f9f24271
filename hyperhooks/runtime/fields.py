"""Gives a model's inputs their names."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hyperhooks.events.source import frames
from hyperhooks.objects import class_attribute, first_items
from hyperhooks.runtime.stack import variables
from hyperhooks.tensors.nested import is_tensor

_MOST_FIELDS = 256
_ENTRY_METHODS = ("forward", "training_step", "validation_step")


def call_fields(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = _positional_names(forward) if args else []
    named = {
        names[index] if index < len(names) else f"args.{index}": value for index, value in enumerate(args)
    }
    return _opened({**named, **kwargs})


def _positional_names(forward: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [
        item.name for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)
    ]


def entry_fields(model: torch.nn.Module) -> dict[str, Any]:
    """The arguments of the model's running method, where the loop did not call the model itself."""
    nearest = None
    for frame in frames():
        code = frame.f_code
        if not (code.co_argcount and hasattr(type(model), code.co_name)):
            continue
        found = variables(frame)
        if found.get(code.co_varnames[0]) is not model:
            continue
        count = code.co_argcount + code.co_kwonlyargcount
        arguments = {name: found.get(name) for name in code.co_varnames[1:count]}
        if code.co_flags & inspect.CO_VARKEYWORDS:
            extra = found.get(code.co_varnames[count + bool(code.co_flags & inspect.CO_VARARGS)])
            arguments.update(extra if isinstance(extra, dict) else {})
        if code.co_name in _ENTRY_METHODS:
            return _opened(arguments)
        nearest = nearest or arguments
    return _opened(nearest or {})


def _opened(arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments`, and beside them the fields of any that is a whole batch."""
    inner: dict[str, Any] = {}
    for name, value in arguments.items():
        members = _members(value)
        if members is not None and any(is_tensor(member) for member in members.values()):
            inner.update(members)
        elif name == "batch" and issubclass(type(value), (tuple, list)):
            for index, item in first_items(value, _MOST_FIELDS):
                inner.update(_members(item) or {f"{name}.{index}": item})
    return {**arguments, **{name: value for name, value in inner.items() if arguments.get(name) is None}}


def _members(value: Any) -> dict[str, Any] | None:
    if issubclass(type(value), Mapping):
        return {str(key): item for key, item in first_items(value, _MOST_FIELDS)}
    if class_attribute(value, "__dataclass_fields__") is not None:
        return {item.name: getattr(value, item.name, None) for item in dataclasses.fields(value)}
    if issubclass(type(value), tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    return None
