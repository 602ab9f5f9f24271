"""Gives `strict` its exit status from an exit handler, where nothing that is raised can change it."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys


def exit_with_failure() -> None:
    atexit.unregister(exit_with_failure)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)
