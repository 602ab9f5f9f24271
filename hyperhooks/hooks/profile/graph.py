"""Reads from the autograd graph what is saved for backward."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hyperhooks._torch.autograd import node_number
from hyperhooks.tensors.unwrap import local


def nodes_behind(outputs: Iterable[Any]) -> list[Any]:
    """The operators' nodes, in the order in which forward made them."""
    found = {output.grad_fn for output in outputs if getattr(output, "grad_fn", None) is not None}
    waiting = list(found)
    while waiting:
        for node, _ in waiting.pop().next_functions:
            if node is not None and node not in found and not hasattr(node, "variable"):
                found.add(node)
                waiting.append(node)
    return sorted(found, key=node_number)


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
