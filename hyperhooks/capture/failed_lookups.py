"""Finds the lookup in a table that a failed call died in."""

from __future__ import annotations

import traceback

import torch

from hyperhooks.capture.facts import read_lookup
from hyperhooks.capture.values import is_ids
from hyperhooks.events import RootCall
from hyperhooks.events.source import is_library, short_path, source_line
from hyperhooks.trace import Model, Op, Site


def failed_lookup(call: RootCall, error: BaseException, model: Model) -> Op | None:
    root, source = call.call.root, source_line(own_code=True)
    module = ids = table = None
    for frame, line in traceback.walk_tb(error.__traceback__):
        code, home = frame.f_code, frame.f_globals.get("__name__", "")
        if not is_library(code.co_filename) and not home.startswith("hyperhooks"):
            source = f"{short_path(code.co_filename)}:{line}"
        if code.co_name == "forward" and (node := root.nodes.get(id(frame.f_locals.get("self")))):
            module = node.name
        if home == "torch.nn.functional" and code.co_name in ("embedding", "embedding_bag"):
            ids, table = frame.f_locals["input"], frame.f_locals["weight"]
    if ids is None and root.compiled and "index" in str(error).lower() and "out of" in str(error):
        # A compiled graph leaves no frames, but an id beyond the largest table is beyond them all.
        tables = [
            (name, part.weight) for name, part in root.named_modules() if isinstance(part, torch.nn.Embedding)
        ]
        module, table = max(tables, key=lambda item: len(item[1]), default=(None, None))
        ids = call.fields.get("input_ids", next(filter(is_ids, call.fields.values()), None))
    op = Op("embedding", site=Site(model, module, source, source))
    # On an accelerator the failure may be an assert, after which no tensor can be read.
    if is_ids(ids) and ids.is_cpu:
        read_lookup(op, ids, table)
    return op if op.lookup else None
