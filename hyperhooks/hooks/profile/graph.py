"""Reads from the autograd graph what is saved for backward."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hyperhooks.tensors.unwrap import local

# An older torch can only unpack a saved tensor, and under checkpointing that would run the recompute.
READS_WITHOUT_UNPACKING = hasattr(torch._C._autograd.SavedTensor, "data")


def nodes_behind(outputs: Iterable[Any]) -> list[Any]:
    """The operators' nodes, in the order in which forward made them."""
    found = {output.grad_fn for output in outputs if getattr(output, "grad_fn", None) is not None}
    waiting = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found and not hasattr(node, "variable"):
                found.add(node)
                waiting.append(node)
    return sorted(found, key=lambda node: node._sequence_nr())


@cache
def _saved_fields(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: Any) -> Iterator[Tensor]:
    kind: type = type(node)
    for field in _saved_fields(kind):
        unpacked_field = (
            "saved_tensors" if isinstance(node, torch.autograd.function.FunctionCtx) else field[4:]
        )
        value = getattr(node, field if READS_WITHOUT_UNPACKING else unpacked_field)
        for item in value if isinstance(value, (tuple, list)) else [value]:
            data = item.data if READS_WITHOUT_UNPACKING and item is not None else item
            if isinstance(data, Tensor):
                yield data


def storage_of(tensor: Tensor) -> tuple[int, int]:
    """The address and the bytes of the memory that `tensor` keeps alive."""
    plain = local(tensor, wait=False)
    try:
        storage = plain.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # sparse tensors and wrapper subclasses have none of their own
        return id(plain), size_of(plain)


def size_of(tensor: Tensor) -> int:
    """The bytes of this process's part."""
    plain = local(tensor, wait=False)
    return plain.numel() * plain.element_size()
