"""Reads from the autograd graph what is saved for backward."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from hyperhooks._torch.autograd import Node, is_leaf_node, nodes_behind
from hyperhooks.tensors.unwrap import local


def operator_nodes(outputs: Iterable[Any]) -> list[Node]:
    """In the order in which forward made them."""
    nodes = nodes_behind(getattr(output, "grad_fn", None) for output in outputs)
    return [node for node in nodes if not is_leaf_node(node)]


def memory_of(tensor: Tensor) -> tuple[int, int]:
    """The address and the bytes of the memory that `tensor` keeps alive."""
    plain = local(tensor, wait=False)
    try:
        storage = plain.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    except RuntimeError:  # sparse tensors and wrapper subclasses have none of their own
        return id(plain), bytes_of(plain)


def bytes_of(tensor: Tensor) -> int:
    """The bytes of this process's part."""
    plain = local(tensor, wait=False)
    return plain.numel() * plain.element_size()
