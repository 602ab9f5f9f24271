"""What a training pass did, from its first call of a model to the end of its backward."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hyperhooks._torch.autograd import node_number
from hyperhooks.events import Root

if TYPE_CHECKING:
    from hyperhooks.hooks.audit.data.evidence.attention import Mixer
    from hyperhooks.hooks.audit.data.evidence.graph import Node
    from hyperhooks.hooks.audit.data.evidence.targets import Targets


@dataclass
class Place:
    """Where a torch function was called."""

    source: str | None
    function: str = ""
    root: Root | None = None
    module: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    """Of its first two arguments, if they are tensors."""
    probabilities: bool = False
    """Its first argument's rows sum to one."""
    direct: bool = True
    """The user's line calls it, and not a library that the line calls."""

    @property
    def module_object(self) -> Any:
        return dict(self.root.named_modules()).get(self.module or "") if self.root else None

    def as_loss(self) -> str:
        return str(self) if self.function else f"the loss whose backward starts at {self.source}"

    def __str__(self) -> str:
        text = self.function
        if self.module:
            module = self.module_object
            text += f" in {self.module}" + ("" if module is None else f" ({type(module).__name__})")
        if self.source:
            text += f" at {self.source}" if self.direct else f" (reached from {self.source})"
        return text


@dataclass
class Tokens:
    """A matrix of ids that the model reads."""

    name: str
    ids: np.ndarray
    given: bool
    """It is a field of the batch, and was not made by the model."""
    root: Root | None
    module: str | None = None
    padding_idx: int | None = None
    width: int = 0
    first_mixer: int = 0
    """How many mixers ran before it was looked up."""
    moved: bool = False
    """Its embeddings were cut, joined or rolled before the first mixer, as by a model that shifts inside."""


@dataclass
class Given:
    """One call of a model or of a part; where a compiled function hides those, the loader's batch."""

    root: Root
    fields: dict[str, Any]
    grids: dict[str, np.ndarray]
    """Copies of the fields that are matrices of whole numbers."""
    source: str | None
    whole: bool = False
    """The model itself was called, with these arguments."""
    module: Any = None
    args: tuple[Any, ...] = ()
    doubtful: bool = False
    watched: bool = False
    """Its torch functions were seen."""


@dataclass
class Pass:
    calls: list[Given] = field(default_factory=list)
    source: str | None = None
    """The line that started backward."""
    lookups: list[Tokens] = field(default_factory=list)
    mixers: list[Mixer] = field(default_factory=list)
    unused: dict[str, Any] = field(default_factory=dict)
    """The fields that no torch function has taken so far."""
    modules: set[str | None] = field(default_factory=set)
    """Those that called a torch function."""
    axis_movers: set[str | None] = field(default_factory=set)
    """The modules that moved a tensor's first axis."""
    nodes: list[Node] = field(default_factory=list)
    """The loss's end of the graph."""
    targets: list[Targets] = field(default_factory=list)
    probabilities: list[tuple[Node, int]] = field(default_factory=list)
    """The graph edges of those compiled outputs whose rows sum to one."""
    output_shapes: set[tuple[int, ...]] = field(default_factory=set)
    last_output: tuple[int, ...] = ()
    position_counts: set[int] = field(default_factory=set)
    """The lengths of the position encodings that were looked up or added."""
    derived: dict[str, Any] = field(default_factory=dict)
    """What several checks need, worked out once."""
    _starts: list[int] = field(default_factory=list)
    _places: list[Place | None] = field(default_factory=list)

    @property
    def watched(self) -> bool:
        return any(call.watched for call in self.calls)

    @property
    def compiled(self) -> bool:
        return any(call.root.compiled or call.module is None for call in self.calls)

    def grid(self, name: str) -> np.ndarray | None:
        return next((call.grids[name] for call in self.calls if name in call.grids), None)

    def mark(self, sequence_number: int, place: Place | None) -> None:
        """The nodes from this number on are made at `place`."""
        if place is not None or (self._places and self._places[-1] is not None):
            self._starts.append(sequence_number)
            self._places.append(place)

    def place_of(self, node: Node) -> Place | None:
        index = bisect_right(self._starts, node_number(node))
        return self._places[index - 1] if index else None
