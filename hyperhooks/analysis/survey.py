"""One pass over a run, in bounded memory, for all that the report draws."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from hyperhooks.analysis import ProgressBar, no_progress
from hyperhooks.analysis.curves import Curve, by_name, drawn
from hyperhooks.analysis.layers import Layers
from hyperhooks.analysis.progress import behind, ranks_of
from hyperhooks.analysis.ranges import Ranges
from hyperhooks.analysis.rank_spread import RankSpread
from hyperhooks.analysis.tensors import Catalog, plan_windows, read_window
from hyperhooks.store import Run

_TELL_RANKS_APART = ("loss", "lr", "grad_norm", "loss_scale")


class Survey:
    def __init__(self, run: Run, progress: ProgressBar = no_progress) -> None:
        self.run = run
        self.catalog = Catalog()
        self.ranges = Ranges()
        self.ranks = RankSpread(run)
        self.curves = self._read_series(progress)
        self.steps = run.stat_steps()
        self.layers = Layers(self.catalog, self.steps, loss_is_scaled="loss_scale" in self.curves)
        windows = plan_windows(run, self.steps)
        self._read_statistics(progress(windows, len(windows), "Reading statistics"))
        self.updates_are_estimated = not self.layers.update.recorded
        if self.updates_are_estimated:
            self._estimate_updates(progress(windows, len(windows), "Reading weights"))
        self._judge_ranks()

    def _read_series(self, progress: ProgressBar) -> dict[str, Curve]:
        curves: dict[str, Curve] = {}
        for rank in progress(self.run.recorded_ranks, len(self.run.recorded_ranks), "Reading series"):
            for name, series in by_name(self.run.series(rank)).items():
                curves.setdefault(name, Curve()).add(*series)
                if name in _TELL_RANKS_APART:
                    self.ranks.add_series(rank, name, *series)
        return {name: curves[name] for name in drawn(curves)}

    def _read_statistics(self, windows: Iterable[Sequence[int]]) -> None:
        for steps in windows:
            if window := read_window(self.run, self.catalog, steps):
                self.layers.add(window)
                self.ranges.add(window.local)
                if len(self.run.recorded_ranks) > 1:
                    self.ranks.add_rows(window.local)

    def _estimate_updates(self, windows: Iterable[Sequence[int]]) -> None:
        for steps in windows:
            if window := read_window(self.run, self.catalog, steps, "param", ["sketch"]):
                self.layers.estimate_updates(window.whole)

    def _judge_ranks(self) -> None:
        accounts = self.ranks.accounts
        for rank in behind(self.run.progress):
            accounts[rank].is_behind = True
        for finding in self.run.findings:
            ranks = set(ranks_of(finding))
            if finding.is_alarm and not accounts.keys() <= ranks:
                for rank in accounts.keys() & ranks:
                    accounts[rank].alarms.append(finding.code)
