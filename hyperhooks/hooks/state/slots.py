"""The place of a tensor in a module, by which it is followed through loads and casts without being kept."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor
from torch.nn import Module

from hyperhooks._torch.modules import WRAPPED_CHILD, buffer_table, own_tensors, parameter_table
from hyperhooks.events import Root

_WRAPPERS = frozenset(WRAPPED_CHILD.values())


class Slot(NamedTuple):
    owner: weakref.ref[Module]
    key: str
    owner_id: int

    @classmethod
    def of(cls, module: Module, key: str) -> Slot:
        return cls(weakref.ref(module), key, id(module))

    def __hash__(self) -> int:  # a module that defines `__eq__` has no hash
        return hash((self.owner_id, self.key))

    @property
    def tensor(self) -> Tensor | None:
        module = self.owner()
        if module is None:
            return None
        for table in (parameter_table(module), buffer_table(module)):
            if self.key in table:
                return table[self.key]
        return None

    def root_in(self, roots: Iterable[Root]) -> Root | None:
        for root in roots:
            node = root.nodes.get(self.owner_id)
            if node is not None and node.module() is self.owner() is not None:
                return root
        return None

    def name_in(self, roots: Iterable[Root]) -> str | None:
        root = self.root_in(roots)
        return None if root is None else f"{root.nodes[self.owner_id].name}.{self.key}".lstrip(".")


def slots_in(model: Module) -> Iterator[tuple[str, Slot, Tensor]]:
    """Each parameter and buffer, under each of its names."""
    for name, module in Module.named_modules(model, remove_duplicate=False):
        for key, tensor in own_tensors(module).items():
            yield f"{name}.{key}".lstrip("."), Slot.of(module, key), tensor


def segments(name: str) -> tuple[str, ...]:
    """A name's parts, without those that wrappers and adapters put in and savers take out."""
    return tuple(part for part in name.split(".") if part not in _WRAPPERS and part != "default")
