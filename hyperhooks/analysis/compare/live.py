"""Holds a running job's tensors against a recorded run, one by one."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np

from hyperhooks.analysis.compare import causes
from hyperhooks.analysis.compare.frames import COLUMNS, Catalog, Frame, TensorKey
from hyperhooks.analysis.compare.gaps import Scales, floors
from hyperhooks.analysis.compare.pairs import distance, mismatched, size
from hyperhooks.analysis.compare.result import Divergence, Entry
from hyperhooks.analysis.compare.series import RunSeries
from hyperhooks.analysis.compare.setup import least_floor
from hyperhooks.analysis.compare.tolerance import Gap, Judge, floor_of
from hyperhooks.analysis.foreign import is_rough
from hyperhooks.analysis.groups import distinct_texts
from hyperhooks.records import Row, Stats
from hyperhooks.store import Run

_LIVE, _RECORDED = 0, 1


class Reference:
    """In what it reports, A is the reference and B the running job."""

    def __init__(self, run: Run, exact: bool, tolerances: Mapping[str, float]) -> None:
        self.run, self.rough = run, is_rough(run)
        self.compared = 0
        self.held: set[tuple[str, bool]] = set()
        """The kinds of rows that the current step has, each with whether they are an operator's."""
        self.scaled = False
        self.by_crc = False
        """Whether checksums are msprobe's."""
        self._exact, self._catalog = exact, Catalog({})
        self._judge = Judge(tolerances, least_floor(run), self.rough)
        self._series: RunSeries | None = None
        self._frame = Frame.empty()
        self._calls: dict[tuple[int, int], list[int]] = {}
        self._seen: dict[tuple[int, int], int] = {}
        self._made: set[int | None] = set()
        self._agreed: deque[Entry] = deque(maxlen=4)
        self._computing: set[int] = set()
        self._names: tuple[list[str], list[str]] = ([], [])
        self._steps = 0

    def load(self, step: int, rank: int) -> bool:
        """False if the step's rows are lost."""
        if self._series is None:
            self._series = RunSeries(self.run, rank)
            self._scales = Scales(self._series.means("lr"))
        catalog, table = self._catalog, self.run.stats(step, rank, columns=COLUMNS, encoded=True)
        frame = self._frame = catalog.frame(table, _RECORDED)
        self._calls, self._seen, self._made, self._computing = {}, {}, set(), set()
        self._agreed.clear()
        for index in np.argsort(frame["call"], kind="stable").tolist():
            place = int(frame["tensor"][index]), int(frame["micro"][index])
            self._calls.setdefault(place, []).append(index)
        inner = (catalog.in_b[number] for number, _ in self._calls)
        self.held = {(t.kind, t.is_operator) for t in inner if t.name or t.kind != "input"}
        self.scaled = step in self._series.loss_scales
        self.by_crc = self.rough and bool(frame["has_checksum"].any() and frame["checksum"].max() < 2**32)
        self._judge.start(step, self._scales.at(step, frame, catalog, floors(frame, catalog)))
        self._steps += 1
        if len(table):
            self._names = distinct_texts(table["root"]), distinct_texts(table["name"])
        return len(table) > 0

    def meet(self, roots: list[str], names: Iterable[str]) -> None:
        """Learn the job's models and their names, before any row."""
        self._catalog.meet(roots, names, *self._names)

    def check(self, row: Row, stats: Stats) -> Divergence | None:
        """None if the tensor agrees with its partner, or has none."""
        tensor = TensorKey(row.root, row.name, row.kind, row.slot)
        place = self._catalog.number(tensor, _LIVE), 0 if self.rough else row.micro
        is_data = row.kind == "input" and row.parent is None and not tensor.is_operator
        is_data &= row.micro not in self._computing or not floor_of(stats.dtype)
        if row.kind == "output":
            self._computing.add(row.micro)
        calls, turn = self._calls.get(place, []), self._seen.get(place, 0)
        repeated = stats.checksum in self._made
        self._made.add(stats.checksum)
        if row.kind in ("param", "grad"):
            turn = 0
        if turn >= len(calls) or stats.norm is None or (self.rough and row.kind == "grad" and calls[1:]):
            return None
        entry = Entry(row.step, int(self._frame["rank"][0]), *tensor, row.micro, row.call)
        found = self._judge_row(entry, stats, self._frame[calls[turn] : calls[turn] + 1], is_data)
        if found is not None and tensor.is_operator and repeated:
            return None  # an extra operator that changes nothing, and takes no partner
        self._seen[place] = turn + 1
        self.compared += 1
        if found is None:
            self._agreed.append(entry)
        else:
            found.b["origin"] = row.origin
        return found

    def _judge_row(self, entry: Entry, stats: Stats, recorded: Frame, is_data: bool) -> Divergence | None:
        catalog, first = self._catalog, recorded[0]
        dtype = str(catalog.texts.items[first["dtype"]])
        has_bits = bool(first["has_checksum"]) and self.by_crc == self.rough
        if has_bits and (int(first["checksum"]), dtype) == (stats.checksum, stats.dtype):
            return None
        live = self._as_record(stats, recorded)
        gap = Gap(
            TensorKey(entry.root, entry.name, entry.kind, entry.slot),
            max(floor_of(dtype), floor_of(stats.dtype)),
            stats.numel,
            sum(side > 1 for side in stats.shape),
            float(np.fmax(distance(recorded, live), 0)[0]),
            float(np.fmax(size(recorded, live), 0)[0]),
            abs(float(first["norm"]) - float(live["norm"][0])),
            abs(int(first["zeros"]) - (stats.zeros or 0)) if first["zeros"] >= 0 else 0,
            is_data,
        )
        limit, unlike = self._judge.limit(gap), bool(mismatched(recorded, live)[0])
        by_bits = has_bits and (self._exact or (self._judge.wants_bits(gap) and dtype == stats.dtype))
        if not (unlike or by_bits) and limit.allows(gap):
            self._judge.accept(gap)
            return None
        entry = entry._replace(
            status="first", error=None if unlike else gap.error, limit=None if by_bits else limit.distance
        )
        sides = causes.summary(first, catalog, _RECORDED), causes.summary(live[0], catalog, _LIVE)
        return causes.of_tensor(entry, *sides, is_data, self._agreed, self._steps > 1)

    def _as_record(self, stats: Stats, partner: Frame) -> Frame:
        live = partner.copy()
        for name in ("numel", "min", "max", "mean", "norm", "nan", "inf", "sketch"):
            live[name] = math.nan if getattr(stats, name) is None else getattr(stats, name)
        if self.rough:
            live["nan"], live["inf"] = bool(stats.nan), bool(stats.inf and not stats.nan)
        live["shape"] = self._catalog.shapes.number(stats.shape)
        live["dtype"] = self._catalog.texts.number(stats.dtype)
        return live
