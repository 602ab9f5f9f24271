"""One forward and backward pass, cut into the head, each layer and the tail."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from itertools import pairwise
from typing import Any

from hyperhooks._torch.autograd import after_this_backward, held_tensors, next_node_number, node_number
from hyperhooks.hooks.profile.blocks import Outline
from hyperhooks.hooks.profile.clock import Clock
from hyperhooks.hooks.profile.graph import memory_of, operator_nodes


class Part(Enum):
    HEAD = "head"
    TAIL = "tail"
    GLUE = "glue"  # what runs after a block has returned
    ELSEWHERE = "elsewhere"  # another model, such as a teacher


Owner = str | Part
"""A layer by its name, or else the head or the tail."""


@dataclass
class Costs:
    forward: float = 0.0
    backward: float = 0.0
    saved: int = 0
    modules: dict[str, None] = field(default_factory=dict)
    """Those of the outline that ran in it, in order."""


class Pass:
    def __init__(self, outline: Outline, clock: Clock) -> None:
        self._outline, self._clock = outline, clock
        self._marks: list[Owner] = []
        self._first_nodes: list[int] = []
        self._forward_stamps: list[Any] = []
        self._backward_stamps: list[tuple[Owner, Any]] = []
        self._owners: list[Owner] = []
        self._costs: defaultdict[Owner, Costs] = defaultdict(Costs)

    def __len__(self) -> int:
        return len(self._marks)

    @property
    def saw_blocks(self) -> bool:
        return any(mark in self._outline.blocks for mark in self._marks)

    def mark(self, what: Owner, has_node: bool = False) -> None:
        """From now on `what` runs. `has_node`: the latest node is its own, as in reentrant checkpointing."""
        self._marks.append(what)
        self._first_nodes.append(next_node_number() - has_node)
        self._forward_stamps.append(self._clock.stamp())
        if has_node:
            self._first_nodes = [min(first, self._first_nodes[-1]) for first in self._first_nodes]

    def start_backward(self, outputs: Iterable[Any], resident: set[int] | None) -> None:
        """Saved tensors are read unless `resident`, the addresses of parameters and buffers, is None."""
        self._forward_stamps.append(self._clock.stamp())
        self._owners = self._resolve()
        last_nodes: dict[int, Any] = {}
        for node in operator_nodes(outputs):
            section = max(bisect_right(self._first_nodes, node_number(node)) - 1, 0)
            last_nodes[section] = node
            if resident is not None:
                storages = dict(map(memory_of, held_tensors(node)))
                self._costs[self._owners[section]].saved += sum(
                    storages[at] for at in storages.keys() - resident
                )
                resident.update(storages)
        # The engine runs the nodes in reverse, so a section's last node opens its backward.
        for section, node in last_nodes.items():
            node.register_prehook(lambda _, owner=self._owners[section]: self._reach(owner))

    def _reach(self, owner: Owner) -> None:
        if not self._backward_stamps:
            # This comes before DDP waits for its gradients, and before the other hooks read them.
            after_this_backward(lambda: self._reach(Part.ELSEWHERE))
        self._backward_stamps.append((owner, self._clock.stamp()))

    def _resolve(self) -> list[Owner]:
        """Whose time each mark opens. A module between two blocks is a layer if it has parameters."""
        blocks, ahead, more_blocks = self._outline.blocks, [], False
        for mark in reversed(self._marks):
            more_blocks = mark in blocks or (more_blocks and mark is not Part.HEAD)
            ahead.append(more_blocks)
        owners: list[Owner] = []
        owner: Owner = Part.HEAD
        for mark, more_blocks in zip(self._marks, reversed(ahead), strict=True):
            if mark is Part.HEAD or mark in blocks:
                owner = mark
            elif not more_blocks:
                owner = Part.TAIL
            elif owner is not Part.HEAD and isinstance(mark, str) and self._outline.others[mark]:
                owner = mark
            owners.append(mark if mark is Part.ELSEWHERE else owner)
        return owners

    def costs(self) -> dict[Owner, Costs]:
        """In the order of the forward pass."""
        costs, between = self._costs, self._clock.milliseconds
        for mark, owner, stamps in zip(
            self._marks, self._owners, pairwise(self._forward_stamps), strict=True
        ):
            costs[owner].forward += between(*stamps)
            if isinstance(mark, str):
                costs[owner].modules[mark] = None
        for (owner, start), (_, end) in pairwise(self._backward_stamps):
            costs[owner].backward += between(start, end)
        return {owner: costs[owner] for owner in self._owners if owner is not Part.ELSEWHERE}
