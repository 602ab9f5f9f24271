"""The order in which each stage runs its work. A cell is one chunk of one stage, counted in model order."""

from __future__ import annotations

from collections import Counter, deque
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

ONE_F_ONE_B, LESS_MEMORY, GPIPE, DUALPIPE_V = SCHEDULES = ("1f1b", "less-memory", "gpipe", "dualpipev")


class Phase(IntEnum):
    FORWARD = 0
    BACKWARD = 1
    INPUT_GRADIENT = 2  # these two are the halves of a split backward pass
    WEIGHT_GRADIENT = 3


class Block(NamedTuple):
    phase: Phase
    micro_batch: int
    cell: int


@dataclass(frozen=True)
class Schedule:
    name: str
    stages: int
    interleave: int
    micro_batches: int

    @property
    def cells(self) -> int:
        return self.stages * self.interleave

    @property
    def title(self) -> str:
        if self.name == ONE_F_ONE_B:
            return "interleaved 1F1B" if self.interleave > 1 else "1F1B"
        return {LESS_MEMORY: "less-memory 1F1B", GPIPE: "GPipe", DUALPIPE_V: "DualPipeV"}[self.name]

    def stage_of(self, cell: int) -> int:
        return min(cell, self.cells - 1 - cell) if self.name == DUALPIPE_V else cell % self.stages

    def cells_of(self, stage: int) -> list[int]:
        if self.name == DUALPIPE_V:
            return [stage, self.cells - 1 - stage]
        return list(range(stage, self.cells, self.stages))

    def order(self, stage: int) -> list[Block]:
        if self.name == DUALPIPE_V:
            return self._v_order(stage)
        cells, rounds = self.cells_of(stage), self._rounds()
        forwards = [Block(Phase.FORWARD, m, cell) for batch in rounds for cell in cells for m in batch]
        backwards = [
            Block(Phase.BACKWARD, m, cell) for batch in rounds for cell in cells[::-1] for m in batch
        ]
        warm_up = min(self._warm_up(stage, len(rounds[0])), len(forwards))
        order = forwards[:warm_up]
        for pair in zip(forwards[warm_up:], backwards, strict=False):
            order += pair
        return order + backwards[len(forwards) - warm_up :]

    def _rounds(self) -> list[range]:
        """The micro-batches that pass through one chunk before the next has its turn."""
        count, size = self.micro_batches, self.stages
        if self.name == GPIPE or count < size:
            return [range(count)]
        starts = range(size + count % size, count, size)
        return [range(starts.start), *(range(start, start + size) for start in starts)]

    def _warm_up(self, stage: int, first_round: int) -> int:
        later_stages, later_chunks = self.stages - 1 - stage, self.interleave - 1
        if self.name == GPIPE:
            return self.micro_batches * self.interleave
        if self.name == LESS_MEMORY or not later_chunks:
            return later_stages + later_chunks * self.stages
        return 2 * later_stages + later_chunks * first_round

    def _v_order(self, stage: int) -> list[Block]:
        # The pattern needs two micro-batches a stage. With fewer, the missing ones are left out of it.
        pattern = _v_pattern(stage, self.stages, max(self.micro_batches, self.cells))
        cells = self.cells_of(stage)
        started: Counter[tuple[bool, int]] = Counter()
        unfinished: deque[Block] = deque()
        order = []
        for phase, chunk in pattern:
            if phase is Phase.WEIGHT_GRADIENT:
                order.append(unfinished.popleft()._replace(phase=phase))
                continue
            direction = (phase is Phase.FORWARD, chunk)
            order.append(Block(phase, started[direction], cells[chunk]))
            started[direction] += 1
            if phase is Phase.INPUT_GRADIENT:
                unfinished.append(order[-1])
        return [block for block in order if block.micro_batch < self.micro_batches]


def _v_pattern(stage: int, stages: int, micro_batches: int) -> list[tuple[Phase, int]]:
    """DualPipeV's phases and chunks. A weight gradient belongs to the oldest input gradient without one."""
    (f0, f1), (b0, b1), (i0, i1), (w, _) = ([(phase, 0), (phase, 1)] for phase in Phase)
    later, reached = stages - 1 - stage, stage + 1
    fill = [f0] * 2 * later + [f0, f1] * reached + [i1, w, f1] * later
    steady = [f0, b1, f1, b0] * (micro_batches - 2 * stages + reached) + [b1, f1, b0] * later
    drain = ([b1, b0] * reached)[:reached] + ([i1, i0] * reached)[reached:]
    return fill + steady + drain + [w, i0] * later + [w] * reached
