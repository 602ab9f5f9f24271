"""`hyperhooks compare`: where two runs, dumps or checkpoints first differ."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from hyperhooks.cli._output import FAULT, FINE, INCOMPLETE, JsonFlag, print_json
from hyperhooks.files import InputError


def command(
    a: Annotated[
        Path, typer.Argument(metavar="A", help="A run, an msprobe dump or a safetensors checkpoint.")
    ],
    b: Annotated[Path, typer.Argument(metavar="B", help="The one to hold against it.")],
    exact: Annotated[bool, typer.Option("--exact", help="Compare bits.")] = False,
    tolerance: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[GLOB=]LIMIT", help="A relative tolerance, for all names or for some. Repeatable."
        ),
    ] = None,
    mapping: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Names in A and their names in B, in YAML, JSON or TOML."),
    ] = None,
    csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write every tensor of every common step; - for stdout."),
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Find where two runs first differ, and whether the data, a weight, a computation or a gradient does."""
    from hyperhooks.analysis.compare import Entry, compare
    from hyperhooks.report.csv import write_csv
    from hyperhooks.report.progress_bar import with_progress

    if exact and tolerance:
        raise InputError("--exact compares bits, so it takes no --tolerance.")
    if as_json and str(csv) == "-":
        raise InputError("--json and `--csv -` would both go to standard output. Give --csv a file.")
    comparison = compare(
        a,
        b,
        exact=exact,
        tolerances=dict(map(_tolerance, tolerance or ())),
        mapping=mapping,
        entries=None if csv is None else partial(write_csv, csv, Entry._fields),
        progress=with_progress,
    )
    if as_json:
        print_json(comparison)
    elif str(csv) != "-":
        print(comparison)
    return FINE if comparison.equal else INCOMPLETE if comparison.verdict == "incomplete" else FAULT


def _tolerance(text: str) -> tuple[str, float]:
    pattern, _, limit = (part.strip() for part in text.rpartition("="))
    try:
        return pattern or "*", float(limit.removesuffix("%")) / (100 if limit.endswith("%") else 1)
    except ValueError:
        raise InputError(f"--tolerance {text}: expected a number, as in 1e-3 or '*.attn.*=1e-2'.") from None
