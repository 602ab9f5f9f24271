from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Annotated

import typer

from hyperhooks.cli._output import FINE, JsonFlag, print_json
from hyperhooks.cli.show import DEFAULT_RUN, RunArgument
from hyperhooks.files import InputError

if TYPE_CHECKING:
    from hyperhooks.store import Run


def command(
    path: RunArgument = DEFAULT_RUN,
    steps: Annotated[int, typer.Option(min=1, max=10**6, help="How many steps to record.")] = 3,
    at: Annotated[int | None, typer.Option(min=0, help="The first of them. By default, the next.")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Ask a live job for full statistics of its next steps."""
    from hyperhooks.store import load
    from hyperhooks.store.requests import Request, write_request

    run = load(path)
    if run.status != "running":
        raise InputError(f"{run.path}: this run is not live (its status is {run.status}).")
    first = _step_that_all_ranks_can_make(run) if at is None and run.ranks > 1 else at
    write_request(run.path, Request(steps, first))
    if as_json:
        print_json({"run": run.path, "steps": steps, "first_step": first})
    else:
        start = "the next step" if first is None else f"step {first:,}"
        print(f"Asked for {steps:,} steps from {start}. Read them with: hyperhooks stats {run.path}")
    return FINE


def _step_that_all_ranks_can_make(run: Run) -> int:
    """Each rank looks for requests by its own clock, so a step that is some looks away is named."""
    from hyperhooks.store import load
    from hyperhooks.store.requests import POLL_SECONDS

    before, start = _furthest(run), time.monotonic()
    time.sleep(POLL_SECONDS)
    now = _furthest(load(run.path))
    per_second = (now - before + 1) / (time.monotonic() - start)
    return now + 1 + math.ceil(3 * POLL_SECONDS * per_second)


def _furthest(run: Run) -> int:
    return max((progress.step for progress in run.progress.values()), default=0)
