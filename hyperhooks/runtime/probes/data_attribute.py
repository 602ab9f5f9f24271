"""Notes whose `.data` the script takes. A write through it counts no version, and may leave no trace."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any
from weakref import WeakSet

from torch import Tensor

from hyperhooks._torch.modes import no_function_modes
from hyperhooks._torch.tracing import never_compiled, transparent
from hyperhooks.tensors.unwrap import storage_of


class DataAttribute:
    """Stands in for `Tensor.data` between `start` and `stop`, and passes everything on to torch's own."""

    def __init__(self) -> None:
        self._original: Any = inspect.getattr_static(Tensor, "data")
        self._storages: WeakSet[Any] = WeakSet()

    def start(self) -> None:
        if "data" not in vars(Tensor):  # torch's own is inherited
            Tensor.data = self  # type: ignore[assignment]

    def stop(self) -> None:
        if vars(Tensor).get("data") is self:
            del Tensor.data

    def was_taken(self, tensor: Tensor) -> bool:
        """Of this tensor, or of one that shares its memory."""
        return storage_of(tensor) in self._storages

    @never_compiled
    def _note(self, tensor: Tensor) -> None:
        with contextlib.suppress(Exception), no_function_modes():
            self._storages.add(storage_of(tensor))

    @transparent
    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self._original  # `__torch_function__` must still be given torch's own getter
        self._note(tensor)
        return self._original.__get__(tensor, owner)

    @transparent
    def __set__(self, tensor: Tensor, value: Tensor) -> None:
        self._original.__set__(tensor, value)

    def __eq__(self, other: object) -> bool:
        # Dynamo compares the two, and breaks its graph if it thinks that a subclass overrides `data`.
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)
