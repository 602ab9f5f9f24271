"""Who can see whom in one call of an attention or recurrent operator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from hyperhooks.hooks.audit.data.evidence.values import plain

if TYPE_CHECKING:
    from hyperhooks.hooks.audit.data.evidence.record import Place

MOST_ROWS = 32
_MOST_QUERIES = 32
_NO_WEIGHT = -70.0  # a score this far below the best has a weight of 4e-31
_ALL_MASKED = -1e3


@dataclass
class Mixer:
    """An operator that mixes `length` positions, for each of `rows` sequences."""

    rows: int
    length: int
    visible: np.ndarray | None
    """Whether a query sees a key, as [row, query, key], for the first rows and the sampled `queries`."""
    queries: np.ndarray
    place: Place
    recurrent: bool = False
    one_way: bool = False
    """It is recurrent in one direction, or was given an order of positions."""
    scrambled: bool = False
    """Its input was reshaped where it had to be transposed."""
    batch_axis_moved: bool = False

    @property
    def causal(self) -> bool:
        """Whether many positions are kept from seeing the next one, which others do see."""
        if self.visible is None:
            return self.one_way
        inner = np.flatnonzero(self.queries < self.length - 1)
        at = self.queries[inner]
        asked = self.visible[:, inner, at] & self.visible[:, :, at + 1].any(1)
        return bool(asked.any() and (asked & ~self.visible[:, inner, at + 1]).sum() >= 0.3 * asked.sum())


def sample_queries(length: int) -> np.ndarray:
    return np.unique(np.linspace(0, length - 1, _MOST_QUERIES).astype(np.int64))


def _sampled(tensor: Tensor, queries: np.ndarray) -> Tensor:
    """The first rows, two heads and the sampled queries of what broadcasts to [row, head, query, key]."""
    tensor = tensor[(None,) * (4 - tensor.dim())][:MOST_ROWS, :2]
    return tensor if tensor.shape[2] == 1 else tensor[:, :, queries.tolist()]


def _open_scores(scores: Tensor) -> np.ndarray:
    scores = scores.float()
    best = scores.amax(-1, keepdim=True)
    return ((scores - best > _NO_WEIGHT) & (best > _ALL_MASKED)).any(1).cpu().numpy()


def visible_by_scores(scores: Any, queries: np.ndarray) -> np.ndarray | None:
    tensor = plain(scores)
    if tensor is None:
        return None
    return _open_scores(_sampled(tensor if tensor.dim() == 4 else tensor[:, None], queries))


def visible_by_masks(
    rows: int, length: int, queries: np.ndarray, causal: bool, masks: list[Any], true_hides: bool
) -> np.ndarray | None:
    """Each mask broadcasts to [row, head, query, key]."""
    visible = np.ones((min(rows, MOST_ROWS), len(queries), length), dtype=bool)
    if causal:
        visible &= np.arange(length) <= queries[:, None]
    for mask in masks:
        tensor = plain(mask) if type(mask) is Tensor or isinstance(mask, torch.nn.Parameter) else None
        if tensor is None or tensor.dim() > 4 or tensor.shape[-1] != length:
            return None
        tensor = _sampled(tensor, queries)
        if tensor.is_floating_point():
            part = _open_scores(tensor)
        else:
            part = (tensor.bool() != true_hides).any(1).cpu().numpy()
        if part.shape[0] not in (1, len(visible)):
            return None
        visible &= part
    return visible
