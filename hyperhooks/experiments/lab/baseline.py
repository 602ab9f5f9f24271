"""A pass as it runs with nothing changed, under conditions in which a small influence shows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from hyperhooks.experiments.lab.graph import MOVES, Op, Value, ancestors
from hyperhooks.experiments.lab.laboratory import AS_TRAINED, Blind, Conditions, Lab
from hyperhooks.experiments.lab.numbers import relative_change, sample
from hyperhooks.experiments.lab.replay import Changes, Run
from hyperhooks.experiments.lab.scores import Score, inside_model, last_outputs, layers_of, scores_of
from hyperhooks.experiments.lab.tape import Tape

Result = TypeVar("Result")

_LEAST_TOLERANCE = 1e-4
_MOST_NOISE = 0.1
_MOST_OUTPUTS = 8
_CONDITIONS = (Conditions(False, torch.float32), Conditions(False), AS_TRAINED)
"""The best first. A fused kernel may refuse float32, and a detector returns no loss in eval mode."""


class Baseline:
    def __init__(self, lab: Lab, tape: Tape, conditions: Conditions) -> None:
        self.lab, self.tape, self.conditions = lab, tape, conditions
        self.recognised: dict[str, Any] = {}
        self.graph = lab.run(tape, conditions)
        self.scores: list[Score] = scores_of(self.graph)[:_MOST_OUTPUTS]
        self.layers = layers_of(self.graph)
        self.inside = inside_model(self.graph)
        self.last_outputs = last_outputs(self.graph)[-_MOST_OUTPUTS:]
        predictions = [score.prediction for score in self.scores]
        self.outputs: list[Value] = list(
            dict.fromkeys([*predictions, *map(_unflattened, predictions), *self.last_outputs])
        )
        self.keys = [value.key for value in self.outputs]
        first = lab.run(tape, conditions, keep=self.keys, gradients=[value.key for value in predictions])
        self.loss, self.values = first.loss, first.kept
        self.counted: dict[Score, Tensor] = {
            score: score.by_target(first.gradients[score.prediction.key] != 0)
            for score in self.scores
            if score.prediction.key in first.gradients
        }
        """For each score, the targets that count in the loss."""
        again = lab.run(tape, conditions, keep=self.keys, gradients=[]).kept
        self.noise = max(
            (float(relative_change(self.values[key], again[key]).max()) for key in self.values), default=0.0
        )
        floats = [value.dtype for value in self.graph.path if value.op and value.dtype.is_floating_point]
        learned = [value.dtype for value in self.outputs] + (floats if conditions.dtype is None else [])
        rounding = max((torch.finfo(dtype).eps for dtype in learned if dtype.is_floating_point), default=0)
        self.tolerance = max(_LEAST_TOLERANCE, 4 * rounding, 10 * self.noise)

    @staticmethod
    def of(lab: Lab, tape: Tape) -> Baseline:
        """It is made once, under the best conditions in which the pass runs."""
        for conditions in _CONDITIONS:
            if tape in lab.baselines:
                break
            try:
                lab.baselines[tape] = Baseline(lab, tape, conditions)
            except Exception as error:
                if isinstance(error, Blind) or conditions is _CONDITIONS[-1]:
                    raise
        found: Baseline = lab.baselines[tape]
        return found

    def run(self, changes: Changes) -> Run:
        if self.noise > _MOST_NOISE:
            raise Blind("two runs from the same random state differ too much to tell an influence")
        return self.lab.run(self.tape, self.conditions, changes=changes, keep=self.keys)

    def moved(self, run: Run, output: Value, since: Run | None = None) -> Tensor | None:
        """Which of its elements differ by more than rounding. None if its shape has changed."""
        before, after = (since.kept if since else self.values).get(output.key), run.kept.get(output.key)
        if before is None or after is None or before.shape != after.shape:
            return None
        return relative_change(before, after) > self.tolerance

    def any_moved(self, run: Run, outputs: list[Value] | None = None, since: Run | None = None) -> bool:
        known = since.kept if since else self.values
        flags = (self.moved(run, output, since) for output in outputs or self.outputs if output.key in known)
        return any(item is None or bool(item.any()) for item in flags)

    def has_rows(self, tensor: Tensor) -> bool:
        """Whether it looks as if it held something for each sample. Its last axis is taken for features."""
        sizes = {
            size for it in self.contents[:1] for size in it.shape[: max(1, len(it.shape) - it.is_float)][:2]
        }
        axes = tensor.shape if tensor.dim() == 1 and not tensor.is_floating_point() else tensor.shape[:-1]
        return not (sizes - {1}).isdisjoint(axes)

    @cached_property
    def entries(self) -> list[tuple[Value, Op]]:
        """What layers take straight from the batch, each with its layer."""
        taken = ((value, op) for op in self.layers for value in op.inputs[:2])
        return [(value, op) for value, op in taken if value.from_batch and not value.learned]

    @cached_property
    def contents(self) -> list[Value]:
        """The constants that hold the samples themselves: no masks, lengths or targets. The largest first."""
        behind = set(ancestors(value for value, _ in self.entries))
        found = [value for value in self.tape.constants if value in behind and _is_content(value)]
        taken = {value for entry, _ in self.entries for value in _first_operands(entry)}
        found = [value for value in found if value.is_float or len(value.shape) > 1 or value in taken]
        return sorted(found, key=lambda value: -value.tensor.numel())


def once(recognise: Callable[[Baseline], Result]) -> Callable[[Baseline], Result]:
    """Keeps the result on the baseline, so that it goes when the model does."""

    @wraps(recognise)
    def remembered(base: Baseline) -> Result:
        if recognise.__name__ not in base.recognised:
            base.recognised[recognise.__name__] = recognise(base)
        result: Result = base.recognised[recognise.__name__]
        return result

    return remembered


def _unflattened(prediction: Value) -> Value:
    """As it was before the loss code merged its rows and positions."""
    value = prediction
    while len(value.shape) < 3 and value.op and value.op.name in MOVES and value.inputs[0].learned:
        value = value.inputs[0]
    return value if len(value.shape) > 2 else prediction


def _first_operands(value: Value) -> Iterator[Value]:
    yield value
    while value.inputs:
        yield (value := value.inputs[0])


def _is_content(value: Value) -> bool:
    tensor = value.tensor
    if tensor.layout is not torch.strided or tensor.dtype is torch.bool or tensor.is_complex():
        return False
    return value.carried_from is None and len(sample(tensor).unique()) > (1 if tensor.dim() > 2 else 2)
