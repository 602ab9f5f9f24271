"""Notes the module calls that Dynamo inlines. The graph says neither what a module is given nor returns."""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from hyperhooks._torch.dynamo import contents_of, last_node, source_of, traced_frames
from hyperhooks._torch.modules import child_table
from hyperhooks.objects import attributes, class_attribute, items_of

_NOTES = "hyperhooks_module_calls"
_PLAIN_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


@dataclass
class Note:
    """A call begins or, with no `module`, ends."""

    after: Any
    """The node that was last at that moment, or the graph if it had none."""
    values: Any
    """The arguments and keyword arguments, or the output."""
    module: Module | None = None
    source: str = ""
    grad_enabled: bool = False
    frames: tuple[tuple[str, int], ...] = ()


def notes_of(output_graph: Any) -> list[Note | Exception]:
    """They die with the attempt to trace. An exception stands for a call that could not be read."""
    notes: list[Note | Exception] = vars(output_graph).setdefault(_NOTES, [])
    return notes


def noting(trace_call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(trace_call)
    def noted(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        began = _note(tracer, lambda: _beginning(variable, tracer, args, kwargs))
        try:
            result = trace_call(variable, tracer, args, kwargs)
        except BaseException:
            if began:  # the traced code may catch it and go on
                _note(tracer, lambda: Note(last_node(tracer), None))
            raise
        if began:
            _note(tracer, lambda: Note(last_node(tracer), contents_of(result, tracer)))
        return result

    return noted


def _beginning(variable: Any, tracer: Any, args: Any, kwargs: Any) -> Note | None:
    if (source := source_of(variable)) is None:
        return None  # it was made inside the traced code
    values = (
        tuple(contents_of(item, tracer) for item in args),
        {key: contents_of(item, tracer) for key, item in kwargs.items()},
    )
    return Note(
        last_node(tracer), values, variable.value, source, torch.is_grad_enabled(), traced_frames(tracer)
    )


def _note(tracer: Any, read: Callable[[], Note | None]) -> bool:
    note: Note | Exception | None
    try:
        note = read()
    except Exception as error:  # it must not fail the compilation
        note = error
    if note is not None:
        notes_of(tracer.output).append(note)
    return note is not None


@functools.lru_cache(maxsize=4096)
def _path(source: str) -> tuple[tuple[bool, Any], ...] | None:
    """Whether each link is an attribute, and its name or key. `L['self'].head` has three links."""
    links: list[tuple[bool, Any]] = []
    try:
        node = ast.parse(source, mode="eval").body
        while isinstance(node, (ast.Attribute, ast.Subscript)):
            is_attribute = isinstance(node, ast.Attribute)
            links.append((is_attribute, node.attr if is_attribute else ast.literal_eval(node.slice)))  # type: ignore[union-attr]
            node = node.value
    except (SyntaxError, ValueError):
        return None
    return ((False, node.id), *reversed(links)) if isinstance(node, ast.Name) else None


def module_at(source: str, scopes: dict[str, Any]) -> Module | None:
    """Follows a source from a frame's locals `L` and globals `G`, without running any of the user's code.

    Blocks of one class share a graph, so the module that was traced need not be the one that is called.
    """
    value: Any = scopes
    for is_attribute, key in _path(source) or ():
        if is_attribute:
            value = _attribute(value, key)
        elif issubclass(type(value), dict):
            value = dict.get(value, key)
        else:
            value = dict(items_of(value)).get(key)
    return value if issubclass(type(value), Module) else None


def _attribute(holder: Any, name: str) -> Any:
    if name in (own := attributes(holder)):
        return own[name]
    if issubclass(type(holder), Module) and name in (children := child_table(holder)):
        return children[name]
    found = class_attribute(holder, name)
    return found.__get__(holder) if type(found) in _PLAIN_DESCRIPTORS else found
