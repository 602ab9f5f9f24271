"""Recognises, by their values, targets that are later inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline, once
from hyperhooks.experiments.lab.graph import Value, ancestors
from hyperhooks.experiments.lab.scores import Score

_LONGEST_SHIFT = 8
_FEWEST_MATCHES = 6
_MOST_SOURCES, _MOST_FEATURES = 12, 8


@dataclass(eq=False)
class Sequences:
    """A tensor of the batch, taken for rows of positions."""

    source: Value
    axis: int
    """The source's axis of time."""

    @property
    def row_axis(self) -> int:
        return int(self.axis == 0)

    @property
    def by_row(self) -> Tensor:
        """On the host, with the rows first and the positions second."""
        return self.source.tensor.cpu().movedim((self.row_axis, self.axis), (0, 1))

    def spread(self, flags: Tensor) -> Tensor:
        """Flags by row and position, in a shape that broadcasts with the source."""
        flags = flags.reshape(*flags.shape, *[1] * (len(self.source.shape) - 2))
        return flags.movedim((0, 1), (self.row_axis, self.axis))


def possible_sequences(value: Value) -> Iterator[tuple[int, Tensor]]:
    """Each axis that may be that of time, the likeliest first, with the tensor by row and position."""
    for axis in dict.fromkeys((1, 0, min(len(value.shape) - 1, 2))):
        yield axis, Sequences(value, axis).by_row


@dataclass(eq=False)
class Shift(Sequences):
    """`score` predicts later elements of `source`."""

    score: Score
    rows: Tensor
    positions: Tensor
    """For each target, its place in the source, which may be past the end. -1 if it does not count."""
    is_as_long: bool
    """As the targets, which is how a decoder is fed."""

    @property
    def targets_in_source(self) -> Tensor:
        """Flags on the targets that count, and that are inputs too."""
        return (self.positions >= 0) & (self.positions < self.source.shape[self.axis])

    @property
    def trained(self) -> Tensor:
        """Flags by row and position on the inputs that are such targets."""
        flags, inside = torch.zeros(self.by_row.shape[:2], dtype=torch.bool), self.targets_in_source
        flags[self.rows[inside], self.positions[inside]] = True
        return flags


@once
def shifts_of(base: Baseline) -> list[Shift]:
    found = []
    for score, counted in base.counted.items():
        sources = [value for value in ancestors([score.prediction]) if _may_be_sequence(base, value)]
        for source in sources[:_MOST_SOURCES]:
            shifts = (_shift(score, source, *picked, counted) for picked in score.lineage())
            found += [shift] if (shift := next(filter(None, shifts), None)) else []
    return sorted(found, key=lambda shift: not shift.is_as_long)


def _may_be_sequence(base: Baseline, value: Value) -> bool:
    can_change = value in base.tape.constants or value.is_from_replay
    if value.learned or value.data is None or not (can_change and value.from_batch) or len(value.shape) < 2:
        return False
    return value.data.layout is torch.strided and value.dtype is not torch.bool and value.data.numel() > 0


def _shift(score: Score, source: Value, targets: Tensor, places: Tensor, counted: Tensor) -> Shift | None:
    counts = torch.zeros(targets.numel(), dtype=torch.bool)
    counts[places[counted & (places >= 0)]] = True
    for axis, by_row, order in _layouts(source, targets):
        later, counting = targets.flatten()[order], counts[order]
        misses = [_share_of_misses(by_row, later, counting, step) for step in range(_LONGEST_SHIFT + 1)]
        step = misses.index(min(misses))
        if step and misses[step] <= min(0.15, misses[0] / 4):
            coordinates = torch.argsort(order.flatten())[places] // order[0, 0].numel()
            rows, positions = coordinates // order.shape[1], coordinates % order.shape[1] + step
            positions[~counted | (places < 0)] = -1
            return Shift(source, axis, score, rows, positions, order.shape[1] == by_row.shape[1])
    return None


def _layouts(source: Value, targets: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each way to lay both out by row and position: the axis of time, the inputs, the targets' numbers."""
    numbers = torch.arange(targets.numel())
    for axis, whole in possible_sequences(source):
        features = whole.unbind(2)[:_MOST_FEATURES] if whole.dim() == 3 else ()
        is_one_hot = whole.dim() == 3 and not targets.is_floating_point() and (whole.sum(2) == 1).all()
        for by_row in (whole.argmax(2),) if is_one_hot else (whole, *features):
            rows, length, *rest = by_row.shape
            steps, left = divmod(len(numbers), by_row[:, 0].numel())
            if left or length < 3 or not length / 2 < steps <= length:
                continue
            yield axis, by_row, numbers.view(rows, steps, *rest)
            yield axis, by_row, numbers.view(steps, rows, *rest).transpose(0, 1)
            if rest:
                yield axis, by_row, numbers.view(rows, rest[0], steps, *rest[1:]).transpose(1, 2)


def _share_of_misses(inputs: Tensor, targets: Tensor, counted: Tensor, step: int) -> float:
    length = min(inputs.shape[1] - step, targets.shape[1])
    if length < 2 * step:
        return 1.0
    chosen = counted[:, :length]
    a, b = inputs[:, step : step + length][chosen].double(), targets[:, :length][chosen].double()
    return float((a != b).double().mean()) if len(a) >= _FEWEST_MATCHES and (b != b[0]).any() else 1.0
