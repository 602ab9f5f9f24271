"""The insides of tensors."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.lookup import Name, attribute, function

version_of = attribute("torch.Tensor._version")
"""It goes up with each write in place."""
base_of = attribute("torch.Tensor._base", lambda tensor: None)
"""What a view is a view of. Without it, a view counts as a tensor of its own."""
untyped_storage_of = attribute("torch.TypedStorage._untyped_storage", lambda storage: storage.untyped())
# The public `values()` and `to_local()` are operators, which autograd and modes would see.
jagged_values = attribute("torch.nested.NestedTensor._values", lambda tensor: tensor.values())
jagged_lengths = attribute("torch.nested.NestedTensor._lengths", lambda tensor: tensor.lengths())
shard_of = attribute("torch.distributed.tensor.DTensor._local_tensor", lambda tensor: tensor.to_local())
sparse_values = function("torch.Tensor._values", lambda tensor: tensor.coalesce().values())
is_zero_tensor = function("torch.Tensor._is_zerotensor", lambda tensor: False)
_WAIT = Name("torch.ops._c10d_functional.wait_tensor")


def _norms_one_by_one(tensors: list[Tensor], order: float, dtype: Any = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, order, dtype=dtype) for tensor in tensors]


foreach_norm = function("torch._foreach_norm", _norms_one_by_one)


def is_collective_result(tensor: Tensor) -> bool:
    module = sys.modules.get("torch.distributed._functional_collectives")
    return isinstance(tensor, getattr(module, "AsyncCollectiveTensor", ()))


def wait_for_collective(tensor: Tensor) -> None:
    """Not the public `trigger_wait`: the model would then skip an operator that a recompute expects."""
    _WAIT.get()(tensor)
