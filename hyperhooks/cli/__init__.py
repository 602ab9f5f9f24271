"""The `hyperhooks` command.

Each public module here is one command: its function `command` is what typer calls, and
`plan_mixture.py` becomes `hyperhooks plan mixture`. A command imports what it needs inside
that function, so that none pays for another.
"""

from __future__ import annotations

import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from hyperhooks import __version__
from hyperhooks.cli._output import BAD_INPUT, print_json
from hyperhooks.files import InputError
from hyperhooks.findings import printable

_INTERRUPTED, _CLOSED_PIPE = 130, 141  # as a shell reports SIGINT and SIGPIPE


def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", help="Print the version and the kernel in use.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", hidden=True)] = False,
) -> None:
    """Names silent faults in PyTorch training."""
    if version:
        from hyperhooks.tensors import kernel_name

        if as_json:
            print_json({"version": __version__, "kernel": kernel_name()})
        else:
            print(f"hyperhooks {__version__}, kernel: {kernel_name()}")
        raise typer.Exit
    if as_json:
        raise InputError("--json goes after the command, as in `hyperhooks show RUN --json`.")
    if context.invoked_subcommand is None:
        print(context.get_help())


def application() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback(invoke_without_command=True)(_options)
    plan = typer.Typer(help="Plan a run before it starts.", rich_markup_mode=None)
    app.add_typer(plan, name="plan")
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            module = import_module(f"{__name__}.{found.name}")
            group = plan if found.name.startswith("plan_") else app
            settings = getattr(module, "CONTEXT_SETTINGS", None)
            group.command(found.name.removeprefix("plan_"), context_settings=settings)(module.command)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        status = int(application()(arguments, prog_name="hyperhooks", standalone_mode=False) or 0)
        sys.stdout.flush()
        return status
    except (BrokenPipeError, SystemExit) as error:
        # typer and rich turn a closed pipe into exit status 1, which would mean a fault.
        if not any(isinstance(cause, BrokenPipeError) for cause in (error, error.__context__)):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # the flush at exit would fail too
        return _CLOSED_PIPE
    except typer.Abort:
        return _INTERRUPTED
    except InputError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
    except Exception as error:
        # Usage errors. Their class lives in click or inside typer, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        message = f"{error.format_message()} See --help."
    print("hyperhooks: " + "\n".join(map(printable, message.splitlines())), file=sys.stderr)
    if "--json" in arguments:
        print_json({"ok": False, "error": message})
    return BAD_INPUT
