"""The values that a model's inputs have had over the run."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hyperhooks.trace.data import Field
from hyperhooks.trace.graph import Trace
from hyperhooks.trace.model import Model, Shape
from hyperhooks.trace.ops import MATRIX_LAYERS, REORDERS, Op

FIRST_READINGS = 32
_FIRST_LAYERS = (MATRIX_LAYERS - {"embedding", "embedding_bag"}) | {"lstm", "gru", "rnn_tanh"}
_KEEPS_SCALE = REORDERS | {"pad", "unfold", "dropout", "dropout2d", "relu", "leaky_relu", "max_pool2d"}
_NORMS = ("batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm", "normalize")


class Reading(NamedTuple):
    """One batch of one input."""

    step: int
    shape: Shape
    low: float
    high: float
    mean: float
    std: float

    @property
    def is_constant(self) -> bool:
        return self.low == self.high

    @property
    def magnitude(self) -> float:
        return math.hypot(self.mean, self.std)

    def __str__(self) -> str:
        return f"from {self.low:.3g} to {self.high:.3g}, with mean {self.mean:.3g} and std {self.std:.3g}"


class Entry(NamedTuple):
    """The layer with weights that reads an input as it was given."""

    op: Op
    is_normalised: bool
    """A normalisation follows it."""
    is_frozen: bool


@dataclass(eq=False)
class Feed:
    """One input of a model. It is read in the first passes, now and then, and while a rule waits."""

    name: str
    model: Model
    floating: bool = True
    source: str | None = None
    first: list[Reading] = field(default_factory=list)
    latest: deque[Reading] = field(default_factory=lambda: deque(maxlen=FIRST_READINGS))
    """Both are of training passes."""
    evaluated: list[Reading] = field(default_factory=list)
    """The first calls of the latest evaluation that was read."""
    evaluation_source: str | None = None
    evaluated_from_loader: bool = False
    others: list[Feed] = field(default_factory=list, repr=False)
    """The other inputs of the same call."""
    is_first: bool = True
    """Among the inputs of its call."""
    stepwise: bool = False
    """A pass calls the model many times, as for each token or action. Only the first call is read."""
    entry: Entry | None = None
    is_transformers: bool = False
    is_placeholder: bool = False
    """The text beside it has none of the model's image, video or audio tokens."""

    @property
    def is_features(self) -> bool:
        """Whether it is the data itself. A further argument may be a mask, a weight or a state."""
        return self.floating and not self.stepwise and (self.is_first or self.entry is not None)

    @property
    def gone(self) -> bool:
        return self.model.gone

    @property
    def is_image(self) -> bool:
        return bool(self.first) and len(self.first[0].shape) > 3


def pooled(readings: Sequence[Reading]) -> Reading:
    """The reading of all these batches together."""
    mean = sum(item.mean for item in readings) / len(readings)
    variance = sum(item.std**2 + (item.mean - mean) ** 2 for item in readings) / len(readings)
    low, high = min(item.low for item in readings), max(item.high for item in readings)
    return Reading(readings[0].step, readings[0].shape, low, high, mean, math.sqrt(variance))


def is_rescaled(old: Reading, new: Reading, is_image: bool) -> bool:
    """Whether two batches differ by more than augmentation, noise or a trend explain.

    Images are held to more, since their statistics are steady.
    """
    narrow, wide = sorted((old, new), key=lambda item: item.std)
    if not narrow.std:
        return False
    ratio, shift = wide.std / narrow.std, abs(old.mean - new.mean)
    if not is_image:
        return ratio >= 8 or shift >= 8 * wide.std
    # One side has pixels from 0 to 1 and the other has been centred. Added noise would leave the mean.
    is_centred = narrow.low >= 0 and narrow.high <= 1 and wide.low < -0.4 and shift >= 0.3 * narrow.std
    return ratio >= 5 or shift >= 3 * wide.std or (is_centred and ratio >= 1.7)


def likely_step(old: Reading, new: Reading) -> str:
    """A sentence on what one side has had and the other has not."""
    narrow, wide = sorted((old, new), key=lambda item: item.std)
    if 150 < wide.std / narrow.std < 400:
        return "That is a factor of about 255, so one side has missed a division by 255, or had it twice."
    if min(abs(item.mean) / item.std for item in (old, new)) < 0.5:
        return "One side seems to be normalised, and the other not."
    return ""


def field_read_by(op: Op) -> Field | None:
    """The input of the model that this layer reads unchanged, if it does."""
    if op.name not in _FIRST_LAYERS or not op.inputs or op.inputs[0].needs_grad:
        return None
    return next((item.given for item in op.inputs[0].chain(_KEEPS_SCALE) if item.given), None)


def entry_of(trace: Trace, feed: Feed) -> Entry | None:
    for op in trace.ops:
        given = field_read_by(op) if "result" in op.sampled and op.site.model is feed.model else None
        if given is not None and feed.latest and given.is_shaped_like(feed.latest[-1].shape):
            weights = [item.parameter for item in op.inputs if item.parameter]
            is_frozen = bool(weights) and not any(item.trainable for item in weights)
            return Entry(op, _is_normalised(trace, op), is_frozen)
    return None


def _is_normalised(trace: Trace, op: Op) -> bool:
    for later in trace.ops[trace.ops.index(op) + 1 :]:
        if op in later.inputs and later.shape:
            if later.name not in (*_KEEPS_SCALE, "add", "cat", "gelu", "silu"):
                return later.name in _NORMS
            op = later
    return False
