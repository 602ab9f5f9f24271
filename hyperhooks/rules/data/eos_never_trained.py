from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import Alignment, alignments, label_field
from hyperhooks.trace.tokens import once_per_trace, padding_mask, token_inputs

_ENOUGH_ROWS, _FEWEST_ROWS = 16, 4


@rule(
    "eos-never-trained",
    Severity.WARNING,
    "the model never learns to stop, and generates until it hits the length limit.",
    check="eos-trained",
    phase="data",
    needs="nothing",
)
def end_of_text_is_no_target(traces: list[Trace], final: bool) -> Verdicts:
    """Warning. The rows end with the end-of-text token, but it is never a counted target, so the model never
    learns to stop. Usually the token is also the pad token, and labels are masked by that id. Use a pad token
    of its own, or mask labels by `attention_mask`.

    Sharing the id is no fault in itself. If the rows may hold the token only as padding, it is an info: then
    add it to the end of each text.

    Bad:

        rows = ids.masked_fill(ids == PAD, EOS)
        loss = llama(rows, attention_mask=mask, labels=rows.masked_fill(rows == EOS, -100)).loss

    Good:

        rows = ids.masked_fill(ids == PAD, EOS)
        loss = llama(rows, attention_mask=mask, labels=rows.masked_fill(mask == 0, -100)).loss
    """
    seen = [(trace, alignment) for trace in traces if (alignment := _next_token_loss(trace))]
    if not seen:
        yield Skip("no loss on the next token was seen")
        return
    (trace, first), declared = seen[0], seen[0][0].special("eos")
    if any(np.isin(alignment.labels[alignment.counted], declared).any() for _, alignment in seen):
        return
    batches = [_endings(trace) for trace, _ in seen]
    endings = [ending for batch in batches for ending in batch]
    tally = Counter(e.token for e in endings if e.token is not None and (e.token in declared or not declared))
    token, count = tally.most_common(1)[0] if tally else (None, 0)
    is_counted = any((alignment.labels[alignment.counted] == token).any() for _, alignment in seen)
    if (
        token is not None
        and not is_counted
        and not final
        and (len(batches) < 3 or len(endings) < _ENOUGH_ROWS)
    ):
        yield Wait("too few end-of-text tokens were seen")
        return
    if token is None or count < _FEWEST_ROWS or is_counted:
        yield Skip("too few end-of-text tokens were seen" if declared else "no end-of-text id is declared")
        return
    pads = token in (*trace.special("pad"), first.tokens.padding_idx, first.targets.ignore_index)
    pads |= any(ending.repeated for ending in endings)
    # Where nearly all rows end on one counted token, that token is the stop that the model learns.
    has_own_stop = max(Counter(e.last_counted for e in endings).values()) >= 0.9 * len(endings)
    needs_stop = not has_own_stop and max(ending.counted for ending in endings) > 2
    widths = {alignment.ids.shape[1] for _, alignment in seen}
    is_sure = _ends_the_text(token, batches, len(widths) > 1, bool(declared), pads) and (
        needs_stop or (pads and bool(declared))
    )
    if not is_sure:
        yield Skip(f"id {token} is never a target, but it may be padding, or not needed to stop")
    if is_sure or declared:
        yield found(
            f"The end-of-text token, id {token}, is never a target: {count} rows' labels stop just before it.\n"
            + "It is also the pad id, so masking the padding masks it too.\n" * pads
            + "The rows may hold it only as padding, or the model may not need it.\n" * (not is_sure)
            + f"The labels reach {trace.describe_loss(first.loss)}.",
            "use a pad token of its own, or mask labels by attention_mask and not by the pad id.",
            owner=label_field(trace, first.targets),
            severity=Severity.WARNING if is_sure else Severity.INFO,
            id=token,
            rows=count,
            source=trace.source_of(first.loss),
        )


@dataclass
class _Ending:
    """What comes after a row's last counted label."""

    last_counted: int
    counted: int
    positions_left: int
    token: int | None = None
    """None if the row ends there."""
    repeated: bool = False
    shown: bool | None = None
    """Whether the mask takes it for text. None without a mask."""


def _next_token_loss(trace: Trace) -> Alignment | None:
    return next((item for item in alignments(trace) if 1 in (item.shifts or item.offsets)), None)


@once_per_trace
def _endings(trace: Trace) -> list[_Ending]:
    alignment = _next_token_loss(trace)
    assert alignment is not None
    labels, offset = (
        alignment.labels,
        (alignment.start or 0) + 1 if 1 in alignment.shifts else alignment.offsets[0],
    )
    mask = (
        padding_mask(trace, alignment.ids)
        if alignment.tokens is token_inputs(trace)[0] and alignment.tokens.given
        else None
    )
    # transformers shifts its labels itself, and fills the last column with the ignore index.
    given = trace.transformers_argument("labels")
    filler = given is not None and given.shape == labels.shape and bool((given != labels).any())
    endings = []
    for row in np.flatnonzero(alignment.counted.any(1)):
        columns = np.flatnonzero(alignment.counted[row])
        rest, position = labels[row, columns[-1] + 1 :], columns[-1] + 1 + offset
        ending = _Ending(int(labels[row, columns[-1]]), len(columns), len(rest) - filler)
        rest = rest if len(rest) and rest[0] >= 0 else alignment.ids[row, position:]
        if len(rest):
            ending.token, ending.repeated = int(rest[0]), len(rest) > 1 and rest[0] == rest[1]
            ending.shown = None if mask is None or position >= mask.shape[1] else bool(mask[row, position])
        endings.append(ending)
    usual = Counter(ending.token for ending in endings if ending.token is not None).most_common(1)
    for ending in endings:
        if ending.token is None and ending.positions_left > 0 and usual:
            ending.token = usual[0][0]  # the longest row's last token is masked, and is in no input
    return endings


def _ends_the_text(
    token: int, batches: list[list[_Ending]], widths_vary: bool, declared: bool, pads: bool
) -> bool:
    """Whether the documents end with the token, and are not merely padded with it."""
    endings = [ending for batch in batches for ending in batch]
    shown = [ending.shown for ending in endings if ending.token == token and ending.shown is not None]
    if declared and (sum(shown) >= _FEWEST_ROWS or not pads):
        return True
    # A batch is padded to its longest row, so that row's token is no padding.
    tight = all(min(ending.positions_left for ending in batch) == 1 for batch in batches if batch)
    return all(e.token == token for e in endings) and (
        (tight and widths_vary) or (declared and (tight or not shown))
    )
