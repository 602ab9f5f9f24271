"""The screen of `hyperhooks show --follow`: the verdict so far, vital signs, curves, findings and ranks."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence

import numpy as np
from rich.text import Text

from hyperhooks.analysis.curves import Series
from hyperhooks.analysis.vitals import main_curves
from hyperhooks.findings import Finding, Severity, printable
from hyperhooks.phrases import counted, first_few
from hyperhooks.report.overview import gravest_first, position_lines, state_line
from hyperhooks.report.plots import Axis, Columns, latest_chance
from hyperhooks.report.summary import Summary
from hyperhooks.report.wording import figure, title_of
from hyperhooks.store import Run

_BARS, _ASCII_BARS = " ▁▂▃▄▅▆▇█", " __..--##"
_TONES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow"}
_LOWEST_PLOT, _TALLEST_PLOT = 3, 12
_FIGURE_WIDTH = 10


def screen(run: Run, width: int, height: int, ascii_only: bool = False) -> Text:
    """It fits into `width` and `height`. Curves get the room that the words leave."""
    summary = Summary.so_far(run)
    alarms = gravest_first(finding for finding in run.findings if finding.is_alarm)
    tone = _TONES[alarms[0].severity] if alarms else "bold"
    above = [
        _line(f"Run {run.path.absolute().name}: {state_line(run)}", "dim"),
        _line(f"So far: {summary.headline()}", tone),
        *(_line(line) for line in summary.lapse_lines()[:2]),
        *(_line(f"{title}: {text}") for title, text in summary.signs()),
    ]
    positions = [_line(line) for line in position_lines(run)]
    below = [
        *_spaced(_alarm_lines(alarms, width, max(2, height // 3)) + _notes_line(run.findings)),
        *_spaced(_cut(positions, max(2, height // 6), "line")),
        _line("Ctrl-C ends this view and prints the findings in full. Training goes on.", "dim"),
    ]
    curves = _Curves(main_curves(run), width, _ASCII_BARS if ascii_only else _BARS)
    lines = [*above, *_spaced(curves.lines(height - len(above) - len(below) - 1)), *below][:height]
    for line in lines:
        if ascii_only:
            line.plain = line.plain.encode("ascii", "backslashreplace").decode()
        line.truncate(width, overflow="crop" if ascii_only else "ellipsis")
    return Text("\n").join(lines)


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _spaced(lines: list[Text]) -> list[Text]:
    return [Text(), *lines] if lines else []


def _cut(lines: list[Text], room: int, noun: str) -> list[Text]:
    if len(lines) <= room:
        return lines
    return [*lines[: room - 1], _line(f"and {counted(len(lines) - room + 1, f'more {noun}')}", "dim")]


def _notes_line(findings: Sequence[Finding]) -> list[Text]:
    counts = Counter(finding.code for finding in findings if not finding.is_alarm)
    codes = (code if count == 1 else f"{code} ({count:,})" for code, count in counts.items())
    return [_line(f"Notes: {first_few(codes)}")] if counts else []


def _alarm_lines(findings: Sequence[Finding], width: int, room: int) -> list[Text]:
    """A line for each. The room that is left explains the gravest."""
    lines = [
        _line(str(finding).partition("\n")[0].removeprefix("hyperhooks "), _TONES[finding.severity])
        for finding in findings
    ]
    if not 0 < len(lines) < room:
        return _cut(lines, room, "finding")
    details = [
        _line(piece)
        for line in str(findings[0]).split("\n")[1 : room + 1]
        for piece in textwrap.wrap(line, max(width, 20), subsequent_indent="    ")
    ]
    return [lines[0], *_cut(details, room - len(lines), "line"), *lines[1:]]


class _Curves:
    """The loss as a tall plot, and each other series in one line, all over the same steps."""

    def __init__(self, series: dict[str, Series], width: int, bars: str) -> None:
        self._chance = latest_chance(series)
        series = {name: curve for name, curve in series.items() if name != "chance_loss"}
        self._series, self._bars = series, bars
        self._first = min((int(steps[0]) for steps, _ in series.values()), default=0)
        self._last = max((int(steps[-1]) for steps, _ in series.values()), default=0)
        self._margin = min(
            max([_FIGURE_WIDTH + 1, *(len(printable(title_of(name))) for name in series)]), width // 3
        )
        self._width = max(1, width - self._margin - _FIGURE_WIDTH - 2)

    def lines(self, room: int) -> list[Text]:
        if not self._series or room < 2:
            return []
        others = [name for name in self._series if name != "loss"]
        height = min(max(room - 1 - len(others), room // 3, _LOWEST_PLOT), _TALLEST_PLOT, room - 1)
        lines = self._plot("loss", height) if "loss" in self._series else []
        if left := room - 1 - len(lines):
            lines += _cut([self._plot(name, 1)[0] for name in others], left, "curve")
        first, last = f"step {self._first:,}", f"{self._last:,}"
        return [
            *lines,
            _line(f"{'':{self._margin}} {first} {last:>{max(1, self._width - len(first) - 1)}}", "dim"),
        ]

    def _plot(self, name: str, height: int) -> list[Text]:
        series = self._series[name]
        columns = Columns.of(series, self._first, self._last, self._width)
        chance = self._chance if height >= _LOWEST_PLOT else np.zeros(0)
        axis = Axis.over([columns.mean, chance])
        eighths = np.zeros(self._width, int)
        if len(columns.places):
            between = np.arange(columns.places[0], columns.places[-1] + 1)
            heights = np.interp(between, columns.places, axis.heights(columns.mean))
            eighths[between] = 1 + np.rint(heights * (8 * height - 1))
        floors = range(8 * (height - 1), -1, -8)
        rows = [[self._bars[fill] for fill in np.clip(eighths - floor, 0, 8)] for floor in floors]
        left, right = [title_of(name)], [figure(series.values[-1])]
        if height > 1:
            left += ["(log scale)"] * axis.is_log + ["--- chance"] * len(chance) + [""] * height
            right = [figure(axis.high), *[""] * (height - 2), figure(axis.low)]
        for row in np.minimum(axis.heights(chance) * height, height - 1).astype(int):
            rows[-1 - row] = [cell.replace(" ", "-") for cell in rows[-1 - row]]
        for place in columns.broken:
            rows[0][place] = "x"
        return [self._row(*parts) for parts in zip(left, map("".join, rows), right, strict=False)]

    def _row(self, title: str, cells: str, value: str) -> Text:
        title = printable(title)
        label = _line(title if len(title) <= self._margin else f"..{title[2 - self._margin :]}")
        label.truncate(self._margin, pad=True)
        plot = Text(cells, "cyan")
        plot.highlight_regex("x+", "bold red")
        return Text(" ").join([label, plot, _line(value)])
