"""A run in a few kilobytes, fit to commit: its series, and five numbers for each of some of its tensors."""

from __future__ import annotations

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

import pyarrow as pa

from hyperhooks.analysis.foreign import ForeignRun, Record, to_table
from hyperhooks.files import InputError
from hyperhooks.records import SKETCH_SIZE
from hyperhooks.store import Run, schema
from hyperhooks.store.query import Numbers

SUFFIX = ".json.gz"
FORMAT = 1
MOST_TENSORS = 220
_MOST_STEPS = 50
_MAX_BYTES = 2**24
_PROBES = 4
_KEY = ("step", "root", "name", "kind", "slot")
_COLUMNS = (*_KEY, "micro", "call", "parent", "dtype", "shape", "numel", "nan", "inf", "norm", "sketch")
_UNREADABLE = (OSError, EOFError, zlib.error, RecursionError)
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError)


class Digest(ForeignRun):
    def __init__(
        self, path: Path, rows: list[Record], series: list[Record], setup: Any, thinned: bool
    ) -> None:
        self._rows: dict[int, list[Record]] = {}
        for row in rows:
            self._rows.setdefault(row["step"], []).append(row)
        super().__init__(path, {0: sorted(self._rows)})
        self._series, self._setup, self.thinned = series, setup, thinned

    @classmethod
    def of(cls, run: Run) -> Digest:
        """With all tensors of the first steps on the lowest rank. `write` chooses among them."""
        rank = run.recorded_ranks[0]
        steps = run.stat_steps(rank)[:_MOST_STEPS]
        table = run.stats(steps, rank, columns=[*_COLUMNS, "order"])
        rows = (
            table.sort_by([("step", "ascending"), ("order", "ascending")]).drop_columns("order").to_pylist()
        )
        for row in rows:
            sketch = row["sketch"] and [sum(row["sketch"][first::_PROBES]) for first in range(_PROBES)]
            row["norm"], row["sketch"] = _short(row["norm"]), sketch and list(map(_short, sketch))
        series = [{**point, "rank": 0} for point in run.series(rank).to_pylist() if point["step"] in steps]
        setup = {key: value for key, value in (run.note("setup") or {}).items() if key != "script"}
        return cls(run.path, rows, series, setup, thinned=False)

    @classmethod
    def read(cls, path: Path) -> Digest:
        try:
            with gzip.open(path) as file:
                data = json.loads(file.read(_MAX_BYTES))
            if data["format"] != FORMAT:
                raise InputError(
                    f"{path}: this baseline has format {data['format']!r:.20}. Upgrade hyperhooks."
                )
            rows, series = (_as_rows(data[name]) for name in ("tensors", "series"))
            digest = cls(path, rows, series, data["setup"], thinned=True)
            digest.series()  # these two raise on values that no column can hold
            to_table([row for step in digest._rows for row in digest.rows(step, 0)], 0, 0)
        except InputError:
            raise
        except _UNREADABLE + _MALFORMED:
            raise InputError(f"{path}: this baseline is damaged, or is a Git LFS pointer.") from None
        return digest

    def write(self, path: Path) -> None:
        kept = _thinned([row for rows in self._rows.values() for row in rows])
        data = {
            "format": FORMAT,
            "setup": self._setup,
            "series": _as_columns(self._series),
            "tensors": _as_columns(kept),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(json.dumps(data, separators=(",", ":")).encode(), mtime=0))

    @property
    def step_range(self) -> str:
        steps = sorted({*self._rows, *(point["step"] for point in self._series)})
        return f"{steps[0]}-{steps[-1]}" if steps else "none"

    def rows(self, step: int, rank: int) -> list[Record]:
        # Sums of the sketch's entries estimate a distance as the entries do, only less sharply.
        padding = [0.0] * SKETCH_SIZE
        return [
            {**row, "sketch": row["sketch"] and (row["sketch"] + padding)[:SKETCH_SIZE]}
            for row in self._rows[step]
        ]

    def series(self, ranks: Numbers = None) -> pa.Table:
        return schema.plain(pa.Table.from_pylist(self._series, schema.SERIES))

    def note(self, name: str, rank: int | None = None) -> Any:
        return self._setup if name == "setup" else None


def _short(value: float | None) -> float | None:
    return value and float(f"{value:.7g}")


def _as_columns(rows: list[Record]) -> dict[str, list[Any]]:
    return {name: [row[name] for row in rows] for name in rows[0]} if rows else {}


def _as_rows(columns: dict[str, list[Any]]) -> list[Record]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _thinned(rows: list[Record]) -> list[Record]:
    """The most telling tensors. Each is kept with all its calls, and a class that does not fit is sampled."""
    first_step = min((row["step"] for row in rows), default=0)
    tensors: dict[tuple[Any, ...], list[Record]] = {}
    for row in rows:
        tensors.setdefault(tuple(row[name] for name in _KEY), []).append(row)
    classes: dict[int, list[list[Record]]] = {}
    seen = set()
    for calls in tensors.values():
        priority = _priority(calls[0], first_step)
        content = repr([(row["step"], row["kind"], row["norm"], row["sketch"]) for row in calls])
        # A module often returns just what its last child did.
        if not priority or content not in seen or calls[0]["kind"] == "param":
            classes.setdefault(priority, []).append(calls)
        seen.add(content)
    kept: set[int] = set()
    for _, members in sorted(classes.items()):
        room, wanted = max(MOST_TENSORS - len(kept), 0), sum(map(len, members))
        count = min(len(members), len(members) * room // wanted)
        kept.update(id(row) for index in range(count) for row in members[index * len(members) // count])
    return [row for row in rows if id(row) in kept]


def _priority(row: Record, first_step: int) -> int:
    if not row["name"] and row["kind"] != "grad_output":
        return 0  # the batch and the model's result
    if row["step"] == first_step:
        return {"output": 1, "param": 2, "grad": 3}.get(row["kind"], 4)
    return {"param": 5, "grad": 6}.get(row["kind"], 7) + 3 * (row["step"] - first_step - 1)
