"""Draws a plan so that no task is ever a whole batch off its quota.

A task's n-th draw has a window: from the step at which its quota passes n - 1, to the step at which it
reaches n. Taking the open window that closes first meets every window. The seed then swaps draws
wherever both stay within their windows.
"""

from __future__ import annotations

import heapq
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import count, islice
from typing import Any

from hyperhooks.files import InputError
from hyperhooks.plan.mixture.plan import MixturePlan, SourcePlan, TaskPlan

_BLOCK = 256  # draws are swapped within blocks of this many steps

Draw = tuple[int, int, int]  # the last step of its window, the first, and the index of what is drawn


class MixtureSampler:
    """Yields the task of each step, from `start` to the plan's end.

    The order depends on the plan and the seed alone, so all ranks agree without talking.
    """

    def __init__(self, plan: MixturePlan, seed: int = 0, start: int = 0) -> None:
        self.plan = plan
        self.seed = seed
        self.step = start
        if not 0 <= start <= plan.steps:
            raise InputError(f"start is {start}, but the plan has {plan.steps:,} steps.")

    def __len__(self) -> int:
        """The steps that are left."""
        return self.plan.steps - self.step

    def __iter__(self) -> Iterator[str]:
        return (task for task, _ in self.with_sources())

    def with_sources(self) -> Iterator[tuple[str, int]]:
        """Each step's task, with the index of the source to take its batch from."""
        names, tasks = list(self.plan.tasks), list(self.plan.tasks.values())
        order = _order(tasks, self.plan.steps, str(self.seed), self.step)
        drawn = Counter(islice(order, self.step))
        sources = [self._sources(task, index, drawn[index]) for index, task in enumerate(tasks)]
        for index in order:
            self.step += 1
            yield names[index], next(sources[index])

    def _sources(self, task: TaskPlan, index: int, start: int) -> Iterator[int]:
        if len(task.sources) == 1:
            return count(0, 0)
        return islice(_order(task.sources, math.ceil(task.steps), f"{self.seed}/{index}", start), start, None)

    def state_dict(self) -> dict[str, Any]:
        shares = {name: float(task.probability) for name, task in self.plan.tasks.items()}
        return {"seed": self.seed, "step": self.step, "probabilities": shares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["probabilities"] != self.state_dict()["probabilities"] or state["step"] > self.plan.steps:
            raise InputError(
                "The sampler's state is from another plan. To change plans in mid-run, pass start=."
            )
        self.seed, self.step = state["seed"], state["step"]


def _order(parts: Sequence[TaskPlan | SourcePlan], steps: int, seed: str, start: int) -> Iterator[int]:
    """Indices into `parts`. Those before `start` serve only to be counted, and come in any order."""
    draws = _by_deadline(
        [part.probability for part in parts], [math.ceil(part.steps) for part in parts], steps
    )
    for first in range(0, steps, _BLOCK):
        block = list(islice(draws, _BLOCK))
        if first + _BLOCK > start:
            _shuffle(block, first, random.Random(f"{seed}:{first}"))
        yield from (index for _, _, index in block)


def _by_deadline(shares: list[Fraction], limits: list[int], steps: int) -> Iterator[Draw]:
    ratios = [share.as_integer_ratio() for share in shares]
    drawn = [0] * len(shares)
    waiting = [(0, index) for index, share in enumerate(shares) if share]
    ready: list[Draw] = []
    for step in range(steps):
        while waiting and waiting[0][0] <= step:
            opens, index = heapq.heappop(waiting)
            part, whole = ratios[index]
            heapq.heappush(ready, (((drawn[index] + 1) * whole - 1) // part, opens, index))
        draw = heapq.heappop(ready)
        index = draw[2]
        drawn[index] += 1
        if drawn[index] < limits[index]:
            part, whole = ratios[index]
            heapq.heappush(waiting, (drawn[index] * whole // part, index))
        yield draw


def _shuffle(block: list[Draw], first: int, generator: random.Random) -> None:
    for here in range(len(block)):
        earliest = max(block[here][1] - first, 0)
        # Only random() is promised to give the same numbers in every version of Python.
        there = earliest + int(generator.random() * (here - earliest + 1))
        if block[there][0] >= first + here:
            block[here], block[there] = block[there], block[here]
