"""Can documents that are packed into one row see each other?"""

from __future__ import annotations

import re

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.attention import Mixer
from hyperhooks.hooks.audit.data.evidence.record import Pass
from hyperhooks.hooks.audit.data.evidence.tokens import is_positional, token_inputs
from hyperhooks.hooks.audit.data.evidence.watch import COMPILED, PassCheck, Watch

LEAK = Code(
    "packed-documents-leak",
    Severity.ERROR,
    "each document is learnt in the context of unrelated ones, at positions that collide with theirs.",
)


def documents(positions: np.ndarray) -> np.ndarray:
    """Numbers each position's document from 1. What does not count up from zero is padding, and gets 0."""
    starts = np.zeros(positions.shape, dtype=bool)
    starts[:, :-1] = (positions[:, :-1] == 0) & (positions[:, 1:] == 1)
    columns = np.arange(positions.shape[1])
    latest = np.maximum.accumulate(np.where(starts, columns, 0), axis=1)
    return np.where(positions == columns - latest, starts.cumsum(1), 0)


def _leaks(mixer: Mixer, numbers: np.ndarray) -> bool:
    assert mixer.visible is not None
    keys = numbers[: len(mixer.visible), None, :]
    queries = numbers[: len(mixer.visible), mixer.queries, None]
    return bool((mixer.visible & (keys > 0) & (keys < queries)).any())


class Packing(PassCheck):
    checks = ("packed-documents",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._settled = False

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        if self._settled and not seen.watched:
            return
        grids = [item for call in seen.calls for item in call.grids.items()]
        grids += [(f"the input of {tokens.module}", tokens.ids) for tokens in seen.lookups]
        for name, positions in grids:
            if (
                re.search("pos|wpe", name)
                and is_positional(positions)
                and (numbers := documents(positions)).max() > 1
            ):
                self._judge_documents(seen, name, numbers, context)
                return
        if not self._settled:
            context.skip("no positions restart within a row of the first batches")

    def _judge_documents(self, seen: Pass, name: str, numbers: np.ndarray, context: Context) -> None:
        if not self.watch.look_inside(seen):
            context.blind(
                COMPILED if seen.compiled else "the model's attention was not seen on a packed batch"
            )
            return
        self._settled = True
        mixers = [
            mixer
            for mixer in seen.mixers
            if mixer.visible is not None
            and mixer.length == numbers.shape[1]
            and len(numbers) in (1, mixer.rows)
        ]
        leaking = [m for m in mixers if _leaks(m, np.broadcast_to(numbers, (m.rows, m.length)))]
        if not mixers:
            context.blind("attention runs in a kernel whose mask cannot be read")
        elif not leaking:
            context.passed()
        else:
            self._report(seen, name, leaking[0], _are_documents(seen, name, numbers, leaking[0]), context)

    def _report(self, seen: Pass, name: str, mixer: Mixer, sure: bool, context: Context) -> None:
        message = f"{name} restarts within a row, but in the {mixer.place} later documents see earlier ones."
        fix = "give attention a block-diagonal mask, or use a kernel for sequences of varied length."
        mask = seen.grid("attention_mask")
        if mask is not None:
            message += "\nWith a 2-D attention_mask, transformers does not look for the documents' bounds."
            fix = "leave attention_mask out of packed batches, and pass use_cache=False."
        elif seen.grid("position_ids") is not None and seen.grid("input_ids") is not None:
            fix += " transformers builds that mask only with use_cache=False and no attention_mask."
        if not sure:
            context.skip("positions restart, but the parts may belong to one example")
        finding = LEAK.finding(
            message,
            severity=Severity.ERROR if sure else Severity.INFO,
            phase="forward",
            owner_fqn=name,
            facts={"module": mixer.place.module, "source": mixer.place.source},
            remediation=fix,
        )
        context.report(finding)


def _are_documents(seen: Pass, name: str, numbers: np.ndarray, mixer: Mixer) -> bool:
    """Positions also restart along the rows of a grid, and between the halves of one example."""
    labels = seen.grid("labels")
    if labels is not None and labels.shape == numbers.shape and (labels[numbers == 1] < 0).all():
        return False
    pair = next((grid for name in ("token_type_ids", "langs") if (grid := seen.grid(name)) is not None), None)
    if numbers.max() == 2 and pair is not None and pair.any():
        return False
    lengths = {int(count) for row in numbers for count in np.bincount(row)[1:]}
    if len(lengths) > 1 or (name == "position_ids" and mixer.causal):
        return True
    # Parts of one length are documents if they all begin or end with one token.
    firsts = (np.diff(numbers, axis=1, prepend=0) > 0, np.diff(numbers, axis=1, append=0) != 0)
    inputs = [tokens.ids for tokens in token_inputs(seen) if tokens.ids.shape == numbers.shape]
    inputs += [labels] if labels is not None and labels.shape == numbers.shape else []
    return any(len(np.unique(ids[edge])) == 1 for ids in inputs for edge in firsts)
