"""Finding the tensors in a module's arguments or result."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypeGuard

from torch import Tensor

from hyperhooks.objects import class_attribute, is_plain_list, items_of

MAX_TENSORS = 256
MAX_DEPTH = 8
MAX_ITEMS = 4096
"""How many items of containers one call looks at, in all."""
_LEAVES = frozenset({type(None), bool, int, float, str, bytes})


def is_tensor(value: Any) -> TypeGuard[Tensor]:
    """For a value of the user's: `isinstance` would ask a proxy for its `__class__`."""
    return issubclass(type(value), Tensor)


def is_given(value: Any) -> bool:
    """Whether an optional input is there: it is not None, not empty, and no list of Nones."""
    if is_tensor(value):
        return bool(value.is_nested or value.numel())
    is_list = issubclass(type(value), (list, tuple))
    return value is not None and not (is_list and all(item is None for _, item in items_of(value)))


def flatten(value: Any, limit: int = MAX_TENSORS) -> list[tuple[str, Tensor]]:
    """The first `limit` tensors in a nested value, each with its path, such as `hidden_states.2`.

    Tuples, lists, mappings and dataclasses are opened, and nothing else: iterating could use it up.
    """
    if type(value) is Tensor and limit > 0:
        return [("", value)]
    found: list[tuple[str, Tensor]] = []
    if issubclass(type(value), Tensor):
        found.append(("", value))
    else:
        _collect(value, "", found, limit, (), MAX_ITEMS)
    return found[:limit]


def _collect(
    value: Any,
    prefix: str,
    found: list[tuple[str, Tensor]],
    limit: int,
    parents: tuple[int, ...],
    budget: int,
) -> int:
    """Add a container's tensors to `found`, and return what is left of the budget of items."""
    for key, item in _items(value):
        if budget <= 0 or len(found) >= limit:
            break
        budget -= 1
        if type(item) in _LEAVES:
            continue
        if issubclass(type(item), Tensor):
            found.append((f"{prefix}{key}", item))
        elif len(parents) < MAX_DEPTH - 1 and item is not value and id(item) not in parents:
            budget = _collect(item, f"{prefix}{key}.", found, limit, (*parents, id(value)), budget)
    return budget


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(value)
    # A list of token ids or texts must not use up the budget before the tensors beside it.
    if kind is tuple or kind is list:
        return () if kind is list and is_plain_list(value) else enumerate(value)
    if issubclass(kind, tuple) and (names := class_attribute(value, "_fields")):
        return zip(names, tuple.__iter__(value), strict=False)
    if issubclass(kind, (tuple, list, Mapping)):
        return items_of(value)
    names = class_attribute(value, "__dataclass_fields__") or ()
    return ((name, getattr(value, name, None)) for name in names)
