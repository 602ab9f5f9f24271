"""Rows of the statistics table for the terminal, for JSON and for a spreadsheet."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from hyperhooks.findings import jsonable
from hyperhooks.records import REAL
from hyperhooks.report.table import print_table

if TYPE_CHECKING:
    import pyarrow as pa

Record = dict[str, Any]

_NUMBERS = ("min", "max", "mean", "norm", "nan", "inf", "zeros")
_ALWAYS = ("step", "name", "kind", "dtype", "shape", *_NUMBERS, "merged")
_IF_THEY_VARY = ("rank", "root", "micro", "call", "slot")


def records(tables: Iterable[pa.Table]) -> Iterator[Record]:
    """With the checksum in hexadecimal: spreadsheets and JavaScript round 64-bit integers."""
    for table in tables:
        for batch in table.to_batches(4096):
            for row in batch.to_pylist():
                yield row if row["checksum"] is None else {**row, "checksum": f"0x{row['checksum']:016x}"}


def print_records(rows: Sequence[Record], also: str | None) -> None:
    shown = {
        *_ALWAYS,
        also,
        *("origin" for row in rows if row["origin"] not in (None, REAL)),
        *(name for name in _IF_THEY_VARY if any(row[name] != rows[0][name] for row in rows)),
    }
    header = [name for name in rows[0] if name in shown]
    cells = ([_cell(name, row[name]) for name in header] for row in rows)
    numeric = [name for name in header if any(isinstance(row[name], int | float) for row in rows)]
    print_table(header, cells, numeric=[*_NUMBERS, *numeric])


def print_json_records(rows: Iterable[Record]) -> None:
    """One JSON object, written row by row."""
    separator = ""
    print('{"rows": [', end="")
    for row in rows:
        print(separator, json.dumps(jsonable(row), allow_nan=False), sep="\n", end="")
        separator = ","
    print("\n]}")


def _cell(column: str, value: Any) -> str:
    if column == "name":
        return value or "(root)"
    if isinstance(value, list):
        return "x".join(map(str, value)) or "scalar"
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
