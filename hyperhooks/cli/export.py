"""`hyperhooks export`: a run in another tool's format."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from hyperhooks.cli._output import FINE, JsonFlag, print_json
from hyperhooks.cli.show import DEFAULT_RUN, RunArgument
from hyperhooks.files import InputError
from hyperhooks.findings import printable


def command(
    path: RunArgument = DEFAULT_RUN,
    folder: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="The same as --output.")] = None,
    msprobe: Annotated[bool, typer.Option("--msprobe", help="Write a dump for `msprobe compare`.")] = False,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FOLDER", help="A new or empty folder.")
    ] = Path("msprobe_dump"),
    as_json: JsonFlag = False,
) -> int:
    """Write a run in another tool's format."""
    from hyperhooks.analysis import open_run
    from hyperhooks.analysis.msprobe.export import export

    if not msprobe:
        raise InputError("Name the format to export to: --msprobe.")
    folder = folder or output
    count = export(open_run(path), folder)
    if as_json:
        print_json({"path": folder, "dumps": count})
    else:
        print(printable(f"Wrote {folder}, with a dump.json for each step and rank: {count:,} in all."))
    return FINE
