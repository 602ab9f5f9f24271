"""Does every id have a row in its table, and every label a class?"""

from __future__ import annotations

import torch
from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.events import (
    BackwardEnd,
    Batch,
    Detail,
    FunctionCall,
    Hook,
    Mode,
    RootCall,
    RootFailure,
    RootReturn,
    Wake,
)
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.feed import batch_fields
from hyperhooks.hooks.audit.data.evidence.functions import argument, place_of_call
from hyperhooks.hooks.audit.data.evidence.lookups import (
    Lookup,
    extremes,
    failed_compiled_lookup,
    failed_lookup,
    is_ids,
)
from hyperhooks.hooks.audit.data.evidence.values import is_dense, plain
from hyperhooks.hooks.audit.data.evidence.watch import COMPILED

OUT_OF_RANGE = Code(
    "token-id-out-of-range",
    Severity.ERROR,
    "a CPU raises, a GPU asserts at some later line, and MPS reads memory that is not the table's.",
    explains=("token-id-out-of-range",),
)
_MOST_ALERTS = 8
_MOST_CALLS = 256
"""In one pass. A loop that never runs backward must not keep the check awake."""


class TokenRange(Hook):
    """Looks at each lookup on the first passes, and again when a batch brings ids that no earlier one had."""

    checks = ("token-ids",)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self) -> None:
        self._looks = 2
        self._alerts = self._calls = 0
        self._sizes: set[int] = set()
        self._bounds: dict[str, tuple[int, int]] = {}
        self._call: RootCall | None = None

    def wants(self, step: int, mode: Mode) -> Detail:
        looking = self._looks > 0 and mode is Mode.TRAIN and self._calls < _MOST_CALLS
        return Detail.FUNCTIONS if looking else Detail.NONE

    def on_wake(self, event: Wake, context: Context) -> None:
        self._looks = max(self._looks, 1)

    def on_batch(self, event: Batch, context: Context) -> None:
        """Batches are still on the host, so this costs no sync."""
        if self._alerts >= _MOST_ALERTS or (context.run.backwards and not self._sizes):
            return
        for name, tensor in batch_fields(event.batch).items():
            if tensor.is_cpu and (new := extremes(tensor)):
                low, high = self._bounds.get(name, new)
                self._bounds[name] = min(low, new[0]), max(high, new[1])
                if new[0] < 0 <= low or any(high < size <= new[1] for size in self._sizes):
                    trainer = context.run.trainer
                    self._alerts += 1
                    self._looks = 2 + ((trainer and trainer.accumulation) or 1)  # loaders run ahead

    def on_root_call(self, event: RootCall, context: Context) -> None:
        self._call = event
        if self._looks > 0 and event.mode is Mode.TRAIN:
            self._calls += 1
            if event.call.root.compiled:
                context.blind(COMPILED)
            else:
                context.skip("no lookup in an embedding was seen")

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        self._call = None

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._looks -= 1
        self._calls = 0

    def on_function_call(self, event: FunctionCall, context: Context) -> None:
        name = getattr(event.function, "__name__", "")
        if name in ("embedding", "embedding_bag"):
            ids, table = argument(event, 0, "input"), argument(event, 1, "weight")
            if is_ids(ids) and is_dense(table) and table.dim() == 2:
                self._sizes.add(len(table))
                context.passed()
                self._judge(Lookup(ids, len(table), place_of_call(event, name)), context)
        elif name in ("cross_entropy", "nll_loss"):
            scores, labels = argument(event, 0, "input"), plain(argument(event, 1, "target"))
            if labels is not None and is_ids(labels) and is_dense(scores) and scores.dim() > 1:
                counted = labels[labels != event.kwargs.get("ignore_index", -100)]
                self._judge(Lookup(counted, scores.shape[1], place_of_call(event, name), "classes"), context)
        elif (
            name == "__getitem__" and isinstance(event.args[0], torch.nn.Parameter) and is_ids(event.args[1])
        ):
            table, ids = event.args
            if table.dim() == 2 and self._indexes_wrongly(ids, len(table)):
                self._judge(Lookup(ids, len(table), place_of_call(event, "table that is indexed")), context)

    def _indexes_wrongly(self, ids: Tensor, size: int) -> bool:
        """`table[ids]` counts negative ids from the end, which is meant for offsets and a spare last row."""
        low, high = extremes(ids) or (0, 0)
        collides = low == -1 and high == size - 1 and self._field_of(ids, low) is not None
        return collides or high >= size or low < -size

    def on_root_failure(self, event: RootFailure, context: Context) -> None:
        fields = self._call.fields if self._call else {}
        lookup = failed_lookup(event) or failed_compiled_lookup(event, fields)
        # On an accelerator the failure may be an assert, after which no tensor can be read.
        if lookup is not None and lookup.ids.is_cpu:
            self._judge(lookup, context)
        self._call = None

    def _field_of(self, ids: Tensor, stray: int) -> str | None:
        fields = self._call.fields if self._call else {}
        holders = [name for name, value in fields.items() if is_ids(value) and (value == stray).any()]
        holders += [
            name for name, ends in self._bounds.items() if stray in ends and not name.startswith("batch")
        ]
        return min(holders, key=lambda name: (fields.get(name) is not ids, name == "labels"), default=None)

    def _judge(self, lookup: Lookup, context: Context) -> None:
        stray, place = lookup.stray(), lookup.place
        if stray is None:
            return
        field: str | None
        if lookup.what == "classes":
            field, fix = (
                "labels",
                "number the classes from 0, and mark what is ignored with the loss's ignore_index.",
            )
        else:
            field = self._field_of(lookup.ids, stray)
            fix = (
                "make the table as large as the tokenizer, as with resize_token_embeddings, or mend the ids."
            )
            fix = (
                "negative ids belong in labels only, so give the inputs a real pad id." if stray < 0 else fix
            )
        facts = {
            "id": stray,
            "field": field,
            "size": lookup.size,
            "module": place.module,
            "source": place.source,
        }
        finding = OUT_OF_RANGE.finding(
            f"{field or 'The input'} holds id {stray}, but the {place} has {lookup.size:,} {lookup.what}, "
            f"for ids 0 to {lookup.size - 1}.",
            phase="forward",
            owner_fqn=field or place.module,
            facts=facts,
            remediation=fix,
        )
        context.report(finding)
        context.announce()
