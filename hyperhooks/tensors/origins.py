"""Remembers something about a tensor, such as where it came from, without keeping the tensor alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

from hyperhooks.tensors.unwrap import storage_of

Origin = TypeVar("Origin")


class ByTensor(Generic[Origin]):
    """For each tensor object. Put no parameter in: a weak reference makes `swap_tensors` raise."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Origin]] = {}

    def get(self, tensor: Tensor) -> Origin | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def set(self, tensor: Tensor, origin: Origin) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), origin

    def forget(self, tensor: Tensor) -> None:
        self._entries.pop(id(tensor), None)

    def values(self) -> list[Origin]:
        """Those of dead tensors too."""
        return [origin for _, origin in self._entries.values()]

    def alive(self) -> Iterator[Origin]:
        return (origin for tensor, origin in self._entries.values() if tensor() is not None)


class ByStorage(Generic[Origin]):
    """For each block of memory, which views and `.data` share."""

    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[Any, Origin] = weakref.WeakKeyDictionary()

    def get(self, tensor: Tensor) -> Origin | None:
        storage = storage_of(tensor)
        return None if storage is None else self._entries.get(storage)

    def set(self, tensor: Tensor, origin: Origin) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._entries[storage] = origin

    def clear(self) -> None:
        self._entries.clear()
