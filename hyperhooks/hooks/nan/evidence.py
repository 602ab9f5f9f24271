"""Saves the failing operator, its inputs and the step's batch, for `hyperhooks replay`."""

from __future__ import annotations

import json
from collections.abc import Sequence

from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.findings import Finding, jsonable
from hyperhooks.hooks.dumps.values import raw_tensor
from hyperhooks.hooks.nan.causes import Origin
from hyperhooks.hooks.nan.tape import Segment
from hyperhooks.tensors.raw import size_in_bytes


def save(
    context: Context,
    finding: Finding,
    origin: Origin,
    segments: Sequence[Segment],
    most_bytes: float,
    required: bool,
) -> str | None:
    """The artifact's name. What does not fit is listed in its metadata; the operator's inputs come first."""
    call = origin.taint.birth.call if origin.taint is not None else None
    event = {"step": context.run.step, "code": finding.code, "owner_fqn": finding.owner_fqn, **finding.facts}
    metadata = {"event": json.dumps(jsonable(event))}
    tensors: dict[str, Tensor] = {}
    if call is not None:
        metadata["call"], tensors = call.encode()
    room, left_out = most_bytes - sum(map(size_in_bytes, tensors.values())), []
    for segment in segments:
        for kept in segment.kept:
            key = f"batch.{segment.micro}.{kept.name}"
            while key in tensors:
                key += "+"
            if (size := size_in_bytes(kept.value)) <= room:
                tensors[key], room = kept.value, room - size
            else:
                left_out.append(key)
    metadata["left_out"] = json.dumps(left_out[:100])
    raws = {key: raw for key, tensor in tensors.items() if (raw := raw_tensor(tensor)) is not None}
    name = f"nan-{context.run.step}"
    return name if context.save(name, raws, metadata, required) else None
