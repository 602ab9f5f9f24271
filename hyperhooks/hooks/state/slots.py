"""Places of tensors in modules, and words for sets of them. A tensor itself is never kept."""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Iterable, Iterator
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


def common_owner(names: Collection[str]) -> str:
    """The one name, or else the deepest module that holds them all."""
    if len(names) == 1:
        return next(iter(names))
    return ".".join(os.path.commonprefix([name.split(".")[:-1] for name in names]))


def root_fact(roots: Iterable[Root | None]) -> dict[str, str]:
    """The fact that names a finding's model, if all that it is about lies in one."""
    root, *others = set(roots) or {None}
    return {} if root is None or others else {"root": root.name}


def parts_of(names: Collection[str]) -> list[str]:
    """A few names that stand for all: `blocks.*.mlp` for that part of every block."""
    if len(names) <= 2:
        return list(names)
    paths = [name.split(".") for name in names]
    masked = [
        ["*" if part.isdigit() and index else part for index, part in enumerate(path)] for path in paths
    ]
    for depth in range(max(max(map(len, paths)) - 1, 1), 0, -1):
        parts = dict.fromkeys(
            ".".join(path[: min(depth, max(len(path) - 1, 1))]).rstrip(".*") for path in masked
        )
        if len(parts) <= 6:
            break
    return list(parts)


def listed(names: Collection[str]) -> str:
    parts = parts_of(names)
    text = ", ".join(parts[:6]) + (f" and {len(parts) - 6} more" if parts[6:] else "")
    return text if len(parts) == len(names) else f"{text} ({len(names):,} tensors)"


def at(source: str | None) -> str:
    return f" at {source}" if source else ""
