"""Keeps what `hyperhooks replay` needs: always its verdict and statistics, and values only on request."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from hyperhooks.analysis.replay import NOTE, Replay
from hyperhooks.collector.context import Context
from hyperhooks.findings import Code, Finding, Severity, jsonable
from hyperhooks.hooks.dumps.values import raw_tensor, saved_sentence
from hyperhooks.hooks.nan.causes import Origin
from hyperhooks.hooks.nan.entries import Segment
from hyperhooks.tensors.raw import size_in_bytes

VALUES_SAVED = Code("values-saved", Severity.INFO)
_MOST_NOTED = 32


class Evidence:
    def __init__(self, most_saves: int = 0, most_mb: float = 0) -> None:
        self._most_saves = math.inf if most_saves < 0 else most_saves
        self._most_bytes = most_mb * 2**20
        self._saves = 0
        self._noted: list[dict[str, Any]] = []

    @property
    def wants_values(self) -> bool:
        return self._saves < self._most_saves and self._most_bytes > 0

    def keep(
        self, finding: Finding, origin: Origin, segments: Sequence[Segment], context: Context
    ) -> Finding:
        """The finding, saying what was saved."""
        step = context.run.step if finding.step is None else finding.step
        event = jsonable(
            {"step": step, "code": finding.code, "owner_fqn": finding.owner_fqn, **finding.facts}
        )
        if len(self._noted) < _MOST_NOTED:
            replay = Replay(step, context.run.rank, event, trial=origin.trial)
            self._noted.append(replay.to_note())
            context.note(NOTE, list(self._noted))
        if not (self.wants_values and finding.is_alarm):
            return finding
        name = f"nan-{step}"
        keys = self._save(name, event, origin, segments, context)
        if not keys:
            return finding
        self._saves += 1
        parts = {"input": "the operator's inputs", "batch": "the step's batch"}
        what = " and ".join(text for part, text in parts.items() if any(key.startswith(part) for key in keys))
        sentence, facts = saved_sentence(what, name, context), {"artifact": name}
        if self._saves > 1:  # the finding itself is folded into the first
            context.report(VALUES_SAVED.finding(sentence, step=step, facts={**facts, "recurs": True}))
        return replace(finding, message=f"{finding.message}\n{sentence}", facts={**finding.facts, **facts})

    def _save(
        self, name: str, event: Any, origin: Origin, segments: Sequence[Segment], context: Context
    ) -> list[str]:
        """The keys of what was saved. What does not fit is listed in the metadata."""
        call = origin.taint.birth.call if origin.taint is not None else None
        metadata = {"event": json.dumps(event)}
        tensors: dict[str, Tensor] = {}
        if call is not None:
            encoded, inputs = call.encode()
            if sum(map(size_in_bytes, inputs.values())) <= self._most_bytes:
                metadata["call"], tensors = encoded, inputs
        room, left_out = self._most_bytes - sum(map(size_in_bytes, tensors.values())), []
        for segment in segments:
            for kept in (kept for kept in segment.kept if kept.path):
                key = f"batch.{segment.micro}.{kept.name}"
                while key in tensors:
                    key += "+"
                if (size := size_in_bytes(kept.value)) <= room:
                    tensors[key], room = kept.value, room - size
                else:
                    left_out.append(key)
        metadata["left_out"] = json.dumps(left_out[:100])
        raws = {key: raw for key, tensor in tensors.items() if (raw := raw_tensor(tensor)) is not None}
        # The first is exempt from the disk budget, and on disk before `strict` stops the run.
        return list(raws) if raws and context.save(name, raws, metadata, required=not self._saves) else []
