"""Looks into the script's objects without running any of their code.

`getattr`, `vars`, `isinstance` and iteration can each call the object's own methods. Those may count, draw
random numbers, load something or raise.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Mapping
from itertools import islice
from types import MappingProxyType
from typing import Any

# What `vars` gives where no class is in the way. A proxy can catch every other spelling of it.
_instance_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)
_bases, _class_dict, _class_name = (vars(type)[name].__get__ for name in ("__mro__", "__dict__", "__name__"))
_SEQUENCES: tuple[Any, ...] = (list, tuple, set)


def attributes(value: Any) -> dict[str, Any]:
    """Its own attributes, as they are stored."""
    try:
        found = _instance_dict(ctypes.py_object(value), None)
    except AttributeError:
        return {}
    return dict.copy(found) if type(found) is dict else dict(dict.items(found))


def class_name(value: Any) -> str:
    return str(_class_name(type(value)))


def class_attribute(value: Any, name: str) -> Any:
    """As its class or a base stores it, so a property comes unevaluated. None if there is none."""
    tables = (_class_dict(base) for base in _bases(type(value)))
    return next((table[name] for table in tables if name in table), None)


def setting(holder: Any, name: str) -> Any:
    """An entry of a dict, or an attribute of another object. None if there is none."""
    stored = holder if issubclass(type(holder), dict) else attributes(holder)
    return dict.get(stored, name, class_attribute(holder, name))


def items_of(container: Any) -> Iterable[tuple[Any, Any]]:
    """What a list, tuple, set or mapping stores, by index or key. Nothing for any other object."""
    kind = type(container)
    if issubclass(kind, dict):
        return dict.items(container)
    for sequence in _SEQUENCES:
        if issubclass(kind, sequence):
            return enumerate(sequence.__iter__(container))
    if kind is MappingProxyType:
        return container.items()
    if not issubclass(kind, Mapping):
        return ()
    # Such a class keeps a dict, as `UserDict` and `TensorDict` do, or else its entries are its attributes.
    own = attributes(container)
    tables = [value for value in own.values() if issubclass(type(value), dict)]
    return [item for table in tables or [own] for item in dict.items(table)]


def first_items(container: Any, count: int) -> list[tuple[Any, Any]]:
    """Taken in one go, since another thread may be adding to it."""
    return list(islice(items_of(container), count))


def is_plain_list(container: Any) -> bool:
    """Whether it is a long list of numbers or texts, such as token ids, with nothing else to find in it."""
    kind = type(container)
    if (kind is not list and kind is not tuple) or len(container) <= 16:
        return False
    return type(container[0]) is type(container[-1]) in (int, float, str)
