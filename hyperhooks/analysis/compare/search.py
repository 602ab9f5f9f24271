"""Goes through two runs in execution order, up to the first difference that rounding cannot explain."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from hyperhooks.analysis.compare import blame, causes
from hyperhooks.analysis.compare.comparison import Comparison
from hyperhooks.analysis.compare.gaps import Gaps, Judged, Scales, lone_entries
from hyperhooks.analysis.compare.pairs import Pairs
from hyperhooks.analysis.compare.reading import Reader, in_execution_order
from hyperhooks.analysis.compare.result import Entry, Sensitivity, Status
from hyperhooks.analysis.compare.series import Point, points
from hyperhooks.analysis.compare.setup import least_floor
from hyperhooks.analysis.compare.tolerance import Judge

_GRADIENT_SUM = re.compile(r"/.*\.add_?$")


class Search:
    def __init__(self, reader: Reader, tolerances: Mapping[str, float], result: Comparison) -> None:
        self.reader, self.catalog, self.result = reader, reader.catalog, result
        self.points = points(*reader.series, reader.same_layout)
        self.judge = Judge(tolerances, max(map(least_floor, reader.runs)), any(reader.rough))
        self.first: Gaps | None = None
        self.last: Gaps | None = None
        """The first and the last step that have statistics."""
        self.alone: tuple[set[int], set[int]] = (set(), set())
        """For each run, the tensors that have had no partner."""
        self.unchecked = self.unread = False
        self._scales = Scales(reader.series[0].means("lr"))
        self._judged: Judged = {}

    def steps(self, with_entries: bool) -> Iterator[list[Entry]]:
        """Judge step after step. `with_entries` gives each one's entries, and goes on past the divergence."""
        result, with_statistics, statistics = self.result, set(self.reader.steps), iter(self.reader)
        for step in sorted(with_statistics | self.points.keys()):
            if result.first_divergence is None:
                result.steps.append(step)
            elif not with_entries:
                break
            if step == result.steps[0] and step > 0 and not self.reader.same_layout:
                self.judge.drifted = True  # in steps that we cannot see
            numbers = {point.name: point for point in self.points.get(step, ())}
            if step in with_statistics:
                yield self._judge_step(*next(statistics), numbers, with_entries)
            else:
                yield [self._judge_point(step, point, False) for point in numbers.values()]

    def depth(self) -> list[Entry]:
        return [] if self.last is None else self.last.entries(self._judged)

    def _judge_step(
        self, step: int, pairs: Pairs, numbers: dict[str, Point], with_entries: bool
    ) -> list[Entry]:
        result, catalog = self.result, self.catalog
        a, b = self.reader.runs
        in_order_of_b = b.ranks < a.ranks or self.reader.rough == (True, False)
        gaps = Gaps(in_execution_order(pairs, catalog, in_order_of_b), catalog)
        gaps.read_values(a, b)
        self.judge.start(step, self._scales.at(step, gaps.pairs.a, catalog, gaps.floors))
        judged: Judged = {}
        searching = result.first_divergence is None
        if searching:
            self._take_stock(gaps)
            self._judged = judged
        backward = np.flatnonzero(catalog.of_kind(gaps.pairs.a, "grad_output", "grad"))
        loss_row = backward[0] if len(backward) else len(gaps.same)
        has_outputs = bool(catalog.of_kind(gaps.pairs.a, "output").any())
        self._judge_rows(gaps, judged, 0, loss_row, searching)
        if searching and len(gaps.same):
            result.sensitivity[1:] = [Sensitivity(step, *self.judge.output_limit())]
        agreed = result.first_divergence is None
        entries = [self._judge_point(step, numbers.pop("loss"), has_outputs)] if "loss" in numbers else []
        if agreed and result.first_divergence is not None:
            result.first_divergence = blame.past_compiled_code(
                self.reader, result.first_divergence, gaps.pairs, loss_row
            )
        self._judge_rows(gaps, judged, loss_row, len(gaps.same), searching)
        result.first_divergence = result.first_divergence or blame.missing_gradient(self.reader, gaps.pairs)
        entries += [self._judge_point(step, point, has_outputs) for point in numbers.values()]
        if not with_entries:
            return []
        alone = lone_entries(pairs.only_a, 0, catalog) + lone_entries(pairs.only_b, 1, catalog)
        return gaps.entries(judged) + entries + alone

    def _take_stock(self, gaps: Gaps) -> None:
        pairs = gaps.pairs
        self.first, self.last = self.first or gaps, gaps
        self.result.tensors += len(pairs.a)
        self.result.related |= bool((~gaps.is_data).any())
        self.unchecked |= not gaps.checked.all()
        self.unread |= bool(len(pairs.a) and np.isnan(pairs.a["norm"] + pairs.b["norm"]).all())
        for found, frame in zip(self.alone, (pairs.only_a, pairs.only_b), strict=True):
            found.update(np.unique(frame["tensor"]).tolist())

    def _judge_rows(self, gaps: Gaps, judged: Judged, start: int, end: int, searching: bool) -> None:
        result, judge = self.result, self.judge
        # An extra operator changes the order in which gradients are summed, and so the sums on the way.
        regrouped = len(gaps.pairs.only_a) + len(gaps.pairs.only_b) > 0
        drift: list[tuple[float, int]] = []
        for row, gap in gaps.unequal(start, end):
            if regrouped and _GRADIENT_SUM.search(gap.tensor.name):
                judged[row] = "drift", None
                continue
            limit = judge.limit(gap)
            by_bits = (result.exact or judge.wants_bits(gap)) and self._has_bits(gaps, row)
            if not (gaps.mismatched[row] or by_bits) and limit.allows(gap):
                judged[row] = "drift", limit.distance
                if result.first_divergence is None:
                    judge.accept(gap)
                    drift.append((gap.error if gap.tensor.kind == "output" or result.checkpoints else 0, row))
                continue
            status: Status = "follows" if result.first_divergence else "first"
            judged[row] = status, None if by_bits else limit.distance
            if status == "first":
                result.first_divergence = blame.first_difference(
                    self.reader, gaps, judged, row, gaps is not self.first
                )
            elif searching:
                result.follows += 1
        if drift:
            for entry in gaps.entries(judged, [drift[0][1], max(drift)[1]]):
                self._note_drift(entry)

    def _has_bits(self, gaps: Gaps, row: int) -> bool:
        a, b = gaps.pairs.a[row], gaps.pairs.b[row]
        if gaps.checked[row] and (self.result.exact or a["dtype"] == b["dtype"]):
            return True
        return self.result.exact and (row in gaps.value_errors or a["padding"] > 0 or all(self.reader.rough))

    def _note_drift(self, entry: Entry) -> None:
        result = self.result
        result.first_drift = result.first_drift or entry
        telling = entry.kind == "output" or entry.name == "loss" or result.checkpoints
        if telling and (entry.error or 0) > ((result.worst_drift and result.worst_drift.error) or 0):
            result.worst_drift = entry

    def _judge_point(self, step: int, point: Point, has_outputs: bool) -> Entry:
        result, (name, rank, a, b) = self.result, point
        entry = Entry(step, rank, "", name, "series", error=0.0, norm_a=a, norm_b=b)
        result.related |= name != "lr" and not self.reader.steps
        if a == b or not (math.isfinite(a) or math.isfinite(b)):
            return entry
        error = abs(a - b) / max(abs(a), abs(b)) if math.isfinite(a + b) else math.inf
        limit = self.judge.series_limit(name)
        if result.exact and self.reader.same_layout:
            limit = 0.0
        if error <= limit:
            entry = entry._replace(status="drift", error=error, limit=limit)
            if result.first_divergence is None:
                self.judge.accept_series(name, error)
                self._note_drift(entry)
            return entry
        entry = entry._replace(
            status="follows" if result.first_divergence else "first", error=error, limit=limit
        )
        result.first_divergence = result.first_divergence or causes.of_series(entry, has_outputs)
        return entry
