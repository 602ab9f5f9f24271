"""A compiled graph as a flat list of steps, which no backend can change."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hyperhooks.events.operators import Lines
from hyperhooks.tensors.unwrap import PLAIN_TYPES


class Kind(Enum):
    CALL = auto()
    QUIET_CALL = auto()
    """One that eager code would not make, and so gives no event."""
    SET_STATE = auto()
    AUTOGRAD_FUNCTION = auto()
    ENTER_MODULE = auto()
    LEAVE_MODULE = auto()


@dataclass(eq=False, slots=True)
class Value:
    """Stands in a step's arguments for an input, or for the result of an earlier step."""

    is_written: bool = False
    usual_numel: int = 0


@dataclass(frozen=True, slots=True)
class InlinedModule:
    source: str
    traced: weakref.ref[Module]
    grad_enabled: bool


@dataclass(slots=True)
class Step:
    kind: Kind
    target: Any
    """A function, a method's name, an `InlinedModule`, or the steps of an `autograd.Function`."""
    args: Any
    kwargs: Any
    result: Value | None = None
    lines: Lines = Lines()  # noqa: RUF009
    example: Any = None
    """The fake result, until the memory is planned."""
    is_checkpointed: bool = False
    frees: list[Value] = field(default_factory=list)
    peak_bytes: int = 0
    backward: Program | None = None
    """Of an `autograd.Function`. It takes the gradients, and then what `kwargs["saved"]` holds."""
    bytes_in_pieces: int | None = None
    """The peak if it is computed a few rows at a time; None if it cannot be."""

    def bound(self, values: Mapping[Value, Any]) -> tuple[Callable[..., Any], Any, Any]:
        """The function to call, its arguments and its keyword arguments."""
        args, kwargs = with_values((self.args, self.kwargs), values)
        if isinstance(self.target, str):
            return getattr(args[0], self.target), args[1:], kwargs
        return partial(_set_state, self.target) if self.kind is Kind.SET_STATE else self.target, args, kwargs

    def lines_in(self, call: Lines) -> Lines:
        """Its own, or where Dynamo has noted none, those of the graph's call."""
        return Lines(self.lines.nearest or call.nearest, self.lines.own or call.own)

    def mark_results(self, ctx: Any, result: Any) -> None:
        """Tell an `autograd.Function` that stands in for this step which of its results have no gradient."""
        results = result if isinstance(result, tuple) else (result,)
        ctx.mark_non_differentiable(*(results[i] for i in self.kwargs.get("non_differentiable_idx", ())))


def _set_state(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = function(*args, **kwargs)
    # An `autocast` block turns the cache on, and the real pass must not pick up our casts from it.
    torch.set_autocast_cache_enabled(False)
    return result


@dataclass
class Program:
    inputs: list[Value] = field(default_factory=list)
    constants: dict[Value, Any] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    outputs: Any = ()
    hidden: str | None = None
    """Why the steps end before the graph does."""
    models: list[InlinedModule] = field(default_factory=list)
    """The outermost modules with parameters that it calls."""
    real_bytes: int = 0
    """The least memory that the compiled code takes, with its backward."""
    limits: dict[int, float] = field(default_factory=dict)
    """How far rounding can move each output, once that has been measured."""

    def first_values(self, inputs: Sequence[Any]) -> dict[Value, Any]:
        return {**self.constants, **dict(zip(self.inputs, inputs, strict=True))}


class CannotRecompute(Exception):
    """Its text is the reason that a blind check gives."""


def substitute(nested: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy made of plain containers, with each leaf replaced."""
    if isinstance(nested, (list, tuple)) and not isinstance(nested, torch.Size):
        items = [substitute(item, replace) for item in nested]
        return items if isinstance(nested, list) else tuple(items)
    if isinstance(nested, dict):
        return {key: substitute(item, replace) for key, item in nested.items()}
    if isinstance(nested, slice):
        return slice(*substitute((nested.start, nested.stop, nested.step), replace))
    return replace(nested)


def with_values(nested: Any, values: Mapping[Value, Any]) -> Any:
    return substitute(nested, lambda leaf: values.get(leaf) if type(leaf) is Value else leaf)


def leaves(nested: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    substitute(nested, lambda leaf: isinstance(leaf, kind) and found.append(leaf))  # type: ignore[func-returns-value]
    return found


def in_order(steps: list[Step]) -> Iterator[Step]:
    for step in steps:
        if step.kind is Kind.AUTOGRAD_FUNCTION:
            yield from in_order(step.target)
        yield step


def name_of(target: Any) -> str:
    return target if isinstance(target, str) else str(getattr(target, "__name__", type(target).__name__))


def why_not_plain(tensors: Iterable[Tensor]) -> str | None:
    """The operators of a tensor subclass are somebody's Python, or collectives, and must not run again."""
    special = next((type(tensor) for tensor in tensors if type(tensor) not in PLAIN_TYPES), None)
    return None if special is None else f"compiled code that is given a {special.__name__} is not seen"
