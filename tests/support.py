"""What many tests need: the shared data and the command line."""

import importlib.util
import json
import os
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

PROJECT = Path(__file__).resolve().parent.parent
SHARED = PROJECT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the shared data is not beside the checkout")
needs_torch_2_9 = pytest.mark.skipif(
    importlib.util.find_spec("torch") is not None and version("torch").startswith("2.8."),
    reason="torch 2.8 lacks DualPipeV, and its gloo sums where FSDP asks it to average",
)


def clean_environment(**variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("HYPERHOOKS")}
    return {**inherited, **{name: str(value) for name, value in variables.items()}}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def cli(*arguments, cwd=None, **variables):
    """Run the `hyperhooks` command in a process of its own."""
    command = [sys.executable, "-m", "hyperhooks", *map(str, arguments)]
    environment = clean_environment(**variables)
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=environment, timeout=300)


def cli_json(*arguments, **options):
    """The exit status and the JSON of a command."""
    done = cli(*arguments, "--json", **options)
    assert "Traceback" not in done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)
