"""What all commands share: `--json` and the exit statuses. A command returns its status."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hyperhooks.findings import Severity, jsonable

if TYPE_CHECKING:
    from hyperhooks.store import Run

FINE, FAULT, BAD_INPUT, INCOMPLETE = 0, 1, 2, 3

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def status_of(run: Run) -> int:
    if any(finding.severity is Severity.ERROR for finding in run.findings):
        return FAULT
    return INCOMPLETE if run.lapses else FINE  # a mere warning must not hide that


def print_json(value: Any) -> None:
    print(json.dumps(jsonable(value), indent=2, allow_nan=False))
