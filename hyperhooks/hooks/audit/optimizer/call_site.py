"""Where a backward pass was started from."""

from __future__ import annotations

import dis
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any

from hyperhooks.events.source import frames, is_library, source_line

_LINES_AFTER = 2


@dataclass(frozen=True)
class CallSite:
    stack: tuple[tuple[CodeType, int], ...]
    source: str | None = field(compare=False)

    @classmethod
    def here(cls) -> CallSite:
        stack = tuple((frame.f_code, frame.f_lineno) for frame in frames())
        return cls(stack, source_line(own_code=True))

    def is_followed_by_read(self) -> bool:
        """Whether the user's next lines take `.grad`, as A-GEM does to compare one pass's with another's."""
        own = next(((code, line) for code, line in self.stack if not is_library(code.co_filename)), None)
        return own is not None and any(
            own[1] <= line <= own[1] + _LINES_AFTER for line in _grad_lines(own[0])
        )


def _grad_lines(code: CodeType) -> Iterator[int]:
    starts, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for step in dis.get_instructions(code):
        line = starts.get(step.offset) or line
        if step.opname == "LOAD_ATTR" and step.argval == "grad":
            yield line
        elif isinstance(step.argval, CodeType) and step.argval.co_name.startswith("<"):  # a comprehension
            yield from _grad_lines(step.argval)


def may_read_gradients() -> bool:
    """Whether the user's running code, or a function or class that it names, ever touches a `.grad`."""
    seen: set[CodeType] = set()
    return any(_mentions_grad(frame.f_code, frame.f_globals, seen) for frame in frames())


def _mentions_grad(code: CodeType, scope: dict[str, Any], seen: set[CodeType]) -> bool:
    if code in seen or is_library(code.co_filename):
        return False
    seen.add(code)
    if "grad" in code.co_names:
        return True
    named = [scope.get(name) for name in code.co_names]
    # type(), since isinstance() wakes lazy proxies.
    named += [member for item in named if issubclass(type(item), type) for member in vars(item).values()]
    further = [(item.__code__, item.__globals__) for item in named if type(item) is FunctionType]
    further += [(item, scope) for item in code.co_consts if isinstance(item, CodeType)]
    return any(_mentions_grad(inner, inner_scope, seen) for inner, inner_scope in further)
