"""`hyperhooks show`: a run's findings, checks, and where it stopped."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hyperhooks.cli._output import JsonFlag, print_json, status_of
from hyperhooks.findings import Finding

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
        bool, typer.Option("--follow", "-f", help="Print findings as they come, until the run ends.")
    ] = False,
    as_json: JsonFlag = False,
) -> int:
    """Show a run's findings and checks, and where each rank stopped."""
    from hyperhooks.analysis import open_run
    from hyperhooks.report.overview import overview, overview_json

    run = _await_run(path) if follow else open_run(path)
    shown: set[tuple[object, ...]] = set()
    if follow:
        run = _follow(run, shown, quiet=as_json)
    if as_json:
        print_json(overview_json(run))
    else:
        print(overview(run, [finding for finding in run.findings if _identity(finding) not in shown]))
    return status_of(run)


def _identity(finding: Finding) -> tuple[object, ...]:
    return finding.code, finding.step, finding.owner_fqn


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


def _follow(run: Run, shown: set[tuple[object, ...]], quiet: bool) -> Run:
    """Wait for the run to end, or for Ctrl-C. Returns the run as it is then."""
    from contextlib import suppress

    from hyperhooks.analysis import open_run
    from hyperhooks.report.overview import finding_blocks, state_line

    def show_state(line: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)

    with suppress(KeyboardInterrupt):
        while run.status == "running":
            fresh = [finding for finding in run.findings if _identity(finding) not in shown]
            show_state("")
            if fresh and not quiet:
                print("\n\n".join(finding_blocks(fresh)), end="\n\n", flush=True)
                shown.update(map(_identity, fresh))
            show_state(state_line(run))
            time.sleep(0.5 + len(run.recorded_ranks) / 500)  # a large job's file system is busy enough
            run = open_run(run.path)
    show_state("")
    return run
