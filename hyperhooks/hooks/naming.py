"""Words for a set of tensors, so that one finding can speak of them all."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from hyperhooks.events import Param, Root
from hyperhooks.names import common_module
from hyperhooks.phrases import counted, first_few


def count_of(parameters: Collection[Param]) -> str:
    return counted(len(parameters), "parameter")


def common_owner(names: Collection[str]) -> str:
    """The one name, or else the deepest module that holds them all."""
    if len(names) == 1:
        return next(iter(names))
    return common_module(names)


def root_fact(roots: Iterable[Root | None]) -> dict[str, str]:
    """The fact that names a finding's model, if all that it is about lies in one."""
    root, *others = set(roots) or {None}
    return {} if root is None or others else {"root": root.name}


def _parts_of(names: Collection[str]) -> list[str]:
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
    parts = _parts_of(names)
    text = first_few(parts)
    return text if len(parts) == len(names) else f"{text} ({len(names):,} tensors)"
