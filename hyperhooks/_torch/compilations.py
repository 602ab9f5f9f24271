"""Where Dynamo decides to compile, and how it words its reasons."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Mapping
from types import CodeType
from typing import Any

import torch

from hyperhooks._torch.lookup import Name, Unavailable, attribute, function

Place = tuple[str, int]
"""A file and a line in it."""

CONVERTER = "torch._dynamo.convert_frame"
COMPILE_FRAME = Name(f"{CONVERTER}._compile")
EXPLAIN_RECOMPILATION = Name(f"{CONVERTER}.get_and_maybe_log_recompilation_reasons")
CHECK_LIMIT = Name(f"{CONVERTER}.exceeds_recompile_limit")
COUNTERS = Name("torch._dynamo.utils.counters")
UNSUPPORTED = Name("torch._dynamo.exc.Unsupported")
"""After this error Dynamo runs the function eagerly. The user sees any other."""

TRACER = "torch._dynamo.symbolic_convert"
_LOG_BREAK = Name(f"{TRACER}.InstructionTranslatorBase.log_graph_break")
_LOG_BREAK_2_8 = Name(f"{TRACER}.log_graph_break")
TRACED_STACK = Name("torch._guards.TracingContext.extract_stack")
_stack_of = attribute("torch._dynamo.exc.Unsupported.real_stack", lambda error: None)
_shorten = function("torch.utils._traceback.shorten_filename", lambda filename: filename)

_TORCH_FOLDER = os.path.join(torch.__path__[0], "")
_STACK_LINE = re.compile(r'File "(.+)", line (\d+)')
_COMMENT_LINE = re.compile(r"# ([^#]+?):(\d+) in ")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+?)(_at_\d+)+")


def read_frame(arguments: tuple[Any, ...]) -> tuple[CodeType, dict[str, Any]]:
    """The code and its variables, from the arguments of `COMPILE_FRAME`."""
    match arguments:
        case (CodeType() as code, _, dict() as variables, *_):
            return code, variables
    raise Unavailable(COMPILE_FRAME.path)


def graphs_made() -> int:
    return int(COUNTERS.get().get("stats", {}).get("unique_graphs", 0))


def function_name(code_name: str) -> str:
    """What follows a graph break is a function of its own, named after the one that it continues."""
    while resumed := _RESUMED.fullmatch(code_name):
        code_name = resumed[1]
    return code_name


def read_guard(reason: str) -> tuple[str, list[Place]]:
    """The guard, and its lines with the outermost first, in `0/3: k == 3  # x * k  # train.py:9 in f`."""
    first_line, _, stack = reason.partition("\n")
    guard = re.sub(r"^[\d/!_]+: ", "", first_line).partition("  ")[0].strip()
    places = [(filename, int(line)) for filename, line in _STACK_LINE.findall(stack)]
    if not places and (comments := _COMMENT_LINE.findall(first_line)):
        short, line = comments[-1]  # an earlier one is only the first use of a size
        # torch cuts off the start of the path, but it has read the file to quote the line.
        files = (filename for filename in list(linecache.cache) if _shorten(filename) == short)
        places = [(filename, int(line)) for filename in files]
    return guard, places


def is_shape_guard(guard: str) -> bool:
    return bool(re.search(r"(size|stride|rank) mismatch|\.(size|stride)\(\)\[", guard))


def break_logger() -> Name:
    return _LOG_BREAK_2_8 if _LOG_BREAK_2_8.exists() else _LOG_BREAK


def read_logged_break(arguments: Mapping[str, Any]) -> tuple[str, list[Place]]:
    """The message and the lines, outermost first, from the keyword arguments of `break_logger`."""
    if (error := arguments.get("exc")) is not None:
        return read_break(error)
    return str(arguments.get("reason", "")), _places(arguments.get("user_stack") or TRACED_STACK.get()())


def read_break(error: BaseException) -> tuple[str, list[Place]]:
    # A break in a loop or a `with` block is raised again as another, which hides what broke.
    while error.__cause__ is not None and _stack_of(error.__cause__):
        error = error.__cause__
    return str(error), _places(_stack_of(error) or TRACED_STACK.get()())


def is_by_design(message: str) -> bool:
    """Whether it is about what torch never traces of its own, such as `backward` or an optimizer's step."""
    kind = message.partition("\n")[0]
    return "Tensor.backward()" in kind or ("marked as skipped" in kind and _TORCH_FOLDER in message)


def _places(stack: Any) -> list[Place]:
    return [(frame.filename, frame.lineno) for frame in stack if frame.lineno]
