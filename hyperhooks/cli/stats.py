"""`hyperhooks stats`: a run's tensors, chosen and sorted."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from hyperhooks.cli._output import FINE, JsonFlag, print_json
from hyperhooks.cli.show import DEFAULT_RUN, RunArgument
from hyperhooks.files import InputError
from hyperhooks.findings import printable

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from hyperhooks.report.statistics import Record

_ROWS_ON_SCREEN = 50


def command(
    path: RunArgument = DEFAULT_RUN,
    name: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Names, such as '*.mlp.*'. Repeatable.")
    ] = None,
    step: Annotated[str | None, Option(metavar="RANGES", help="Steps, such as 0-3,100.")] = None,
    rank: Annotated[str | None, Option(metavar="RANGES", help="Ranks, such as 0,4-7.")] = None,
    kind: Annotated[list[str] | None, Option(metavar="KINDS", help="Kinds, such as output,grad.")] = None,
    sort: Annotated[
        str | None, Option(metavar="COLUMN", help="Sort by this; the largest statistic first.")
    ] = None,
    reverse: Annotated[bool, Option("--reverse", help="Turn the order of --sort round.")] = False,
    limit: Annotated[
        int | None,
        Option(min=0, metavar="N", help="At most N rows; 0 for all. Default: 50 in a table, else all."),
    ] = None,
    merged: Annotated[bool, Option("--merged", help="One row a tensor, merged over the ranks.")] = False,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write CSV to FILE; - for standard output.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """List and sort the statistics of a run's tensors."""
    from hyperhooks.analysis import open_run
    from hyperhooks.analysis.listing import Listing
    from hyperhooks.report import statistics
    from hyperhooks.report.csv import write_csv
    from hyperhooks.report.progress_bar import with_progress

    if as_json and str(csv) == "-":
        raise InputError("--json and --csv - both need standard output. Give --csv a file.")
    on_screen = not (as_json or csv)
    limit = _ROWS_ON_SCREEN if limit is None and on_screen else limit or None
    run = open_run(path)
    listing = Listing(run, name or [], step, rank, kind, merged, sort, reverse)
    tables = with_progress(listing.tables(), len(listing.steps), "Reading steps")
    rows = statistics.records(listing.arrange(tables, limit and limit + on_screen))
    if csv:
        count = write_csv(csv, listing.header, (list(row.values()) for row in rows))
        if as_json:
            print_json({"csv": str(csv), "count": count})
    elif as_json:
        statistics.print_json_records(rows)
    else:
        _print_rows(rows, limit, listing.sort, listing.why_empty)
    for file, cause in run.damaged.items():
        print(
            printable(f"hyperhooks: {file} is damaged, and that part is left out: {cause}."), file=sys.stderr
        )
    return FINE


def _print_rows(
    records: Iterator[Record], limit: int | None, sort: str | None, why_empty: Callable[[], str]
) -> None:
    from hyperhooks.report.statistics import print_records

    rows = list(records)
    if not rows:
        print(why_empty())
        return
    print_records(rows[:limit], sort)
    if limit and rows[limit:]:
        print(f"The first {limit:,} rows. --limit 0 lists all.")
