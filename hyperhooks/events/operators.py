"""The events below the level of modules: operators, torch calls, and `hyperhooks.save`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

from hyperhooks.events.loop import Event
from hyperhooks.events.source import is_library, short_path, stand_ins

if TYPE_CHECKING:
    from torch import Tensor

    from hyperhooks.events.model import Root

LOSS_CODE = "<loss>"
"""Stands for a module's name where code runs outside any model, between its call and backward."""


class Lines(NamedTuple):
    nearest: str | None = None
    """`file:line` of the nearest caller outside torch."""
    own: str | None = None
    """The same, outside all installed packages."""


class Site(NamedTuple):
    """Where a forward operator ran."""

    root: Root
    module: str
    operator: str
    lines: Lines
    """Empty unless a listening hook has `operator_lines = True`."""


@dataclass(slots=True)
class Operator(Event):
    """An operator has run. Views and bare allocations compute nothing, and give no event."""

    function: Any
    """The `torch.ops` overload."""
    operator: str
    """`addmm` for one of aten, else `namespace::name`."""
    site: Site | None
    """The `root`, `module`, `operator` and `lines` of the forward call, also in backward. It is None if there
    was none, as when a gradient is accumulated. `lines` needs a hook with `operator_lines = True`."""
    node: str | None
    """In backward, the autograd node that ran it, such as `AddmmBackward0`."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any
    overwritten: Sequence[tuple[Tensor, Tensor | None]]
    """The arguments that it changed in place, each with a copy of its earlier values if a listening hook
    has `operator_inputs = True`."""


@dataclass(slots=True)
class TorchCall(Event):
    """A torch function is about to run between a training call and backward; see also `Detail.TAPE`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    grad_enabled: bool
    root: Root | None
    module: str | None
    """The innermost running module; None outside the model."""
    in_function: bool
    """It runs in the `forward` of an `autograd.Function`, whose gradient is the user's code."""


@dataclass(slots=True)
class TorchReturn(Event):
    result: Any


@dataclass(slots=True)
class Save(Event):
    """The user's code has called `hyperhooks.save`."""

    name: str
    value: Any


_NOWHERE = Lines()
_places: dict[str, tuple[str, bool]] = {}
"""For each file: its short path, which is empty for torch's and ours, and whether it is a library's."""


@contextlib.contextmanager
def called_from(frame: FrameType, site: Site) -> Iterator[None]:
    """In a replay, what lies above `frame` is not the user's call. `site` is where that was."""
    stand_ins.append((frame, site))
    try:
        yield
    finally:
        stand_ins.pop()


def recorded_site() -> Site | None:
    return stand_ins[-1][1] if stand_ins else None


def calling_lines() -> Lines:
    boundary, above = (stand_ins[-1][0], stand_ins[-1][1].lines) if stand_ins else (None, _NOWHERE)
    frame: FrameType | None = sys._getframe(1)
    nearest = None
    while frame is not None and frame is not boundary:
        filename = frame.f_code.co_filename
        if (place := _places.get(filename)) is None:
            is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] in ("hyperhooks", "torch")
            place = _places[filename] = ("" if is_ours else short_path(filename), is_library(filename))
        if place[0] and not place[1]:
            own = f"{place[0]}:{frame.f_lineno}"
            return Lines(nearest or own, own)
        if place[0] and nearest is None:
            nearest = f"{place[0]}:{frame.f_lineno}"
        frame = frame.f_back
    return Lines(nearest or above.nearest, above.own)
