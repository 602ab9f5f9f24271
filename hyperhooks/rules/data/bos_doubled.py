from collections import Counter

import numpy as np

from hyperhooks.rules import Facts, Skip, Verdict, Wait, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import shifts
from hyperhooks.trace.padding import padding_mask
from hyperhooks.trace.tokens import Tokens, token_inputs


@rule("bos-doubled", "warning", check="bos-single", phase="data", needs="calls")
def rows_begin_twice(trace: Trace, traces: list[Trace]) -> Verdict:
    """Warning. After any left padding, at least 90% of the rows start with the begin-of-text token twice: a
    chat template writes one, and the tokenizer adds another. Where none is declared, an id counts as that
    token if it stands nowhere else in a language model's rows. For the decoder of an encoder-decoder model it
    is an info, since generation starts the same way.

    Why it matters: training sees a start that prompts will not have, which costs quality when the model is
    used.

    Fix: if a chat template writes the token, tokenize with add_special_tokens=False.

    Bad:

        loss = llama(F.pad(ids, (2, 0), value=BOS), labels=F.pad(labels, (2, 0), value=-100)).loss

    Good:

        loss = llama(F.pad(ids, (1, 0), value=BOS), labels=F.pad(labels, (1, 0), value=-100)).loss
    """
    inputs = token_inputs(trace)
    for tokens in [tokens for tokens in inputs if max(_doubled_starts(trace, tokens)) >= 0]:
        same = [(other, own) for other in traces for own in token_inputs(other) if own.name == tokens.name]
        starts = Counter(token for pair in same for token in _doubled_starts(*pair))
        (token, count), rows = starts.most_common(1)[0], starts.total()
        if token < 0 or count < 0.9 * rows:
            continue
        if rows < 4:
            return Wait("there were too few rows to tell")
        source = trace.calls[0].source if trace.calls else trace.source
        message = f"{count} of {rows} rows of {tokens.name} open with begin-of-text twice (id {token})."
        is_decoders = tokens is not inputs[0] and (not tokens.given or trace.calls[0].is_transformers)
        facts: Facts = {"id": token, "rows": count, "source": source}
        return found(
            f"{message}\nThe model gets them at {source}.", owner=tokens.name, sure=not is_decoders, **facts
        )
    if not inputs:
        return Skip("no token ids were seen")
    return None if trace.special("bos") else Skip("no begin-of-text id is declared")


def _doubled_starts(trace: Trace, tokens: Tokens) -> list[int]:
    """For each row, the begin-of-text token that it starts with twice, or -1."""
    ids, candidates = tokens.ids, trace.special("bos")
    ids = ids.T if (ids[0] == ids[0, 0]).all() and not (ids[:, 0] == ids[0, 0]).all() else ids
    if not candidates and (ids == ids[0, 0]).sum() == 2 * len(ids) and 1 in shifts(trace):
        candidates = [int(ids[0, 0])]
    pads = {*trace.special("pad"), *trace.special("eos"), tokens.padding_idx} - {*candidates, None}
    mask = padding_mask(trace, ids)
    starts = (~np.isin(ids, np.array([*pads])) if mask is None else mask).argmax(1)
    heads = (row[start : start + 3].tolist() for row, start in zip(ids, starts, strict=True))
    return [h[0] if len(h) == 3 and h[0] == h[1] != h[2] and h[0] in candidates else -1 for h in heads]
