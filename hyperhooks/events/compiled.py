"""What hooks are told of compiled code, if they want `Detail.COMPILED`.

Just before a compiled graph runs, hyperhooks recomputes it node by node on the same inputs. That gives the
module, function and operator events of eager code, during which `context.run.recomputation` is set.
Their tensors have a `grad_fn`, but no gradient ever reaches them. `CompiledCall` follows the real call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from hyperhooks.events.loop import Event
from hyperhooks.records import REAL, RECOMPUTED, RECOMPUTED_RANDOM

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from hyperhooks.events.model import Root
    from hyperhooks.events.operators import Lines


@dataclass(slots=True)
class Recomputation:
    real: set[int] = field(default_factory=set)
    """The ids of the graph's inputs, which are the run's own tensors."""
    saves_up_to: int = 0
    """Autograd keeps tensors of at most so many elements. A hook raises this to run a short backward."""
    has_drawn: bool = False
    """A random operator has run. The compiled code may draw other numbers, and so get other values."""
    generators: dict[Any, Generator] = field(default_factory=dict)
    """The private one of each device that it has drawn on."""

    def origin_of(self, tensor: Tensor) -> str:
        return REAL if id(tensor) in self.real else RECOMPUTED_RANDOM if self.has_drawn else RECOMPUTED


class GraphOutput(NamedTuple):
    real: Tensor
    recomputed: Tensor
    """The object that the events carried. If it is large, its values are gone by now."""
    module: str | None
    """The innermost module that was running when it was made."""
    lines: Lines
    gap: float | None
    """Between the two, relative to their size. Only results with a gradient are compared."""
    limit: float
    """The gap that rounding explains."""


@dataclass(slots=True)
class CompiledCall(Event):
    """A compiled graph has run, in a model or in the loss code after it."""

    root: Root | None
    name: str | None
    """The innermost running module; None outside the model."""
    inputs: Sequence[Any]
    """Tensors, among them the parameters that it uses, and sizes."""
    result: Sequence[Any]
    outputs: Sequence[GraphOutput]
    """The tensors in `result` that were recomputed."""
    hidden: str | None
    """Why the graph, or its rest from some node on, was not recomputed. If no graph is known, as for
    TorchScript, there are no inputs and no result either."""
    unchecked: str | None = None
    """Why outputs that were recomputed could not be compared with the real ones."""
