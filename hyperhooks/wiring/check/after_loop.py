"""Notices that a short script has left its training loop, before what follows can change anything.

Leaving the loop is no reason to end the script: an evaluation or another loop may come, and the audit should
see them. It is ended at a `finally` around the loop, or before it touches a file, a server or a program.
"""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from hyperhooks._torch.tracing import never_compiled
from hyperhooks.events.source import frames, is_library

_LOOPS = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)
_EFFECTS = {
    "open": "write a file",
    **dict.fromkeys(("os.rename", "os.remove", "shutil.rmtree"), "move or delete a file"),
    **dict.fromkeys(("socket.connect", "socket.sendto"), "reach a server"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.exec"), "start a program"),
}
"""By Python's audit events."""
_HOUSEKEEPING = ("hyperhooks", "torch", "multiprocessing", "importlib", "tempfile", "logging")
"""These packages' own files and sockets, such as those of the compiler and of a loader's workers."""


class AfterLoop:
    """`on_cleanup` and `on_effect` need not return. The second is told what the script is about to do."""

    def __init__(self, on_cleanup: Callable[[], None], on_effect: Callable[[str], None]) -> None:
        self._on_cleanup, self._on_effect = on_cleanup, on_effect
        self._loop: tuple[str, range] | None = None
        sys.addaudithook(self._notice)

    def see_loop(self) -> None:
        """To be called from inside the training loop. The outermost loop counts, such as that of epochs."""
        cleanup = None
        for frame, node in _running_statements():
            if isinstance(node, _LOOPS):
                self._loop = frame.f_code.co_filename, _lines(node, node)
                if cleanup is not None:
                    _call_at(*cleanup, self._on_cleanup)
                return
            if isinstance(node, ast.Try) and node.finalbody and not is_library(frame.f_code.co_filename):
                lines = _lines(node.finalbody[0], node)
                cleanup = (frame, lines) if frame.f_lineno < lines.start else cleanup

    @never_compiled
    def _notice(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in _EFFECTS or self._loop is None or (event == "open" and not opens_to_write(args)):
            return
        file, lines = self._loop
        is_in_loop = any(frame.f_code.co_filename == file and frame.f_lineno in lines for frame in frames())
        if not is_in_loop and _is_asked_by_script(sys._getframe(1)):
            self._on_effect(_EFFECTS[event])


def opens_to_write(arguments: tuple[Any, ...]) -> bool:
    """For those of the audit event `open`."""
    path, _, flags = arguments
    return not isinstance(path, int) and path != os.devnull and bool(flags & (os.O_WRONLY | os.O_RDWR))


def _is_asked_by_script(frame: FrameType | None) -> bool:
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] not in _HOUSEKEEPING:
        if not is_library(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False


def _call_at(frame: FrameType, lines: range, action: Callable[[], None]) -> None:
    """A debugger or a coverage tool keeps its trace function."""

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line" and frame.f_lineno in lines:
            action()
        return on_line

    if sys.gettrace() in (None, getattr):
        frame.f_trace = on_line
        # A frame is traced only while a global function is set. This one gives None for each new frame, and
        # has no Python code that would slow calls down or be compiled.
        sys.settrace(getattr)


def _lines(first: ast.stmt | ast.expr, last: ast.stmt | ast.expr) -> range:
    return range(first.lineno, (last.end_lineno or 0) + 1)


def _running_statements() -> Iterator[tuple[FrameType, ast.AST]]:
    """Outermost first."""
    for frame in itertools.dropwhile(_is_launcher, reversed(list(frames()))):
        for node in _statements_around(frame.f_code.co_filename, frame.f_lineno):
            yield frame, node


def _is_launcher(frame: FrameType) -> bool:
    """multiprocessing starts its workers with `python -c`."""
    return is_library(frame.f_code.co_filename) or frame.f_code.co_filename == "<string>"


@functools.cache
def _statements_around(file: str, line: int) -> list[ast.AST]:
    """Outermost first, within the function that holds the line."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # the file has been edited since
        return []
    around: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, (ast.stmt, ast.expr)) and line in _lines(node, node):
            around = [] if isinstance(node, ast.FunctionDef) else [*around, node]
    return around
