from __future__ import annotations

import os
import shutil
import subprocess
import sys
from typing import Annotated

import typer

from hyperhooks.cli._output import JsonFlag, print_json
from hyperhooks.files import InputError

# Everything after the script's name belongs to the script.
CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def command(
    script: Annotated[
        list[str], typer.Argument(help="A script, `-m MODULE` or a launcher, with its arguments.")
    ],
    config: Annotated[
        str | None, typer.Option(help="Presets or a config file, as HYPERHOOKS takes them.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Run a script with hyperhooks on: the same as setting HYPERHOOKS."""
    program = None if script[0].endswith(".py") else shutil.which(script[0])
    if program is None and not (script[0].startswith("-") or os.path.exists(script[0])):
        raise InputError(f"{script[0]}: there is no such script or program.")
    arguments = [program, *script[1:]] if program else [sys.executable, *script]
    environment = {**os.environ, "HYPERHOOKS": config or os.environ.get("HYPERHOOKS") or "1"}
    if not as_json and os.name == "posix":
        os.execve(arguments[0], arguments, environment)  # so that signals reach the script itself
    status = subprocess.run(arguments, env=environment, stdout=sys.stderr if as_json else None).returncode
    if as_json:
        print_json({"exit_status": status})
    return status if status >= 0 else 128 - status
