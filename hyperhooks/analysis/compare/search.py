"""Goes through two runs in execution order, up to the first difference that rounding cannot explain."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from hyperhooks.analysis.compare import causes
from hyperhooks.analysis.compare.comparison import Comparison
from hyperhooks.analysis.compare.frames import Catalog, Frame
from hyperhooks.analysis.compare.gaps import Gaps, Scales, known
from hyperhooks.analysis.compare.pairs import Pairs
from hyperhooks.analysis.compare.reading import Reader, in_execution_order
from hyperhooks.analysis.compare.result import Divergence, Entry, Sensitivity, Status
from hyperhooks.analysis.compare.series import Point, Series, points
from hyperhooks.analysis.compare.setup import least_floor
from hyperhooks.analysis.compare.tolerance import Judge
from hyperhooks.analysis.foreign import is_rough
from hyperhooks.records import COMPILER_SUSPECT, RECOMPUTED_RANDOM
from hyperhooks.store import Run

_GRADIENT_SUM = re.compile(r"/.*\.add_?$")


class Search:
    def __init__(
        self, a: Run, b: Run, renames: Mapping[str, str], tolerances: Mapping[str, float], result: Comparison
    ) -> None:
        self.result, self.catalog = result, Catalog(renames)
        series = Series(a), Series(b)
        self.reader = Reader(a, b, self.catalog, series)
        self.points = points(*series, self.reader.same_layout)
        self.recorded = [
            side.steps | set(steps) for side, steps in zip(series, self.reader.own_steps, strict=True)
        ]
        self.judge = Judge(tolerances, max(map(least_floor, (a, b))), is_rough(a) or is_rough(b))
        self.first: Gaps | None = None
        self.last: Gaps | None = None
        """The first and the last step that have statistics."""
        self.paired: set[int] = set()
        self.alone: tuple[set[int], set[int]] = (set(), set())
        self.unchecked = self.unread = False
        self._scales = Scales(series[0].means("lr"))
        self._judged: dict[int, tuple[Status, float | None]] = {}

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
        gaps = Gaps(
            in_execution_order(pairs, catalog, b.ranks < a.ranks or is_rough(a) > is_rough(b)), catalog
        )
        gaps.read_values(a, b)
        self.judge.start(step, self._scales.at(step, gaps.pairs.a, catalog, gaps.floors))
        judged: dict[int, tuple[Status, float | None]] = {}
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
            result.first_divergence = self._past_compiled_code(result.first_divergence, gaps.pairs, loss_row)
        self._judge_rows(gaps, judged, loss_row, len(gaps.same), searching)
        self._look_for_missing_gradients(gaps)
        entries += [self._judge_point(step, point, has_outputs) for point in numbers.values()]
        if not with_entries:
            return []
        alone = self._lone_entries(pairs.only_a, "only-a") + self._lone_entries(pairs.only_b, "only-b")
        return gaps.entries(judged) + entries + alone

    def _take_stock(self, gaps: Gaps) -> None:
        pairs = gaps.pairs
        self.first, self.last = self.first or gaps, gaps
        self.result.tensors += len(pairs.a)
        self.result.related |= bool((~gaps.is_data).any())
        self.unchecked |= not gaps.checked.all()
        self.unread |= bool(len(pairs.a) and np.isnan(pairs.a["norm"] + pairs.b["norm"]).all())
        self.paired.update(np.unique(pairs.a["tensor"]).tolist())
        for found, frame in zip(self.alone, (pairs.only_a, pairs.only_b), strict=True):
            found.update(np.unique(frame["tensor"]).tolist())

    def _judge_rows(
        self,
        gaps: Gaps,
        judged: dict[int, tuple[Status, float | None]],
        start: int,
        end: int,
        searching: bool,
    ) -> None:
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
                result.first_divergence = self._divergence(gaps, judged, row)
            elif searching:
                result.follows += 1
        if drift:
            for entry in gaps.entries(judged, [drift[0][1], max(drift)[1]]):
                self._note_drift(entry)

    def _has_bits(self, gaps: Gaps, row: int) -> bool:
        a, b = gaps.pairs.a[row], gaps.pairs.b[row]
        if gaps.checked[row] and (self.result.exact or a["dtype"] == b["dtype"]):
            return True
        return self.result.exact and (
            row in gaps.value_errors or a["padding"] > 0 or all(map(is_rough, self.reader.runs))
        )

    def _note_drift(self, entry: Entry) -> None:
        result = self.result
        result.first_drift = result.first_drift or entry
        telling = entry.kind == "output" or entry.name == "loss" or result.checkpoints
        if telling and (entry.error or 0) > ((result.worst_drift and result.worst_drift.error) or 0):
            result.worst_drift = entry

    def _divergence(self, gaps: Gaps, judged: dict[int, tuple[Status, float | None]], row: int) -> Divergence:
        *before, entry = gaps.entries(judged, slice(row + 1))
        a, b = (causes.summary(frame[row], self.catalog, side) for side, frame in enumerate(gaps.pairs[:2]))
        if not gaps.is_data[row] and self._drew_other_numbers(gaps.pairs, row):
            return causes.of_other_masks(entry, a, b, self.reader.same_layout)
        found = causes.of_tensor(entry, a, b, bool(gaps.is_data[row]), before, gaps is not self.first)
        return self._past_compiled_code(found, gaps.pairs, row)

    def _past_compiled_code(self, found: Divergence, pairs: Pairs, row: int) -> Divergence:
        """Recomputed rows can agree where the compiled code has done something else."""
        if found.cause not in ("computation", "gradient"):
            return found
        for side, run, frame in zip("AB", self.reader.runs, pairs[:2], strict=True):
            order = frame["order"][row] if row < len(frame) else math.inf
            for finding in run.findings:
                is_now = finding.code == COMPILER_SUSPECT and finding.step == found.step
                if is_now and type(first := finding.facts.get("next_row")) is int and first <= order:
                    return causes.of_compiler(found, side, finding)
        random = self.catalog.texts.number(RECOMPUTED_RANDOM)
        if any((frame["origin"][: row + 1] == random).any() for frame in pairs[:2]):
            states = np.stack([frame["random"][row:] for frame in pairs[:2]], axis=1)
            known = states[states.all(1)]
            if not (self.reader.same_layout and len(known) and known[0, 0] == known[0, 1]):
                return causes.of_other_masks(found.entry, found.a, found.b, self.reader.same_layout)
        return found

    def _drew_other_numbers(self, pairs: Pairs, row: int) -> bool:
        """Whether random numbers were drawn since the last tensor that agrees, and not the same in both."""
        states = np.stack([frame["random"][: row + 1] for frame in pairs[:2]], axis=1)
        known = states[states.all(1)]
        if not states[row].all() or len(known) < 2 or self.catalog.of_kind(pairs.a[[row]], "grad")[0]:
            return False
        before, after = known[-2:]
        alike = self.reader.same_layout and before[0] == before[1] and after[0] == after[1]
        return bool((before != after).all() and not alike)

    def _look_for_missing_gradients(self, gaps: Gaps) -> None:
        catalog, pairs = self.catalog, gaps.pairs
        if self.result.first_divergence or not (len(pairs.only_a) or len(pairs.only_b)):
            return
        if not catalog.of_kind(pairs.a, "grad").any() or any(map(is_rough, self.reader.runs)):
            return
        weights = pairs.a["tensor"][catalog.of_kind(pairs.a, "param")].tolist()
        for side, frame in enumerate((pairs.only_a, pairs.only_b)):
            if getattr(self.reader.runs[1 - side], "thinned", False):
                continue
            names = catalog.in_b if side else catalog.tensors
            shared = {names[number]._replace(kind="grad") for number in weights}
            for row in np.flatnonzero(catalog.of_kind(frame, "grad") & (frame["norm"] > 0)):
                if names[int(frame["tensor"][row])] in shared:
                    entry = self._lone_entries(frame[[row]], "only-b" if side else "only-a")[0]
                    found = causes.summary(frame[row], catalog, side)
                    self.result.first_divergence = causes.of_missing_gradient(
                        entry._replace(status="first"), found
                    )
                    return

    def _lone_entries(self, frame: Frame, status: Status) -> list[Entry]:
        columns = (frame[name].tolist() for name in ("step", "rank", "tensor", "micro", "call", "norm"))
        entries = []
        for step, rank, tensor, micro, call, norm in zip(*columns, strict=True):
            root, name, kind, slot = self.catalog.tensors[tensor]
            entry = Entry(step, rank, root, name, kind, slot, micro, call, status)
            found = known(norm)
            entries.append(
                entry._replace(norm_a=found) if status == "only-a" else entry._replace(norm_b=found)
            )
        return entries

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
