"""One pass as a dataflow graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import TypeVar

import numpy as np

from hyperhooks.trace.data import Batch, Field
from hyperhooks.trace.model import Model, Shape, Stray
from hyperhooks.trace.ops import MATRIX_LAYERS, OPAQUE, Attention, Op

_MOST_LOSS_OPS = 400


@dataclass(eq=False)
class ModelCall:
    """The loop calls a model or one of its parts. Where compiled code hides that, the batch stands in."""

    model: Model
    fields: dict[str, Field] = field(default_factory=dict)
    """Its arguments by name, with batches opened up, and without those that are None or empty."""
    source: str | None = None
    whole: bool = True
    """The model itself was called with these arguments."""
    accepts: list[str] = field(default_factory=list)
    """The names that its `forward` takes, or hands on to a transformers model."""
    takes_keywords: bool = False
    is_transformers: bool = False
    """It goes to a transformers model, whose arguments have fixed meanings."""
    output_shapes: list[Shape] = field(default_factory=list)


@dataclass(eq=False)
class Trace:
    """A training pass from its first call of a model to its loss, or one evaluation call."""

    ops: list[Op] = field(default_factory=list)
    """Each after its inputs."""
    losses: list[Op] = field(default_factory=list)
    """What backward started from."""
    calls: list[ModelCall] = field(default_factory=list)
    batch: Batch = field(default_factory=Batch)
    special_ids: dict[str, list[int]] = field(default_factory=dict)
    """By role: `pad`, `bos`, `eos`, `image`, `video` or `audio`. The data need not follow these.

    Where a tokenizer is seen, `added` has all its added tokens, such as those of a chat template.
    """
    step: int = 0
    source: str | None = None
    """The line that started backward."""
    traced: bool = True
    """False in a cheap pass, of which `ops` has only the loss's end, read from the autograd graph."""
    hidden: str | None = None
    """Why some operators cannot be traced, if they cannot."""
    recomputed: bool = False
    """Some `ops` come from our recomputation of compiled graphs, whose backward is not seen."""
    escapes: list[Op] = field(default_factory=list)
    """What a model took out of torch, as with `numpy()`, and may have brought back."""
    strays: dict[Model, list[Stray]] = field(default_factory=dict)
    zeroed_by: Op | None = None
    """Where a gradient became zero: see `Wait.zeros`."""
    has_unknown_terms: bool = False
    """The loss has a term whose chance level is not known, such as a penalty or a policy's."""
    loss_is_nan: bool = False
    has_gradient: bool = True
    """Some gradient is not zero. This and `loss_is_nan` are read only if no label counted."""
    drew_random_numbers: bool = False
    """Read for evaluation calls only."""

    @cached_property
    def loss_ops(self) -> list[Op]:
        """The gradient's way from the loss back to the last layers with weights, nearest first."""
        found = dict.fromkeys(op for op in self.losses if op.needs_grad)
        queue = list(found)
        for op in queue:
            if len(queue) < _MOST_LOSS_OPS and op.name not in MATRIX_LAYERS and op.name != OPAQUE:
                fresh = [
                    other for other in dict.fromkeys(op.inputs) if other.needs_grad and other not in found
                ]
                found.update(dict.fromkeys(fresh))
                queue += fresh
        return queue

    @cached_property
    def class_losses(self) -> list[Op]:
        """Those of `loss_ops` that have `targets`."""
        return [op for op in self.loss_ops if op.targets is not None]

    @cached_property
    def attentions(self) -> list[tuple[Op, Attention]]:
        """The first few after each lookup: later layers only repeat them."""
        return [(op, op.attention) for op in self.ops if op.attention is not None]

    @property
    def has_counted_labels(self) -> bool:
        return any(op.targets.counted.any() for op in self.class_losses if op.targets)

    @property
    def is_complete(self) -> bool:
        """Whether `ops` has every operator of the pass."""
        return self.traced and not self.hidden

    def ops_before(self, op: Op) -> list[Op]:
        return self.ops[: self.ops.index(op)]

    @property
    def fields(self) -> Iterator[Field]:
        return (item for call in self.calls for item in call.fields.values())

    def special(self, role: str) -> list[int]:
        return self.special_ids.get(role, [])

    def transformers_argument(self, name: str) -> np.ndarray | None:
        """The matrix that a transformers model was given under this name."""
        fields = (call.fields.get(name) for call in self.calls if call.is_transformers)
        return next((item.matrix for item in fields if item is not None), None)

    def model_of(self, op: Op) -> Model | None:
        """The model that ran `op`, or whose output it works on."""
        queue = [op]
        for other in queue:
            if model := other.site.model or (other.parameter and other.parameter.model):
                return model
            queue += [item for item in other.inputs if item.needs_grad and len(queue) < _MOST_LOSS_OPS]
        return self.calls[-1].model if self.calls else None

    def source_of(self, loss: Op | None) -> str | None:
        return (loss and loss.site.source) or self.source

    def describe_loss(self, op: Op | None) -> str:
        return str(op) if op and op.site.source else f"the loss whose backward starts at {self.source}"


Answer = TypeVar("Answer")


def once_per_trace(question: Callable[[Trace], Answer]) -> Callable[[Trace], Answer]:
    """Keeps the answer with the trace, since several rules ask."""

    @wraps(question)
    def ask(trace: Trace) -> Answer:
        if question.__name__ not in vars(trace):
            vars(trace)[question.__name__] = question(trace)
        return vars(trace)[question.__name__]

    return ask
