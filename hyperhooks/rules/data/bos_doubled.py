from __future__ import annotations

from collections import Counter

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import alignments
from hyperhooks.trace.tokens import Tokens, padding_mask, token_inputs


@rule(
    "bos-doubled",
    Severity.WARNING,
    "training sees a start that prompts will not have, which costs quality when the model is used.",
    check="bos-single",
    phase="data",
    needs="nothing",
)
def rows_begin_twice(trace: Trace, traces: list[Trace]) -> Verdicts:
    """Warning. After any left padding, at least 90% of the rows start with the begin-of-text token twice. A
    chat template writes one, and the tokenizer adds another. Tokenize with `add_special_tokens=False`.

    Where none is declared, an id counts as that token if it stands nowhere else in a language model's rows.
    For the decoder of an encoder-decoder model it is an info, since generation starts the same way.

    Bad:

        loss = llama(rows := F.pad(ids, (2, 0), value=BOS), labels=rows.masked_fill(rows == PAD, -100)).loss

    Good:

        loss = llama(rows := F.pad(ids, (1, 0), value=BOS), labels=rows.masked_fill(rows == PAD, -100)).loss
    """
    inputs = token_inputs(trace)
    for tokens in inputs:
        if not any(_doubled_starts(trace, tokens)):
            continue
        same = [(other, own) for other in traces for own in token_inputs(other) if own.name == tokens.name]
        starts = Counter(token for pair in same for token in _doubled_starts(*pair))
        (token, count), rows = starts.most_common(1)[0], starts.total()
        if token is None or count < 0.9 * rows:
            continue
        if rows < 4:
            yield Wait("there were too few rows to tell")
            return
        # A decoder that adds its start token to labels that have one does the same when it generates.
        is_decoders = tokens.ids is not inputs[0].ids and (not tokens.given or trace.calls[0].is_transformers)
        if is_decoders:
            yield Skip("only the decoder's input starts with the token twice, as it will when it generates")
        source = trace.calls[0].source if trace.calls else trace.source
        yield found(
            f"{count} of {rows} rows of {tokens.name} open with begin-of-text twice (id {token[0]}).\n"
            f"The model gets them at {source}.",
            "if a chat template writes the token, tokenize with add_special_tokens=False.",
            owner=tokens.name,
            severity=Severity.INFO if is_decoders else Severity.WARNING,
            id=token[0],
            rows=count,
            source=source,
        )
        return
    if not (inputs and trace.special("bos")):
        yield Skip("no begin-of-text id is declared" if inputs else "no token ids were seen")


def _doubled_starts(trace: Trace, tokens: Tokens) -> list[tuple[int] | None]:
    """For each row, the token that it starts with twice."""
    ids, candidates = tokens.ids, trace.special("bos")
    ids = ids.T if len(set(ids[0])) == 1 < len(set(ids[:, 0])) else ids
    if (
        not candidates
        and (ids == ids[0, 0]).sum() == 2 * len(ids)
        and any(1 in a.shifts for a in alignments(trace))
    ):
        candidates = [int(ids[0, 0])]
    pads = {*trace.special("pad"), *trace.special("eos"), tokens.padding_idx} - {*candidates, None}
    mask = padding_mask(trace, ids)
    starts = (~np.isin(ids, list(pads)) if mask is None else mask).argmax(1)  # type: ignore[arg-type]
    heads = (row[start : start + 3].tolist() for row, start in zip(ids, starts, strict=True))
    return [(h[0],) if len(h) == 3 and h[0] == h[1] != h[2] and h[0] in candidates else None for h in heads]
