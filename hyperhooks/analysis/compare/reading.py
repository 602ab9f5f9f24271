"""Reads two runs side by side, in bounded memory."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from hyperhooks.analysis import ProgressBar
from hyperhooks.analysis.compare.frames import COLUMNS, Catalog, Frame
from hyperhooks.analysis.compare.layouts import RankSum, reconcile, rescale
from hyperhooks.analysis.compare.padding import without_padding
from hyperhooks.analysis.compare.pairs import Pairs, WorstRanks, align
from hyperhooks.analysis.compare.series import RunSeries
from hyperhooks.analysis.foreign import is_rough
from hyperhooks.store import Run

_WINDOW_ROWS = 100_000
"""How many rows of one rank are held at a time."""
_READ_AHEAD = 2


class Reader:
    """Gives the pairs of each common step: from the rank where they differ most, or summed over the ranks."""

    def __init__(self, a: Run, b: Run, catalog: Catalog, progress: ProgressBar) -> None:
        self.runs, self.catalog, self._progress = (a, b), catalog, progress
        self.series = RunSeries(a), RunSeries(b)
        self.rough = is_rough(a), is_rough(b)
        """For each run, whether it is a dump of msprobe."""
        self.own_steps = a.stat_steps(), b.stat_steps()
        self.steps = sorted(set(self.own_steps[0]) & set(self.own_steps[1]))
        """Those that both have statistics of."""
        self.same_layout = a.ranks == b.ranks
        self.lacks_ranks = False
        """Whether something was left out, since a rank has no statistics at a step."""
        self._against_msprobe = sum(self.rough) == 1
        self._scaled_apart = self.series[0].loss_scales != self.series[1].loss_scales and not any(self.rough)
        self._raw_gradients = a.ranks > 1 or b.ranks > 1 or any(side.loss_scales for side in self.series)
        """Whether msprobe's gradients would differ from ours, which are summed, reduced and unscaled."""
        self._window = 1
        self._ranks = sorted(set(a.recorded_ranks) & set(b.recorded_ranks))
        if self.steps:
            self._probe()

    def _probe(self) -> None:
        """Learn from the first step how many steps fit into memory, and whether the layouts are the same."""
        shared = [[rank, rank] for rank in self._ranks]
        for ranks in shared or [[run.recorded_ranks[0] for run in self.runs]]:
            tables = [
                _read(run, self.steps[:1], rank, COLUMNS) for run, rank in zip(self.runs, ranks, strict=True)
            ]
            if all(map(len, tables)):
                break
        self._window = max(1, _WINDOW_ROWS // max(1, *map(len, tables)))
        frames = self.catalog.frames(*tables)
        if self.same_layout and all(map(len, frames)):
            pairs = align(*frames)
            same_sizes = np.array_equal(pairs.a["numel"], pairs.b["numel"])
            passes = {(int(frame["micro"].max()), self.catalog.last_model_call(frame)) for frame in frames}
            same_passes = len(passes) == 1
            self.same_layout = same_sizes or (same_passes and self.runs[0].ranks == 1)
            self.same_layout &= same_passes or any(self.rough)
        self.same_layout &= bool(self._ranks)

    def __iter__(self) -> Iterator[tuple[int, Pairs]]:
        for start in self._shown(range(0, len(self.steps), self._window), True):
            steps = self.steps[start : start + self._window]
            pairs = (self._rank_by_rank(steps) if self.same_layout else self._summed(steps)).by_step()
            if self._raw_gradients and self._against_msprobe:
                pairs = Pairs(*(frame[~self.catalog.of_kind(frame, "grad")] for frame in pairs))
            for step in steps:
                yield step, pairs.at_step(step)

    def _shown(self, items: Sequence[int], outermost: bool) -> Iterable[int]:
        return self._progress(items, len(items), "Comparing") if outermost and len(items) > 1 else items

    def _rank_by_rank(self, steps: list[int]) -> Pairs:
        worst = None
        for tables in self._tables(steps, self._ranks, COLUMNS):
            pairs = align(*self._at_shared_steps(*self._frames(tables)))
            pairs, _ = without_padding(pairs, self.catalog, pairs.a["shape"] != pairs.b["shape"])
            if worst is None:
                worst = WorstRanks(pairs)
            else:
                worst.add(pairs)
        assert worst is not None
        return worst.result()

    def _at_shared_steps(self, a: Frame, b: Frame) -> tuple[Frame, Frame]:
        """One run may have recorded other ranks than the other. Their tensors are not missing."""
        if np.array_equal(a["step"], b["step"]):
            return a, b
        in_b, in_a = np.isin(a["step"], b["step"]), np.isin(b["step"], a["step"])
        self.lacks_ranks |= not (in_a.all() and in_b.all())
        return a[in_b], b[in_a]

    def _summed(self, steps: list[int]) -> Pairs:
        sums = RankSum(self.catalog), RankSum(self.catalog)
        ranks = sorted({*self.runs[0].recorded_ranks, *self.runs[1].recorded_ranks})
        for tables in self._tables(steps, ranks, (*COLUMNS, "layout")):
            for total, frame, table in zip(sums, self._frames(tables), tables, strict=True):
                total.add(frame, table)
        partial_steps = [step for step in steps if not self._cover_the_same(sums, step)]
        self.lacks_ranks |= bool(partial_steps)
        return reconcile(*sums, self.catalog, partial_steps)

    def _cover_the_same(self, sums: Sequence[RankSum], step: int) -> bool:
        """Whether both runs have statistics of all their ranks, or of the same ones among equally many."""
        a, b = self.runs
        in_a, in_b = (total.ranks_at.get(step, set()) for total in sums)
        return (len(in_a), len(in_b)) == (a.ranks, b.ranks) or (a.ranks == b.ranks and in_a == in_b)

    def _tables(self, steps: list[int], ranks: list[int], columns: Sequence[str]) -> Iterator[list[pa.Table]]:
        with ThreadPoolExecutor(2) as pool:
            ahead: deque[list[Future[pa.Table]]] = deque()
            for rank in self._shown(ranks, len(self.steps) <= self._window):
                ahead.append([pool.submit(_read, run, steps, rank, columns) for run in self.runs])
                if len(ahead) > _READ_AHEAD:
                    yield [future.result() for future in ahead.popleft()]
            for futures in ahead:
                yield [future.result() for future in futures]

    def _frames(self, tables: list[pa.Table]) -> tuple[Frame, Frame]:
        a, b = self.catalog.frames(*tables)
        if self._scaled_apart:
            return self._without_loss_scale(a, 0), self._without_loss_scale(b, 1)
        if self._against_msprobe and self.same_layout:
            return self._as_msprobe_has(a), self._as_msprobe_has(b)
        return a, b

    def _as_msprobe_has(self, frame: Frame) -> Frame:
        """msprobe has another checksum, only flags for NaN and inf, and no micro-batches."""
        frame = frame.copy()
        frame["has_checksum"] = False
        frame["inf"] = np.where(frame["nan"] > 0, 0, np.minimum(frame["inf"], 1))
        frame["nan"] = np.minimum(frame["nan"], 1)
        frame["call"] += frame["micro"].astype(np.int64) << 32
        self._raw_gradients |= bool(frame["micro"].any())
        frame["micro"] = 0
        return frame

    def _without_loss_scale(self, frame: Frame, side: int) -> Frame:
        own, other = (self.series[index].loss_scales for index in (side, 1 - side))
        frame = frame.copy()
        steps, places = np.unique(frame["step"], return_inverse=True)
        scales = np.array([[found.get(step, 1.0) for found in (own, other)] for step in steps.tolist()])
        scales = scales.reshape(-1, 2)[places]
        scaled = self.catalog.of_kind(frame, "grad_output") & (scales[:, 0] != scales[:, 1])
        divisors = np.where(scaled, scales[:, 0], 1)
        rescale(frame, divisors)
        frame["unpadded"]["norm"] /= divisors
        frame["unpadded"]["sketch"] /= divisors[:, None]
        frame["has_checksum"][scaled], frame["values"][scaled] = False, 0
        return frame


def _read(run: Run, steps: list[int], rank: int, columns: Sequence[str]) -> pa.Table:
    return run.stats(steps, rank, columns=columns, encoded=True)


def in_execution_order(pairs: Pairs, catalog: Catalog, by_b: bool) -> Pairs:
    """One step's pairs, sorted by the order in one of the runs."""
    frame = pairs.b if by_b else pairs.a
    keys = [frame["order"]]
    if len(np.unique(frame["order"])) < len(frame):  # pipeline stages, each of which counts from 0
        forward, backward = catalog.of_kind(frame, "input", "output"), catalog.of_kind(frame, "grad_output")
        phases = np.select([catalog.of_kind(frame, "param"), forward, backward], [0, 1, 2], 3)
        keys += [np.where(backward, -frame["rank"], frame["rank"]), phases]
    order = np.lexsort(keys)
    return pairs._replace(a=pairs.a[order], b=pairs.b[order])
