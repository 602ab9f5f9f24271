"""What is kept of each recent step. It stays on the device, unread, until there is a spike."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from hyperhooks.events import GradientNorms, Param
from hyperhooks.events.model import tensors_of
from hyperhooks.records import Stats, TensorInfo
from hyperhooks.tensors.measure import describe, measure
from hyperhooks.tensors.unwrap import PLAIN_TYPES, local

_BLOCK = re.compile(r"(?:[^.]+\.)*?\d+(?=\.)")
_MOST_SAMPLED_LAYERS = 64
_SAMPLE_SIZE = 128


def layer_of(param: Param, several_roots: bool) -> str:
    """The numbered block that holds a parameter, such as `transformer.h.3`, or else its module."""
    block = _BLOCK.match(param.name)
    name = block[0] if block else param.name.rpartition(".")[0] or param.name
    return f"{param.root.name}.{name}" if several_roots else name


class WeightSampler:
    """Takes the same few weights of each layer after every update, in one copy for the whole model."""

    def __init__(self, parameters: Sequence[Param], several_roots: bool) -> None:
        sizes = {param: _local_size(param) for param in parameters if param.trainable}
        layers: dict[str, list[Param]] = {}
        for param in (param for param, size in sizes.items() if size):
            layers.setdefault(layer_of(param, several_roots), []).append(param)
        names = list(layers)[:: max(1, math.ceil(len(layers) / _MOST_SAMPLED_LAYERS))]
        self.layers = names
        self._layer_sizes = np.array([sum(sizes[param] for param in layers[name]) for name in names])
        self._sampled = [max(layers[name], key=sizes.__getitem__) for name in names]
        self._sizes = [sizes[param] for param in self._sampled]
        self._counts = [min(_SAMPLE_SIZE, size) for size in self._sizes]
        # An odd stride does not keep to a few columns.
        self._strides = [
            (size // count - 1) | 1 for size, count in zip(self._sizes, self._counts, strict=True)
        ]

    def take(self) -> torch.Tensor | None:
        tensors: list[Any] = tensors_of(self._sampled)
        if not PLAIN_TYPES.issuperset(map(type, tensors)):
            tensors = [local(tensor) for tensor in tensors if tensor is not None]
        if list(map(torch.Tensor.numel, tensors)) != self._sizes:
            return None
        try:
            return torch.cat(
                list(map(torch.Tensor.as_strided, tensors, zip(self._counts), zip(self._strides)))
            )
        except (RuntimeError, ValueError):  # no layers, or a model that is spread over several devices
            return None

    def update_norms(self, before: torch.Tensor, after: torch.Tensor) -> dict[str, float]:
        """Estimates, as if all of a layer's weights had moved like its sample."""
        change = after.cpu().double().numpy() - before.cpu().double().numpy()
        parts = np.split(change, np.cumsum(self._counts)[:-1])
        squares = np.array([np.square(part).mean() for part in parts])
        return dict(zip(self.layers, np.sqrt(squares * self._layer_sizes).tolist(), strict=True))


def _local_size(param: Param) -> int:
    """0 for a tensor that a strided view cannot sample."""
    tensor = None if param.tensor is None else local(param.tensor)
    plain = type(tensor) in PLAIN_TYPES
    if tensor is None or not plain or tensor.is_meta or tensor.layout is not torch.strided:
        return 0
    dense = tensor.is_contiguous() or (
        tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    )
    return tensor.numel() if dense and tensor.is_floating_point() and tensor.element_size() > 1 else 0


def glance_at(tensor: torch.Tensor) -> tuple[TensorInfo, Any]:
    """On an accelerator only the norm, which costs no transfer until it is read."""
    if tensor.is_cpu:
        return measure(tensor)
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided and not tensor.is_nested
    if not plain or tensor.is_meta or tensor.is_complex():
        return describe(tensor), None
    return describe(tensor), torch.linalg.vector_norm(tensor.float())


@dataclass
class StepRecord:
    step: int
    loss: float | None = None
    gradients: dict[int, GradientNorms] = field(default_factory=dict)
    clip_limit: float | None = None
    inputs: list[tuple[str, TensorInfo, Any]] = field(default_factory=list)
    sampler: WeightSampler | None = None
    weights: torch.Tensor | None = None

    @property
    def grad_norm(self) -> float | None:
        return math.hypot(*(norms.total for norms in self.gradients.values())) if self.gradients else None

    def describe(self, previous: StepRecord | None, layers: dict[Param, str]) -> dict[str, Any]:
        squares: dict[str, float] = {}
        for norms in self.gradients.values():
            for param, norm in zip(norms.parameters, norms.values.tolist(), strict=True):
                name = layers.get(param, param.name)
                squares[name] = squares.get(name, 0.0) + norm * norm
        norm, limit = self.grad_norm, self.clip_limit
        return {
            "step": self.step,
            "loss": self.loss,
            "grad_norm": norm,
            "clipped_grad_norm": norm if norm is None or limit is None else min(norm, limit),
            "gradient_norms": {name: math.sqrt(total) for name, total in squares.items()},
            "update_norms": self._update_norms(previous),
            "batch": self._batch(),
        }

    def _update_norms(self, previous: StepRecord | None) -> dict[str, float]:
        if previous is None or self.sampler is None or previous.sampler is not self.sampler:
            return {}
        if self.weights is None or previous.weights is None:
            return {}
        return self.sampler.update_norms(previous.weights, self.weights)

    def _batch(self) -> list[dict[str, Any]]:
        described = []
        for name, info, seen in self.inputs:
            stats = Stats.unpack(info, seen if isinstance(seen, bytes) else None)
            norm = seen.item() if isinstance(seen, torch.Tensor) else stats.norm or 0.0
            rms = norm / math.sqrt(stats.numel or 1)
            described.append({"field": name, "shape": stats.shape, "rms": rms, "checksum": stats.checksum})
        return described
