"""Lookups in a table, and how to find the one that a failed call died in."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperhooks.events import RootFailure
from hyperhooks.events.source import is_library, short_path, source_line
from hyperhooks.hooks.audit.data.evidence.record import Place
from hyperhooks.hooks.audit.data.evidence.values import is_dense, plain


def is_ids(value: Any) -> bool:
    return is_dense(value) and value.dtype in (torch.int64, torch.int32) and value.numel() > 0


def extremes(value: Any) -> tuple[int, int] | None:
    tensor = None if not is_ids(value) else value if type(value) is Tensor and value.is_cpu else plain(value)
    if tensor is None:
        return None
    low, high = torch.aminmax(tensor)
    return int(low), int(high)


@dataclass
class Lookup:
    ids: Tensor
    size: int
    place: Place
    what: str = "rows"

    def stray(self) -> int | None:
        low, high = extremes(self.ids) or (0, 0)
        return high if high >= self.size > 0 else low if low < 0 else None


def failed_lookup(event: RootFailure) -> Lookup | None:
    """Read from the frames that the error went through."""
    root = event.call.root
    place = Place(source_line(own_code=True), "embedding", root)
    found = None
    for frame, line in traceback.walk_tb(event.error.__traceback__):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if not is_library(code.co_filename) and not module.startswith("hyperhooks"):
            place.source = f"{short_path(code.co_filename)}:{line}"
        if code.co_name == "forward" and (node := root.nodes.get(id(frame.f_locals.get("self")))):
            place.module = node.name
        if module == "torch.nn.functional" and code.co_name in ("embedding", "embedding_bag"):
            ids, table = frame.f_locals["input"], frame.f_locals["weight"]
            found = Lookup(ids, len(table), place) if is_ids(ids) and is_dense(table) else None
    return found


def failed_compiled_lookup(event: RootFailure, fields: Mapping[str, Any]) -> Lookup | None:
    """A compiled graph leaves no frames, but an id beyond the largest table is beyond them all."""
    root, text = event.call.root, str(event.error).lower()
    if not (root.compiled and "index" in text and "out of" in text):
        return None
    modules = root.named_modules()
    tables = [
        (module.num_embeddings, name) for name, module in modules if isinstance(module, torch.nn.Embedding)
    ]
    ids = fields.get("input_ids", next(filter(is_ids, fields.values()), None))
    if not (tables and is_ids(ids)):
        return None
    size, name = max(tables)
    return Lookup(ids, size, Place(source_line(own_code=True), "embedding", root, name))
