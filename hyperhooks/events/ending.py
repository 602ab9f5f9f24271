"""Tells whether the process is on its way out through an error."""

from __future__ import annotations

import sys
import threading
from multiprocessing.process import BaseProcess
from types import FrameType

_worker_frame: FrameType | None = None


def follow_worker() -> None:
    """Keep the frame that runs a multiprocessing worker.

    Newer Pythons drop a worker's exception before its exit handlers run. Only the exit code is left, there.
    """
    global _worker_frame
    bootstrap = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None and frame.f_code is not bootstrap:
        frame = frame.f_back
    _worker_frame = frame


def _inherited() -> bool:
    """Whether the exception being handled is the parent's, which forked this worker in an `except` block."""
    trace = sys.exc_info()[2]
    outer = _worker_frame and _worker_frame.f_back
    while trace is not None and outer is not None:
        if trace.tb_frame is outer:
            return True
        outer = outer.f_back
    return False


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def status_after(error: BaseException | None) -> str:
    if not is_failure(error):
        return "finished"
    return "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"


def is_interactive() -> bool:
    """Whether this is a notebook or a prompt, where an error does not end the process."""
    return hasattr(sys, "ps1")


def ending_error() -> BaseException | None:
    """What is unwinding the stack, or what has ended the script or the worker."""
    error = None if _inherited() else sys.exc_info()[1]
    if error is None and not is_interactive():
        error = getattr(sys, "last_value", None)
    if error is None and _worker_frame is not None and (code := _worker_frame.f_locals.get("exitcode")):
        return SystemExit(code)
    return error
