"""Which of the run's parameters a saved file holds: by value, or failing that by name and shape."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from hyperhooks.events.state import Contents, Entry
from hyperhooks.hooks.state.slots import segments
from hyperhooks.tensors.fingerprints import Fingerprint, fingerprints_of


@dataclass(eq=False)
class UpdateSpan:
    """When an optimizer updated, counted in backward passes."""

    first: int
    last: int


@dataclass(eq=False)
class Weight:
    """A parameter's history. It holds no tensor, and outlives the model."""

    name: str
    model: int
    """Tells models apart."""
    shape: tuple[int, ...]
    first: Fingerprint | None
    """From before its first update."""
    now: Fingerprint | None = None
    """At the last save."""
    optimizer: UpdateSpan | None = None
    """That of the last optimizer that trained it; None if it is frozen."""
    label: str = ""
    """The variable that holds its model, where there are several."""
    may_be_table: bool = False
    """It is a matrix of which single rows may be trained and saved, as an embedding's are."""
    saved: bool = False

    @property
    def changed(self) -> bool:
        if self.first is None or self.now is None or self.first.numel != self.now.numel:
            return False
        if self.first.dtype != self.now.dtype:
            return not self.first.resembles(self.now)
        return self.first.checksum != self.now.checksum

    @property
    def trained(self) -> bool:
        return self.optimizer is not None and self.changed


@dataclass
class Holdings:
    held: set[Weight] = field(default_factory=set)
    stale: set[Weight] = field(default_factory=set)
    """Trained, but in the file with the values that they started from."""
    foreign: list[Entry] = field(default_factory=list)
    """Matrices that are no parameter's values, such as merged, fused or quantized ones."""
    widths: set[int] = field(default_factory=set)
    """The last dimensions of the tensors that are no parameter, and so may be a few rows of one."""
    evidence: int = 0
    """How many values and names fit. One alone, such as a table of embeddings, makes no checkpoint."""


class _Index:
    def __init__(self, weights: Sequence[Weight]) -> None:
        self.by_value: dict[tuple[int, int], list[Weight]] = defaultdict(list)
        self.by_size: dict[int, list[Weight]] = defaultdict(list)
        self._by_name: dict[tuple[str, ...], list[Weight]] = defaultdict(list)
        self._by_ending: dict[tuple[str, ...], list[Weight]] = defaultdict(list)
        for weight in weights:
            path = segments(weight.name)
            self._by_name[path].append(weight)
            for start in range(len(path)):
                self._by_ending[path[start:]].append(weight)
            if weight.now is not None:
                self.by_value[weight.now.identity].append(weight)
                self.by_size[weight.now.numel].append(weight)

    def _namesakes(self, path: tuple[str, ...]) -> list[Weight]:
        """Those whose name is this one, with a prefix more or less."""
        shorter = [weight for start in range(1, len(path)) for weight in self._by_name.get(path[start:], ())]
        return [*self._by_ending.get(path, ()), *shorter]

    def named(self, entry: Entry) -> list[Weight]:
        path = segments(entry.key)
        found = [weight for weight in self._namesakes(path) if weight.shape == entry.shape]
        if found or len(path) < 3:
            return found
        # Under another prefix altogether.
        return [weight for weight in self._by_ending.get(path[-3:], ()) if weight.shape == entry.shape]

    def cut_down(self, entry: Entry) -> list[Weight]:
        """Those that it may be a pruned or resized form of."""
        path = segments(entry.key)
        return self._namesakes(path) if len(path) > 1 else []

    def resembling(self, values: Fingerprint, likely: list[Weight]) -> list[Weight]:
        for weights in (likely, self.by_size.get(values.numel, [])):
            if found := [weight for weight in weights if weight.now and weight.now.resembles(values)]:
                return found
        return []


def _is_near(values: Fingerprint | None, weight: Weight) -> bool:
    """Whether it may be an earlier state or an average of the weight, and not its gradient or a mask."""
    now = weight.now
    if values is None or now is None or values.numel != now.numel:
        return True
    return math.dist(values.sketch, now.sketch) < 0.7 * now.norm


def _place(entry: Entry, values: Fingerprint | None, index: _Index, found: Holdings) -> None:
    telling = values is not None and (values.constant is None or values.numel == 1)
    same = index.by_value.get(values.identity, []) if values else []
    named = index.named(entry)
    stale = [w for w in named if values and w.trained and w.first and w.first.identity == values.identity]
    if stale and not (same and telling):
        found.stale.update(stale)
        return
    alike = (same or index.resembling(values, named)) if values and telling else []
    found.held.update(alike or named)
    found.evidence += bool(alike) + any(_is_near(values, weight) for weight in named)
    if alike or same:
        return
    if not named and entry.shape:
        found.held.update(index.cut_down(entry))
        found.widths.add(entry.shape[-1])
    # A frozen weight with other values has had something merged into it.
    comparable = any(values and weight.now and weight.now.numel == values.numel for weight in named)
    merged = comparable and all(weight.optimizer is None for weight in named)
    if (merged or not named) and len(entry.shape or ()) > 1:
        found.foreign.append(entry)


def find_holdings(contents: Contents, weights: Sequence[Weight]) -> Holdings:
    index, found = _Index(weights), Holdings()
    sizes = index.by_size.keys() | {math.prod(weight.shape) for weight in weights}
    readable = (entry.tensor if math.prod(entry.shape or ()) in sizes else None for entry in contents.weights)
    for entry, values in zip(contents.weights, fingerprints_of(readable), strict=True):
        _place(entry, values, index, found)
    numbers = set(contents.numbers.values())
    found.held.update(
        w for w in index.by_size.get(1, ()) if w.trained and w.now and w.now.constant in numbers
    )
    return found
