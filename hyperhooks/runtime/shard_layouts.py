"""Gives tensor-parallel activations their layout back, for the record.

A parallelized module returns `DTensor.to_local()`: a plain shard. Its node in the autograd graph still
knows the layout, and elementwise operators keep it.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.autograd import nearest_first, operator_of, result_shape
from hyperhooks.records import RowKey
from hyperhooks.tensors.unwrap import is_distributed, local, unobserved

_ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "pow", "clamp", "clone", "to_copy", "native_dropout"}
    | {"relu", "leaky_relu", "gelu", "silu", "mish", "elu", "tanh", "sigmoid", "softplus"}
)
_MOST_OPERATORS = 23


def _spec_behind(tensor: Tensor) -> Any:
    last = tensor.grad_fn
    for node in nearest_first([last], lambda node: operator_of(node) in _ELEMENTWISE, _MOST_OPERATORS):
        spec = getattr(node, "dtensor_spec", None)
        if spec is not None:
            partial = any(placement.is_partial() for placement in spec.placements)
            if result_shape(node) == tensor.shape and (node is last or not partial):
                return spec
    return None


class ShardLayouts:
    def __init__(self) -> None:
        self._outputs: dict[tuple[str, str, str], tuple[Any, torch.Size | None]] = {}

    def __call__(self, tensor: Tensor, key: RowKey) -> Tensor:
        if is_distributed(tensor) or tensor.is_nested:
            return tensor
        root, name, kind, _, _, slot = key
        if kind == "grad_output":
            spec, shape = self._outputs.get((root, name, slot), (None, None))
            if (
                spec is None
                or shape != tensor.shape
                or any(placement.is_partial() for placement in spec.placements)
            ):
                return tensor
        else:
            spec = _spec_behind(tensor)
            if kind == "output":
                self._outputs[root, name, slot] = (spec, None if spec is None else tensor.shape)
        if spec is None:
            return tensor
        values = local(tensor)
        with unobserved():
            return sys.modules["torch.distributed.tensor"].DTensor(values.detach(), spec, requires_grad=False)
