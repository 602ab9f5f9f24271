"""How a loss has gone over the whole run, in a bounded record."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import islice, pairwise
from operator import attrgetter
from statistics import fmean, median
from typing import NamedTuple

from hyperhooks.trace.model import Model, Parameter

WINDOW = 16
"""The steps over which a loss is smoothed."""


class Point(NamedTuple):
    step: int
    loss: float
    rate: float
    """The highest learning rate. 0 if it is not known."""


class Fit(NamedTuple):
    """One term of the loss, worked out again on a sample of one batch. All losses are for one element."""

    step: int
    name: str
    """The loss function."""
    loss: float
    chance: float
    """The loss of the best constant guess, by the targets so far."""
    blank: float
    """The loss of an output of zeros: for classes, the logarithm of their number."""
    pairs: int
    """Pairs of samples that swapped their targets. 0 if the batch's targets are all alike."""
    gain: float
    """How much higher the loss was after that swap. It is 0 if predictions say nothing about targets."""
    gain_variance: float

    @property
    def is_classification(self) -> bool:
        return "entropy" in self.name

    @property
    def has_many_classes(self) -> bool:
        """Eight or more, evenly used. Such a task is never nearly all noise, as clicks or prices may be."""
        return self.is_classification and self.chance > max(2, 0.95 * self.blank)


class UpdateSize(NamedTuple):
    """The norm of one step's update over that of the weights, estimated from samples."""

    step: int
    ratio: float
    by_parameter: dict[Parameter, float]
    """For some of the matrices, but none that is still zero."""


@dataclass(eq=False)
class Curve:
    """The steps in which the same optimizers updated. A GAN has two curves."""

    steps: int = 0
    first: Point | None = None
    best: Point | None = None
    """The lowest median of a window of steps."""
    worst: Point | None = None
    """The highest."""
    recent: deque[Point] = field(default_factory=lambda: deque(maxlen=256), repr=False)
    """Only finite losses."""
    planned_rate: float = 0.0
    """What a scheduler multiplies."""
    peak_rate: float = 0.0
    first_fits: list[Fit] = field(default_factory=list)
    """One for each term of the first step's loss that is of a known kind."""
    fits: list[deque[Fit]] = field(default_factory=list, repr=False)
    """The latest ones of each such term."""
    scale: float | None = None
    """What the known terms had to be multiplied by, to give the first steps' losses."""
    update_sizes: deque[UpdateSize] = field(default_factory=lambda: deque(maxlen=64), repr=False)
    trained: list[Parameter] = field(default_factory=list, repr=False)
    takes_turns: bool = False
    """Other optimizers have had steps in between its own."""
    went_negative: bool = False
    idle_calls: float = 0.0
    """Calls of models that taught them nothing, as in rollouts. One that may be a validation counts less."""

    def add(self, point: Point) -> None:
        self.first = self.first or point
        self.recent.append(point)
        self.peak_rate = max(self.peak_rate, point.rate)
        self.went_negative |= point.loss < 0
        if self.steps % WINDOW == 0:
            window = point._replace(loss=self.level())
            self.best = min(self.best or window, window, key=attrgetter("loss"))
            self.worst = max(self.worst or window, window, key=attrgetter("loss"))

    def level(self, back: int = 0, steps: int = WINDOW) -> float:
        """The median loss of so many steps, which ended `back` steps ago. NaN if there are none."""
        losses = [point.loss for point in list(self.recent)[-back - steps : -back or None]]
        return median(losses) if losses else math.nan

    @property
    def model(self) -> Model | None:
        """The first that it trains."""
        return next((parameter.model for parameter in self.trained if parameter.model), None)

    @property
    def chance(self) -> float | None:
        """The loss of a constant guess, on the scale of the steps' losses."""
        total = sum(fmean([fit.chance for fit in islice(reversed(fits), WINDOW)]) for fits in self.fits)
        return total * self.scale if self.scale and total > 0 else None

    @property
    def need_not_fall(self) -> str | None:
        """Why a correct run's loss may stay level or rise, if it may."""
        if self.takes_turns:
            return "optimizers take turns, as in a GAN"
        if self.idle_calls > self.steps / 2:
            return "models make the targets or the data, as in reinforcement learning"
        return "the loss can be negative, and so may have no fixed scale" if self.went_negative else None

    @property
    def is_warming_up(self) -> bool:
        if not self.recent:
            return False
        earlier, latest = self.recent[-len(self.recent) // 3], self.recent[-1]
        return self.peak_rate < self.planned_rate / 2 or latest.rate > 1.2 * earlier.rate > 0

    @property
    def is_falling(self) -> bool:
        third = max(len(self.recent) // 3, 1)
        earlier, losses = self.level(third, third), [point.loss for point in self.recent][-third - 1 :]
        jitter = median([abs(after - before) for before, after in pairwise(losses)] or [0])
        return earlier - self.level(0, third) > max(0.1 * abs(earlier), 4 * jitter / math.sqrt(third))
