"""Counts what a run trains, by top-level part."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hyperhooks.events import Root, RunState
from hyperhooks.events.keepers import shape_of_weight
from hyperhooks.events.optimizers import held_ids
from hyperhooks.tensors.unwrap import is_lazy


def element_count(tensor: Tensor | None) -> int:
    return 0 if tensor is None or is_lazy(tensor) else math.prod(shape_of_weight(tensor))


@dataclass
class _Account:
    learned: set[str] = field(default_factory=set)
    """The parameters that were trained at any time."""
    parts: list[dict[str, Any]] = field(default_factory=list)

    def update(self, root: Root, held: set[int]) -> None:
        # A framework may hand its optimizer copies, and then nothing is known from what that holds.
        has_optimizer = any(id(param.tensor) in held for param in root.parameters)
        parts: dict[str, dict[str, Any]] = {}
        for param in root.parameters:
            # A target network requires grad too.
            learns = not has_optimizer or id(param.tensor) in held or param.gradient is not None
            if param.trainable and learns:
                self.learned.add(param.name)
            empty = {"root": root.name, "part": param.part, "trainable": 0, "total": 0}
            part, size = parts.setdefault(param.part, empty), element_count(param.tensor)
            part["total"] += size
            part["trainable"] += size * (param.name in self.learned)
        self.parts = list(parts.values())


def _lives_on(old: Root, roots: Sequence[Root]) -> bool:
    """Whether a model that is no longer watched was built again, or its weights are now another's."""
    owners = (id(param.owner()) for param in old.parameters)
    return any(root.kind == old.kind for root in roots) or all(
        any(owner in root.nodes for root in roots) for owner in owners
    )


class Trained:
    def __init__(self) -> None:
        self._accounts: dict[Root, _Account] = {}

    def count(self, roots: Sequence[Root], run: RunState) -> list[dict[str, Any]]:
        """Bring `roots` up to date, and give the parts of these and of earlier models."""
        held = held_ids(run)
        for root in roots:
            self._accounts.setdefault(root, _Account()).update(root, held)
        for old in self._accounts.keys() - run.roots:
            if _lives_on(old, roots):
                del self._accounts[old]
        return [part for account in self._accounts.values() for part in account.parts]
