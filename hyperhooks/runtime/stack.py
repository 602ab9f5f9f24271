"""Reads the caller's frames, which is how an unchanged script shows us its models and its trainer."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from hyperhooks.events.source import frames, is_library
from hyperhooks.objects import attributes, items_of


def variables(frame: FrameType) -> dict[str, Any]:
    snapshot, code = frame.f_locals, frame.f_code
    # A class body, or code that `exec` runs, may have any mapping for its variables.
    found = dict(snapshot if code.co_flags & inspect.CO_OPTIMIZED else list(items_of(snapshot)))
    # Before 3.13, reading f_locals leaves a copy on the frame, which would keep old batches alive.
    if sys.version_info < (3, 13) and code.co_flags & inspect.CO_OPTIMIZED and sys.gettrace() is None:
        # It is the very dict that `locals()` gives, so it stays where the function may be holding that.
        own_use = "locals" in code.co_names or "vars" in code.co_names
        for name in () if own_use else (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def receivers() -> Iterator[Any]:
    """The first argument of each running function, innermost first: mostly some `self`."""
    for frame in frames():
        if frame.f_code.co_argcount:
            yield variables(frame).get(frame.f_code.co_varnames[0])


def objects_in_scope() -> Iterator[Any]:
    """What the running functions hold, what their `self` holds, and the globals of the user's own files."""
    seen_globals: set[int] = set()
    for frame in frames():
        found = variables(frame)
        yield from found.values()
        yield from attributes(found.get("self")).values()
        if not is_library(frame.f_code.co_filename) and id(frame.f_globals) not in seen_globals:
            seen_globals.add(id(frame.f_globals))
            yield from list(dict.values(frame.f_globals))
