"""`hyperhooks show`: a run's findings, checks, and where it stopped."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hyperhooks.cli._output import JsonFlag, print_json, status_of

if TYPE_CHECKING:
    from hyperhooks.store import Run

DEFAULT_RUN = Path("hyperhooks_runs")
_PATIENCE_SECONDS = 60
RunArgument = Annotated[
    Path,
    typer.Argument(metavar="RUN", envvar="HYPERHOOKS_DIR", help="A run, or a folder of runs for its newest."),
]


def command(
    path: RunArgument = DEFAULT_RUN,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Watch the run live, until it ends.")
    ] = False,
    as_json: JsonFlag = False,
) -> int:
    """Show a run's findings, checks and vital signs, and where each rank stopped."""
    from hyperhooks.analysis import open_run
    from hyperhooks.report.overview import overview, overview_json

    if follow:
        from hyperhooks.report.follow import Follower

        follower = Follower(_await_run(path.expanduser()))
        follower.follow(quiet=as_json)
        run, findings = follower.run, follower.unprinted
    else:
        run = open_run(path)
        findings = run.findings
    if as_json:
        print_json(overview_json(run))
    else:
        print(overview(run, findings))
    return status_of(run)


def _await_run(path: Path) -> Run:
    """A job makes its directory only at its first step."""
    from hyperhooks.analysis import open_run

    def is_empty() -> bool:
        return not path.exists() or (path.is_dir() and not any(path.glob("*/*")))

    if is_empty():
        print(f"Waiting for a run in {path}. Ctrl-C stops.", file=sys.stderr)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while is_empty() and time.monotonic() < deadline:
            time.sleep(0.5)
    return open_run(path)
