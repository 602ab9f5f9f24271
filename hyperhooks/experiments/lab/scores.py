"""Finds where a pass scores its predictions against targets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hyperhooks.experiments.lab.graph import MOVES, Op, Value, ancestors
from hyperhooks.experiments.lab.nested import mapped
from hyperhooks.experiments.lab.replay import Run

BY_CLASS = frozenset({"cross_entropy", "nll_loss"})
BY_DISTANCE = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "sub", "rsub"})
_BY_ELEMENT = BY_DISTANCE | {
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "gaussian_nll_loss", "poisson_nll_loss")
}
_KEEP_VALUES = MOVES | {"masked_fill", "masked_select", "roll", "index_select", "_pack_padded_sequence"}
_FIRST_TAG = 2**40


@dataclass(eq=False)
class Score:
    op: Op
    prediction: Value
    target: Value
    class_axis: int | None
    """The prediction's axis that the target does not have."""

    def by_target(self, flags: Tensor) -> Tensor:
        """For flags on the prediction's elements: which targets have any, as one row on the host."""
        return (flags if self.class_axis is None else flags.any(self.class_axis)).flatten().cpu()

    def lineage(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The tensors that the target was picked from, nearest first, each with where each target lies in it.

        The calls between are made again on numbered elements. A target that is a filler has the place -1.
        """
        value = self.target
        places = torch.arange(value.tensor.numel())
        while True:
            yield value.tensor.cpu(), places
            op = value.op
            if op is None or op.name not in _KEEP_VALUES or any(item.data is None for item in op.inputs):
                return
            source = op.inputs[0]
            if source.tensor.numel() > 64 * len(places):
                return
            tags = torch.arange(source.tensor.numel()).view(source.shape) + _FIRST_TAG
            if op.name not in ("to", "float", "long", "type_as", "cuda"):
                tags = _call_with(op, source, tags, value.slot)
            moved = (tags.flatten() - _FIRST_TAG).clamp(min=-1)
            value, places = source, moved[places].masked_fill(places < 0, -1)


def _call_with(op: Op, source: Value, tags: Tensor, slot: str) -> Tensor:
    args, kwargs = mapped((op.args, op.kwargs), lambda it, _: tags if it is source else it.tensor.cpu())
    result = op.function(*args, **kwargs)
    return (result[int(slot)] if slot else result).long()


def layers_of(run: Run) -> list[Op]:
    return [op for op in run.path_ops if op.applies_weights]


def inside_model(run: Run) -> set[Value]:
    """All that leads up to a layer, and the layers' results. The rest of the path is the loss code."""
    return set(ancestors(value for op in layers_of(run) for value in op.outputs.values()))


def last_outputs(run: Run) -> list[Value]:
    """The results of the layers that no other layer follows."""
    layers, on_path = layers_of(run), set(run.path)
    earlier = set(ancestors(value for op in layers for value in op.inputs))
    results = (value for op in layers for value in op.outputs.values())
    return [value for value in results if value in on_path and value not in earlier and value.is_float]


def scores_of(run: Run) -> list[Score]:
    inside, last_layers = inside_model(run), {value.op for value in last_outputs(run)}
    found = []
    for op in run.path_ops:
        learned = [value for value in op.inputs if value.learned and value.from_batch]
        given = [value for value in op.inputs if not value.learned and value.data is not None and value.shape]
        is_loss_code = inside.isdisjoint(op.outputs.values())
        if learned and given and (is_loss_code or op in last_layers):
            found.append(_score(op, learned[0], given))
    return list(filter(None, found))


def _score(op: Op, prediction: Value, given: list[Value]) -> Score | None:
    target, shape = given[0], prediction.shape
    if op.applies_weights:  # the last layer and the loss in one, as fused kernels have it
        ids = (it for it in given if not it.is_float and it.shape in (shape[:-1], (math.prod(shape[:-1]),)))
        return next(
            (Score(op, prediction, target, -1) for target in ids if target.dtype is torch.int64), None
        )
    if op.name in BY_CLASS and not target.is_float and len(shape) > 1:
        return Score(op, prediction, target, 1)
    if op.name in ("gather", "take_along_dim"):
        axis = op.argument(1 if op.name == "gather" else 2, "dim", -1)
        is_one_each = target.tensor.numel() * shape[axis] == math.prod(shape)
        return Score(op, prediction, target, axis) if is_one_each else None
    if op.name == "getitem" and len(given) == len(shape) > 1 and given[-1].shape == shape[:-1]:
        return Score(op, prediction, given[-1], -1)
    if op.name in ("mul", *BY_CLASS) and target.shape == shape:
        makers = (value.op for value in reversed(ancestors([target])))
        one_hot = next((maker for maker in makers if maker and maker.name == "one_hot"), None)
        if one_hot and one_hot.inputs[0].tensor.numel() * shape[-1] == target.tensor.numel():
            return Score(op, prediction, one_hot.inputs[0], -1)
    is_by_element = op.name in _BY_ELEMENT | BY_CLASS and target.shape == shape
    return Score(op, prediction, target, None) if is_by_element else None
