"""Runs a schedule on paper. The step time is the longest path through its blocks."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from hyperhooks.files import InputError
from hyperhooks.plan.pipeline.schedules import Block, Phase, Schedule

# What a block does to the count of micro-batches whose activations its cell holds.
HELD = {Phase.FORWARD: 1, Phase.BACKWARD: -1, Phase.INPUT_GRADIENT: 0, Phase.WEIGHT_GRADIENT: -1}


class Simulator:
    """Times come as one vector of `durations`: each cell's forward and backward time, cell after cell."""

    def __init__(self, schedule: Schedule, transfer_time: float = 0.0) -> None:
        self.schedule = schedule
        self.transfer_time = transfer_time
        self.orders = [schedule.order(stage) for stage in range(schedule.stages)]
        self.blocks: list[Block] = []
        """In an order in which each block follows all that it waits for."""
        # For each block: the one before it on its stage, the one that makes its input, the transfer
        # between the two, and its place in `_block_times`. Blocks count from 1; 0 is the step's start.
        self._links: list[tuple[int, int, float, int]] = []
        self._link_blocks()

    def _link_blocks(self) -> None:
        stages, cells = self.schedule.stages, self.schedule.cells
        stage_of = [self.schedule.stage_of(cell) for cell in range(cells)]
        # A micro-batch makes `2 * cells` hops, forward and then back. Each holds its block's number.
        hops = [[0] * (2 * cells) for _ in range(self.schedule.micro_batches)]
        route = stage_of + stage_of[::-1]
        queues, latest = [deque(order) for order in self.orders], [0] * stages
        ready = deque(range(stages))
        while ready:
            stage = ready.popleft()
            queue = queues[stage]
            while queue:
                phase, micro_batch, cell = queue[0]
                hop = 2 * cells - 1 - cell if phase else cell
                hands_on = phase is not Phase.WEIGHT_GRADIENT
                source = hops[micro_batch][hop - 1] if hop else 0
                if hop and not source:
                    break
                lag = self.transfer_time if hop and hands_on and route[hop - 1] != stage else 0.0
                slot = 2 * cell + phase if phase <= Phase.BACKWARD else 2 * cells + cell
                self._links.append((latest[stage], source, lag, slot))
                self.blocks.append(queue.popleft())
                latest[stage] = len(self.blocks)
                if hands_on:
                    hops[micro_batch][hop] = latest[stage]
                    ready.append(route[(hop + 1) % len(route)])
        if any(queues):
            raise InputError(
                f"{self.schedule.title} deadlocks with {self.schedule.micro_batches} micro-batches on "
                f"{stages} stages. Make micro_batch_num a multiple of {stages}, or turn vpp_less_memory off."
            )

    @staticmethod
    def _block_times(durations: np.ndarray) -> list[float]:
        return [*durations.tolist(), *(durations[1::2] / 2).tolist()]

    def _ends(self, durations: np.ndarray) -> list[float]:
        times, ends = self._block_times(durations), [0.0]
        for before, source, lag, slot in self._links:
            free, arrived = ends[before], ends[source] + lag
            ends.append((free if free > arrived else arrived) + times[slot])
        return ends

    def step_time(self, durations: np.ndarray) -> float:
        return max(self._ends(durations))

    def longest_path(self, durations: np.ndarray) -> tuple[float, np.ndarray]:
        """The step time, and the path that sets it: how often it meets each duration, then its transfer time.

        Under any other durations the same path still has to be run, so it bounds their step time from below.
        """
        ends = self._ends(durations)
        step_time, transfers, size = max(ends), 0.0, len(durations)
        block, visits = ends.index(step_time), [0] * (size + size // 2)
        while block:
            before, source, lag, slot = self._links[block - 1]
            visits[slot] += 1
            if ends[before] > ends[source] + lag:
                block = before
            else:
                block, transfers = source, transfers + lag
        path = np.array([*visits[:size], transfers])
        path[1:size:2] += np.array(visits[size:]) / 2
        return step_time, path

    def stage_paths(self) -> list[np.ndarray]:
        """For each stage, the path that reaches it, runs all its work, and takes the last gradient home."""
        paths = []
        for stage, order in enumerate(self.orders):
            visits, first = np.zeros((self.schedule.cells, 2)), order[0].cell
            returns = order[-1].phase is Phase.BACKWARD
            visits[:first] = 1, returns
            visits[self.schedule.cells_of(stage)] = self.schedule.micro_batches
            paths.append(np.append(visits, (1 + returns) * first * self.transfer_time))
        return paths

    def timeline(self, durations: np.ndarray) -> Iterator[tuple[Block, float, float]]:
        """Each block with its start and end. The blocks of one stage come in the order in which they run."""
        times, ends = self._block_times(durations), self._ends(durations)
        for block, (*_, slot), end in zip(self.blocks, self._links, ends[1:], strict=True):
            yield block, end - times[slot], end

    @cached_property
    def in_flight(self) -> list[np.ndarray]:
        """For each stage, the moments at which memory can peak: a row of micro-batches held, by chunk."""
        return [_peaks(order, self.schedule.cells_of(stage)) for stage, order in enumerate(self.orders)]


def _peaks(order: Sequence[Block], cells: Sequence[int]) -> np.ndarray:
    held, moments, rising = dict.fromkeys(cells, 0), set(), False
    for phase, _, cell in order:
        if rising and phase:
            moments.add(tuple(held.values()))
        held[cell] += HELD[phase]
        rising = not phase
    rows = np.array(sorted(moments), dtype=float)
    # Memory is linear in a row, so one below another, or midway between two others, never holds the peak.
    rows = rows[[(rows >= row).all(axis=1).sum() == 1 for row in rows]]
    known = set(map(tuple, rows.tolist()))
    steps = {tuple(step) for step in np.diff(rows, axis=0).tolist()}
    return rows[[not any({tuple(row + step), tuple(row - step)} <= known for step in steps) for row in rows]]
