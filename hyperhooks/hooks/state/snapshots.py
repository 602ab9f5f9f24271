"""The fingerprints that are kept of each save, and taken again when training resumes."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.events.optimizers import held_by
from hyperhooks.events.source import is_library
from hyperhooks.objects import attributes
from hyperhooks.tensors.fingerprints import fingerprints_of, joint_checksum

_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
_MOVING_SETTINGS = frozenset({"last_epoch", "T_cur", "T_i", "verbose"})
_MOST_MARKS = 16


@dataclass
class Parameter:
    name: str
    weights: int
    """A checksum; 0 for zeros."""
    moments: int
    """Of all its optimizer state but counters; 0 if there is none, or only zeros."""
    distinct: bool
    """Whether the weights' checksum says which parameter, of which step, this is."""


@dataclass
class Schedule:
    position: int
    recipe: int
    """A checksum of the schedulers' classes and settings."""
    restartable: bool
    """Whether starting it again changes nothing, or is what one does once it has run out."""


@dataclass
class OptimizerState:
    kind: str
    recipe: int
    """A checksum of its settings, with the rates that it started from."""
    parameters: list[Parameter]
    rates: list[float]
    schedule: Schedule | None
    first_rates: list[float] = field(default_factory=list)
    next_rates: list[float] = field(default_factory=list)
    """Those of the update after the save, if the run lived to make it."""

    @property
    def has_moments(self) -> bool:
        return any(parameter.moments for parameter in self.parameters)


@dataclass
class Position:
    """Where the training data stands. The checksums are of batches."""

    index: int | None = None
    """Of the last batch that a DataLoader has handed out in this pass."""
    length: int | None = None
    shuffled: bool = False
    opening: int = 0
    """The first batch of this pass."""
    first_opening: int = 0
    first_input: int = 0
    next_input: int = 0
    next_index: int | None = None


@dataclass
class Snapshot:
    step: int
    """The number of the step that comes next."""
    script: str
    optimizers: list[OptimizerState]
    position: Position
    holds_moments: bool = False
    on_every_rank: bool = True
    """Whether each rank can find it: shards that one rank has gathered and saved are in its record alone."""
    first_loss: float | None = None
    losses: list[float] = field(default_factory=list)
    """Those of the last steps before the save."""


@dataclass
class Origin:
    """The save that a run has been resumed from."""

    snapshot: Snapshot
    run: str | None = None
    """The earlier launch; None for this one."""
    finished: bool = False
    same_rank: bool = True


def search_keys(optimizers: Iterable[OptimizerState]) -> list[int]:
    """A few checksums by which a save is found again. The lowest, so that order does not matter."""
    parameters = [parameter for optimizer in optimizers for parameter in optimizer.parameters]
    weights = sorted({parameter.weights for parameter in parameters if parameter.distinct})
    moments = sorted({parameter.moments for parameter in parameters if parameter.moments})
    return weights[:_MOST_MARKS] + moments[:_MOST_MARKS]


def rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def moments_of(optimizer: Optimizer, tensor: Tensor) -> list[Tensor]:
    state = optimizer.state.get(tensor)
    keys = sorted(state, key=str) if isinstance(state, Mapping) else []
    return [state[key] for key in keys if key not in _COUNTERS and isinstance(state[key], Tensor)]  # type: ignore[index]


def _plain(value: Any, depth: int = 0) -> Any:
    """A setting as data that the next launch will find again, even if the setting is a function."""
    if depth > 3:
        return None
    if isinstance(value, (int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [_plain(item, depth + 1) for item in value[:16]]
    if isinstance(value, functools.partial):
        return _plain([value.func, value.args, list(value.keywords.values())], depth)
    if isinstance(value, FunctionType):
        return value.__qualname__ if is_library(value.__code__.co_filename) else _numbers_used_by(value)
    # A schedule may be an object that is called, with the step to start from among its attributes.
    own = attributes(value).values() if callable(value) else ()
    return [number for number in own if type(number) in (int, float)] or None


def _numbers_used_by(function: FunctionType) -> list[float]:
    """They tell one schedule of the user's from another, whatever it is called and however it is written."""
    code = function.__code__
    values: list[Any] = [
        *code.co_consts,
        *(function.__defaults__ or ()),
        *map(function.__globals__.get, code.co_names),
    ]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            values.append(cell.cell_contents)
    return sorted(value for value in values if type(value) in (int, float))


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def _is_restartable(scheduler: Any) -> bool:
    settings, kind = vars(scheduler), type(scheduler).__name__
    position = settings.get("last_epoch", 0)
    period = settings.get("step_size") if kind == "StepLR" else None
    end = settings.get("T_max") or settings.get("total_steps")
    return bool(kind == "ExponentialLR" or (period and position % period == 0) or (end and position >= end))


def schedule_of(schedulers: list[Any]) -> Schedule | None:
    if not schedulers:
        return None
    recipes = [
        [type(scheduler).__name__]
        + [(key, _plain(value)) for key, value in sorted(vars(scheduler).items()) if _is_setting(key)]
        for scheduler in schedulers
    ]
    position = sum(max(0, int(vars(scheduler).get("last_epoch", 0))) for scheduler in schedulers)
    return Schedule(position, _checksum(recipes), all(map(_is_restartable, schedulers)))


def _is_setting(key: str) -> bool:
    return key not in _MOVING_SETTINGS and not key.startswith("_")


def read_optimizer(
    optimizer: Optimizer, schedule: Schedule | None, names: Mapping[int, str]
) -> OptimizerState:
    """`names` are by the tensors' ids."""
    tensors = [tensor for tensor in held_by(optimizer) if tensor.requires_grad]
    moments = [moments_of(optimizer, tensor) for tensor in tensors]
    fingerprints = iter(fingerprints_of([*tensors, *(moment for own in moments for moment in own)]))
    weights = [next(fingerprints) for _ in tensors]
    parameters = [
        Parameter(
            names.get(id(tensor), f"#{index}"),
            joint_checksum([values]),
            joint_checksum([next(fingerprints) for _ in own]),
            values is not None and values.constant is None,
        )
        for index, (tensor, values, own) in enumerate(zip(tensors, weights, moments, strict=True))
    ]
    settings = [
        (key, _plain(optimizer.defaults.get(key))) for key in ("lr", "betas", "momentum", "weight_decay")
    ]
    return OptimizerState(
        type(optimizer).__name__,
        _checksum(settings),
        parameters,
        rates_of(optimizer),
        schedule,
    )
