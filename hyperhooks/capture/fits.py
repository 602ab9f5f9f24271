"""Samples a loss's predictions and targets, and works out how they compare with a constant guess.

An eager loss is read from its autograd node, which needs no trace. A compiled or hand-written one is known
only in traced passes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperhooks._torch.autograd import (
    Node,
    nearest_first,
    operator_of,
    result_shape,
    saved_tensor,
)
from hyperhooks.capture.values import grid, plain, saved_integer, spaced_slices
from hyperhooks.trace.curve import Fit

CLASSES = "cross_entropy"
_MOST_NODES, _MOST_TERMS, _MOST_LABELS, _MOST_LOGITS = 32, 4, 512, 1 << 22


def _binary(chances: np.ndarray, targets: np.ndarray) -> np.ndarray:
    chances = chances.clip(1e-12, 1 - 1e-12)
    return -targets * np.log(chances) - (1 - targets) * np.log1p(-chances)


def _huber(predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
    gap = np.abs(predictions - targets)
    return np.where(gap < 1, gap * gap / 2, gap - 0.5)


ELEMENTWISE: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "mse_loss": lambda predictions, targets: np.square(predictions - targets),
    "l1_loss": lambda predictions, targets: np.abs(predictions - targets),
    "smooth_l1_loss": _huber,
    "huber_loss": _huber,
    "binary_cross_entropy": _binary,
    "binary_cross_entropy_with_logits": lambda scores, targets: np.logaddexp(0, scores) - scores * targets,
}


class Sample(NamedTuple):
    name: str
    classes: int
    values: tuple[Any, Any]
    """Predictions and targets, as tensors or arrays. For classes, see `sample_classes`."""


def sample_classes(scores: Any, labels: Any, ignored: int, are_logits: bool) -> Sample | None:
    """Its predictions are each row's log-probabilities of its own label and of its partner's."""
    scores, labels = plain(scores), plain(labels)
    if scores is None or labels is None or labels.dtype is not torch.int64 or not labels.numel():
        return None
    if scores.dim() < 2 or labels.shape != (len(scores), *scores.shape[2:]) or scores.shape[1] < 2:
        return None
    classes = scores.shape[1]
    most = min(_MOST_LABELS, max(_MOST_LOGITS // classes, 2)) if are_logits else _MOST_LABELS
    if labels.dim() > 1 or len(labels) > most:
        side = max(int((most / len(labels)) ** (1 / max(labels.dim() - 1, 1))), 1)
        rows, *others = spaced_slices(labels.shape, most, side)
        scores, labels = scores[(rows, slice(None), *others)], labels[(rows, *others)]
    scores = scores.float().log_softmax(1) if are_logits else scores
    both = torch.stack([labels, labels.flip(0)], 1).clamp_(0, classes - 1)
    return Sample(CLASSES, classes, (scores.gather(1, both), labels.masked_fill(labels == ignored, -1)))


def samples_behind(loss: Tensor) -> list[Sample]:
    """Of the known terms that reach the loss through nothing but arithmetic on single numbers."""
    nodes = nearest_first([loss.grad_fn], _is_arithmetic, _MOST_NODES)
    return list(islice(filter(None, map(_sample_node, nodes)), _MOST_TERMS))


def _is_arithmetic(node: Node) -> bool:
    shape = None if "loss" in operator_of(node) else result_shape(node)
    return shape is not None and math.prod(shape) <= _MOST_TERMS


def _sample_node(node: Node) -> Sample | None:
    name = operator_of(node)
    if name in ("nll_loss", "nll_loss2_d"):
        ignored = saved_integer(node, "ignore_index")
        return sample_classes(saved_tensor(node, "self"), saved_tensor(node, "target"), ignored, False)
    if name in ELEMENTWISE:
        predictions, targets = grid(saved_tensor(node, "self")), grid(saved_tensor(node, "target"))
        if predictions is not None and targets is not None and predictions.shape == targets.shape:
            return Sample(name, 0, (predictions, targets))
    return None


class Term:
    """One term of a loss, with the targets that it has had so far."""

    def __init__(self, sample: Sample) -> None:
        self.name, self.classes = sample.name, sample.classes
        self._totals: np.ndarray = np.zeros(sample.classes)
        self._count = 0

    def fit(self, step: int, predictions: np.ndarray, targets: np.ndarray) -> Fit | None:
        """Row `i` swaps its target with row `-1 - i`."""
        measure = self._of_classes if self.classes else self._of_values
        own, swapped, chance, blank = measure(predictions, targets)
        counted = own[~np.isnan(own)]
        if not counted.size or not math.isfinite(counted.sum() + chance):
            return None
        # Taking both rows of a pair cancels all that a constant prediction gains or loses.
        gains = (swapped - own).reshape(len(own), -1)
        gains = (gains + gains[::-1])[: len(own) // 2] / 2
        known = ~np.isnan(gains)
        gains = (np.where(known, gains, 0).sum(1) / known.sum(1))[known.any(1)]
        if not gains.size or (targets == targets[:1]).all():
            return Fit(step, self.name, counted.mean(), chance, blank, 0, 0.0, 0.0)
        variance = gains.var(ddof=1) if len(gains) > 1 else gains[0] ** 2
        return Fit(step, self.name, counted.mean(), chance, blank, len(gains), gains.mean(), variance)

    def _of_classes(
        self, picked: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float, float]:
        counted = (labels >= 0) & (labels < self.classes)
        np.add.at(self._totals, labels[counted].astype(int), 1)
        self._count += int(counted.sum())
        blank = chance = math.log(self.classes)
        # The entropy of a sample is too low by about this. With few labels, the even guess stands.
        if self._count and (bias := (self.classes - 1) / (2 * self._count)) < 1:
            shares = self._totals[self._totals > 0] / self._count
            chance = min(bias - (shares * np.log(shares)).sum(), blank)
        return np.where(counted, -picked[:, 0], np.nan), -picked[:, 1], chance, blank

    def _of_values(
        self, predictions: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float, float]:
        if self._totals.shape != targets.shape[1:] or not np.isfinite(self._totals).all():
            self._totals, self._count = np.zeros(targets.shape[1:]), 0
        self._totals += targets.sum(0)
        self._count += len(targets)
        loss_of, mean = ELEMENTWISE[self.name], self._totals / self._count
        if "entropy" in self.name:
            chance, blank = _binary(mean, targets).mean(), math.log(2)
        else:
            chance, blank = loss_of(mean, targets).mean(), loss_of(0 * mean, targets).mean()
        return loss_of(predictions, targets), loss_of(predictions, targets[::-1]), chance, blank
