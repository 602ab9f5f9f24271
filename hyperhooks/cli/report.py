"""`hyperhooks report`: a run as one HTML file."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from hyperhooks.cli._output import FAULT, INCOMPLETE, JsonFlag, print_json, status_of
from hyperhooks.cli.show import DEFAULT_RUN, RunArgument
from hyperhooks.files import InputError
from hyperhooks.findings import Severity, printable


def command(
    path: RunArgument = DEFAULT_RUN,
    other: Annotated[
        Path | None, typer.Argument(metavar="[OTHER_RUN]", help="A run to compare the first with.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")] = Path(
        "report.html"
    ),
    mapping: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Names in RUN and in OTHER_RUN, as for compare.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Write a run's findings, charts and tables as one HTML file that opens offline."""
    from hyperhooks.analysis import open_run
    from hyperhooks.analysis.compare import compare
    from hyperhooks.report import html
    from hyperhooks.report.output_files import refuse_to_replace_another_kind
    from hyperhooks.report.progress_bar import with_progress

    output = output.expanduser()
    if output.is_dir():
        raise InputError(f"{output}: this is a folder. Give -o a file, such as {output / 'report.html'}.")
    refuse_to_replace_another_kind(output, "report")
    if mapping is not None and other is None:
        raise InputError("--mapping pairs the names of two runs. Give the other run too.")
    run = open_run(path)
    comparison = (
        None if other is None else compare(run, open_run(other), mapping=mapping, progress=with_progress)
    )
    library = html.chart_library()
    page = html.render(run, library, comparison, with_progress).encode()
    _write(output, page)

    if library is None:
        print(f"hyperhooks: the report has no charts. To get them: {html.HOW_TO_GET_CHARTS}", file=sys.stderr)
    errors = sum(finding.severity is Severity.ERROR for finding in run.findings)
    equal = None if comparison is None else comparison.equal
    if as_json:
        written = {"file": str(output), "bytes": len(page), "charts": library is not None}
        print_json(
            {**written, "run": str(run.path), "verdict": run.verdict, "errors": errors, "equal": equal}
        )
    else:
        print(printable(f"Wrote {output} ({len(page) / 1e6:.1f} MB)."))
    if comparison is None or equal or errors:
        return status_of(run)
    return INCOMPLETE if comparison.verdict == "incomplete" else FAULT


def _write(output: Path, page: bytes) -> None:
    """Whole or not at all, and never through a link that a stranger's run has put there."""
    if output.is_char_device() or output.is_fifo():
        output.write_bytes(page)
        return
    unfinished = output.with_name(f".hyperhooks-{os.urandom(4).hex()}")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        unfinished.write_bytes(page)
        unfinished.replace(output)
    except OSError as error:
        with contextlib.suppress(OSError):
            unfinished.unlink()
        raise InputError(f"{output}: cannot be written: {error.strerror or error}.") from None
