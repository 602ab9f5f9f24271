"""Finds the embeddings and heads that a setting ties, and compares them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Linear, Module

from hyperhooks._torch.modules import child_table, named_parts, parts_in
from hyperhooks.capture.values import checksum
from hyperhooks.events import Root
from hyperhooks.objects import setting
from hyperhooks.tensors.unwrap import is_distributed
from hyperhooks.trace.model import Tie

_FLAGS = ("tie_word_embeddings", "tie_embeddings", "tie_weights", "share_embeddings_and_output_weights")


def _setting_that_ties(module: Module) -> str | None:
    own = vars(module)
    for key in ("config", "cfg"):
        for flag in _FLAGS if own.get(key) is not None else ():
            if setting(own[key], flag) is True:
                return f"{key}.{flag}"
    return next((flag for flag in _FLAGS if own.get(flag) is True), None)


def _listed_pairs(model: Any) -> Iterator[tuple[Module, Module]]:
    """Those of a transformers model. Its config says True by default, also for a class that ties nothing."""
    keys = model._tied_weights_keys
    if keys and (head := model.get_output_embeddings()) is not None:
        with contextlib.suppress(NotImplementedError):
            yield model.get_input_embeddings(), head
    if keys and isinstance(keys, dict):
        modules = {f"{name}.weight": part for name, part in named_parts(model)}
        yield from ((modules[b], modules[a]) for a, b in keys.items() if a in modules and b in modules)


def _pairs(model: Module) -> Iterator[tuple[Module, Module]]:
    """Each embedding and head that a declared tie can only be about."""
    if hasattr(type(model), "_tied_weights_keys"):
        yield from _listed_pairs(model)
        return
    tables = [part for part in parts_in(model) if isinstance(part, Embedding)]
    for head in [part for part in parts_in(model) if isinstance(part, Linear)][-1:]:
        if fitting := [table for table in tables if table.weight.shape == head.weight.shape]:
            yield next((table for table in fitting if _shared(table.weight, head.weight)), fitting[0]), head


def _shared(first: Tensor, second: Tensor) -> bool:
    return first is second or (not is_distributed(first) and 0 != first.data_ptr() == second.data_ptr())


def read_ties(root: Root) -> list[Tie]:
    ties = []
    for _, module in root.named_modules():
        flag = _setting_that_ties(module) if child_table(module) else None
        for pair in _pairs(module) if flag else ():
            first, second = (getattr(part, "weight", None) for part in pair)
            if isinstance(first, Tensor) and isinstance(second, Tensor) and first.shape == second.shape:
                shared = _shared(first, second) or not (first.requires_grad or second.requires_grad)
                equal = shared or checksum(first) == checksum(second.to(first.dtype))
                table, head = (
                    root.nodes[id(p)].name if id(p) in root.nodes else type(p).__name__ for p in pair
                )
                ties.append(Tie(str(flag), table, head, shared, equal))
    return ties
