"""Overhears what Dynamo works out anyway when it compiles. None of this runs on a cache hit."""

from __future__ import annotations

import functools
import re
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from hyperhooks._torch import compilations as dynamo
from hyperhooks._torch.compilations import Place
from hyperhooks._torch.lookup import Name
from hyperhooks.events.compilations import Compilation, FailedGuard, GraphBreak
from hyperhooks.events.source import is_library, is_standard_library, short_path, source_line
from hyperhooks.runtime.compiled.copying import PLUMBING_FOLDERS
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.patching import replace

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_COMPARED_STRING = re.compile(r"== .*['\"].*")


@dataclass
class _Attempt:
    code: CodeType
    name: str
    graphs_before: int
    started: float = field(default_factory=time.perf_counter)
    reasons: list[str] = field(default_factory=list)
    limit: str | None = None
    breaks: list[tuple[str, list[Place]]] = field(default_factory=list)


def _name(code: CodeType, variables: dict[str, Any]) -> str:
    # torch's wrapper holds a module as `fn`, and a decorator of `forward` holds it among its `args`.
    arguments = variables.get("args")
    first = arguments[:1] if type(arguments) is tuple else ()
    kinds = map(type, (variables.get("self"), variables.get("fn"), *first))
    modules = (kind.__name__ for kind in kinds if issubclass(kind, torch.nn.Module))
    return next(modules, dynamo.function_name(code.co_name))


def _identity(code: CodeType) -> tuple[str, int, str]:
    """What a function's code shares with the copy that Dynamo runs in its place."""
    return code.co_filename, code.co_firstlineno, code.co_name


def _line(places: list[Place]) -> str | None:
    """The innermost line of the user's own, or else of a package such as transformers."""
    outside_torch = [place for place in places if not place[0].startswith(PLUMBING_FOLDERS)]
    chosen = [place for place in outside_torch if not is_library(place[0])] or outside_torch
    return f"{short_path(chosen[-1][0])}:{chosen[-1][1]}" if chosen else None


def _line_of_break(places: list[Place]) -> str | None:
    """None for a break inside torch or hyperhooks. One inside Python's own library is its caller's."""
    for filename, line in reversed(places):
        if filename.startswith(PLUMBING_FOLDERS):
            break
        if not is_standard_library(filename):
            return f"{short_path(filename)}:{line}"
    return None


def _failed_guard(reason: str) -> FailedGuard:
    text, places = dynamo.read_guard(reason)
    # A string in a batch is training data, which stays out of the record.
    text = _COMPARED_STRING.sub("== '...'", text)[:200]
    return FailedGuard(text, _line(places), dynamo.is_shape_guard(text))


class _Listener:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._attempts: list[_Attempt] = []
        """A stack, since a backend may compile in its turn. Dynamo's lock keeps other threads out."""
        self._above_graphs: set[tuple[str, int, str]] = set()

    def patch_converter(self, _: Any) -> None:
        for name in (dynamo.COUNTERS, dynamo.UNSUPPORTED):
            name.get()
        self._overhear(dynamo.EXPLAIN_RECOMPILATION, self._note_reasons)
        self._overhear(dynamo.CHECK_LIMIT, self._note_limit)
        runtime, original = self._runtime, dynamo.COMPILE_FRAME.get()

        @functools.wraps(original)
        def compile_frame(*args: Any, **kwargs: Any) -> Any:
            if runtime.replaying or not runtime.listens() or not runtime.shield(self._begin, args):
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                runtime.shield(self._end, error)
                raise
            runtime.shield(self._end, None)
            return result

        replace(runtime, *dynamo.COMPILE_FRAME.place(), compile_frame)

    def patch_tracer(self, _: Any) -> None:
        dynamo.TRACED_STACK.get()
        self._overhear(dynamo.break_logger(), self._note_break)

    def _overhear(self, name: Name, note: Callable[[Any, dict[str, Any]], None]) -> None:
        """Not `observe`, which keeps still while torch compiles."""
        runtime, original = self._runtime, name.get()

        @functools.wraps(original)
        def overheard(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._attempts and runtime.listens():
                runtime.shield(note, result, kwargs)
            return result

        replace(runtime, *name.place(), overheard)

    def _begin(self, arguments: tuple[Any, ...]) -> bool:
        with self._runtime.needed_for(Compilation):
            code, variables = dynamo.read_frame(arguments)
            self._attempts.append(_Attempt(code, _name(code, variables), dynamo.graphs_made()))
            return True
        return False

    def _note_reasons(self, reasons: list[str], _: dict[str, Any]) -> None:
        # torch 2.11 asks a second time, under another setting.
        self._attempts[-1].reasons = self._attempts[-1].reasons or list(reasons)

    def _note_limit(self, answer: tuple[bool, str], _: dict[str, Any]) -> None:
        self._attempts[-1].limit = answer[1] if answer[0] else None

    def _note_break(self, _: None, arguments: dict[str, Any]) -> None:
        self._attempts[-1].breaks.append(dynamo.read_logged_break(arguments))

    def _end(self, error: BaseException | None) -> None:
        runtime, attempt = self._runtime, self._attempts.pop()
        if error is not None and not isinstance(error, dynamo.UNSUPPORTED.get()):
            return
        if dynamo.graphs_made() > attempt.graphs_before:
            callers = (frame.f_code for frame, _ in traceback.walk_stack(None))
            self._above_graphs.update(map(_identity, (attempt.code, *callers)))
        runtime.emit(
            Compilation(
                *runtime.steps.stamp(),
                code=attempt.code,
                name=attempt.name,
                called_at=source_line(own_code=True),
                seconds=time.perf_counter() - attempt.started,
                leads_to_graph=_identity(attempt.code) in self._above_graphs,
                failed_guards=tuple(map(_failed_guard, attempt.reasons)),
                limit=attempt.limit,
            )
        )
        if error is not None and attempt.limit is None:
            with runtime.needed_for(GraphBreak):
                attempt.breaks.append(dynamo.read_break(error))
        for message, places in attempt.breaks:
            if (line := _line_of_break(places)) and not dynamo.is_by_design(message):
                runtime.emit(GraphBreak(*runtime.steps.stamp(), message.partition("\n")[0][:200], line))


def install(runtime: Runtime) -> None:
    listener = _Listener(runtime)
    when_imported(runtime, {dynamo.CONVERTER: listener.patch_converter}, Compilation)
    when_imported(runtime, {dynamo.TRACER: listener.patch_tracer}, GraphBreak)
