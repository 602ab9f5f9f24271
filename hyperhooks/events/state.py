"""The events of saving, loading and allocating state. They also come before any model is known."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from hyperhooks.events.loop import Event

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

Scope = Callable[[], Mapping[str, Any]]
"""Gives the variables of the running code by name, the user's own first."""
Search = Callable[[tuple[type, ...]], list[Any]]
"""Gives the objects of these classes that the running code's variables lead to."""


class DataWatch(Protocol):
    """Sees whose `.data` the script takes, between `start` and `stop`."""

    def start(self) -> None: ...

    def stop(self) -> None: ...

    def was_taken(self, tensor: Tensor) -> bool: ...


class Entry(NamedTuple):
    """One tensor in a file."""

    key: str
    """Its path, such as `state_dict.encoder.0.weight`."""
    shape: tuple[int, ...] | None
    tensor: Tensor | None = None
    """None where only the name is known."""


@dataclass
class Contents:
    """What a file holds."""

    weights: list[Entry] = field(default_factory=list)
    """Every tensor but an optimizer's."""
    moments: list[Entry] = field(default_factory=list)
    optimizers: int = 0
    """How many optimizers' dictionaries it has, empty ones too."""
    numbers: dict[str, float] = field(default_factory=dict)
    modules: list[Module] = field(default_factory=list)
    """Those that were pickled whole."""
    complete: bool = True
    """False if it was too large to go through."""

    @property
    def has_model(self) -> bool:
        """Going by its keys. A dataset's samples are saved tensors too."""
        return any(entry.key.endswith("weight") for entry in self.weights)


@dataclass(slots=True)
class StateSaved(Event):
    path: str | None
    source: str | None
    """The user's line."""
    contents: Callable[[], Contents]
    kind: str
    """`file`; `distributed` if all ranks save together; `other` for pickle, NumPy and TorchScript."""


@dataclass(slots=True)
class StateRead(Event):
    """A file has been read. What becomes of its contents is still open."""

    path: str | None
    contents: Callable[[], Contents]
    in_place: bool
    """Whether it was read straight into the run's own tensors."""


@dataclass(slots=True)
class WeightsLoaded(Event):
    module: Module
    missing: Sequence[str]
    unexpected: Sequence[str]
    given: Mapping[str, Any] | None
    """The state dict; None after `from_pretrained`."""
    source: str | None


@dataclass(slots=True)
class OptimizerLoaded(Event):
    optimizer: Optimizer
    source: str | None


@dataclass(slots=True)
class SchedulerMade(Event):
    scheduler: Any


@dataclass(slots=True)
class PlateauStep(Event):
    """`ReduceLROnPlateau` has been given a number, and has set the rate."""

    optimizer: Optimizer
    value: float
    wants_lower: bool
    source: str | None


@dataclass(slots=True)
class TensorsAllocated(Event):
    """Parameters or buffers have got memory that nothing has written."""

    tensors: Sequence[tuple[Module, str, Tensor]]
    """Each with its module and its name there."""
    means: str
    """Such as `to_empty`."""
    source: str | None


@dataclass(slots=True)
class TensorsCopied(Event):
    """torch casts, moves or broadcasts tensors. That writes them, but initialises nothing."""

    module: Module | None
    """Their owner; None if they may be any module's."""
    done: bool
    """It comes once before and once after."""
