"""What all commands share: `--json` and the exit statuses. A command returns its status."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from hyperhooks.findings import jsonable

FINE, FAULT, BAD_INPUT = 0, 1, 2

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def print_json(value: Any) -> None:
    print(json.dumps(jsonable(value), indent=2, allow_nan=False))
