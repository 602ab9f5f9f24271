"""Finds buffers that never change and yet differ between replicas, such as a random projection."""

from __future__ import annotations

from itertools import islice
from typing import Any

import numpy as np

from hyperhooks._torch.modules import buffer_table
from hyperhooks.events import Root
from hyperhooks.findings import Finding, Severity
from hyperhooks.hooks.ranks.codes import BUFFERS
from hyperhooks.hooks.ranks.data import Pair
from hyperhooks.hooks.ranks.drift import Report
from hyperhooks.phrases import first_few
from hyperhooks.tensors.samples import SampledFingerprints, differ
from hyperhooks.tensors.unwrap import is_distributed, is_lazy

_MOST_BUFFERS = 1024
Readings = dict[str, list[float]]


def read_buffers(root: Root) -> Readings:
    """Each buffer's size, whether it holds floats, and its fingerprint.

    A single integer is a counter or an id, and is left out.
    """
    found = (
        (f"{name}.{key}".lstrip("."), buffer)
        for name, module in root.named_modules()
        for key, buffer in buffer_table(module).items()
        if buffer is not None and not is_distributed(buffer)
        if not is_lazy(buffer) and (buffer.is_floating_point() or buffer.numel() > 1)
    )
    buffers = dict(islice(found, _MOST_BUFFERS))
    rows = SampledFingerprints(list(buffers.values())).read().tolist()
    return {
        name: [buffer.numel(), buffer.is_floating_point(), *row]
        for (name, buffer), row in zip(buffers.items(), rows, strict=True)
    }


def unchanged(before: Readings, now: Readings) -> Readings:
    return {name: row for name, row in now.items() if before.get(name) == row}


def compare_buffers(
    mine: Report, theirs: Report, pair: Pair, step: int, has_own_parts: bool
) -> Finding | None:
    own, other = mine["buffers"], theirs["buffers"]
    alike = [name for name, row in own.items() if name in other and other[name][0] == row[0]]
    names = [name for name in alike if differ(np.array(own[name]), np.array(other[name])).any()]
    if not names:
        return None
    # Integers may be the ids of a rank's own experts or shards, but not if they are only in another order.
    suspects = [name for name in names if own[name][1] or not differ(own[name][-1], other[name][-1])]
    may_be_meant = has_own_parts or not suspects
    names = suspects or names
    facts: dict[str, Any] = {**pair.facts, "buffers": names[:20], "root": mine["root"]}
    return BUFFERS.finding(
        f"{pair} hold different values in the buffer {first_few(names, 1)}, "
        "which training does not change."
        + (
            "\nThat is no fault if it describes a part that each rank has of its own." if may_be_meant else ""
        ),
        severity=Severity.INFO if may_be_meant else Severity.WARNING,
        step=step,
        phase="forward",
        owner_fqn=names[0],
        facts=facts,
        remediation="build it from the same seed on every rank, or broadcast it. FSDP never synchronises "
        "buffers, and DDP does not with broadcast_buffers=False.",
    )
