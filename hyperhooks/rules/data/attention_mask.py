from __future__ import annotations

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.tokens import Padding, find_padding, token_inputs


@rule(
    "attention-mask-wrong",
    Severity.ERROR,
    "what the model makes of a text depends on the padding around it, or on none of its words.",
    check="attention-mask",
    phase="data",
    explains=[
        "attention-mask-wrong",
        "nan-in-forward",
        "nonfinite-loss",
        "nonfinite-gradient",
        "zero-gradient",
    ],
    needs="nothing",
)
def mask_disagrees_with_padding(trace: Trace) -> Verdicts:
    """Error. The `attention_mask` of a transformers model is all zero or inverted, is on the wrong side, or
    hides a block of the text. transformers keeps what is 1, so the batch alone can show this.

    Bad:

        loss = llama(ids, attention_mask=1 - mask, labels=labels).loss

    Good:

        loss = llama(ids, attention_mask=mask, labels=labels).loss
    """
    mask, inputs = trace.transformers_argument("attention_mask"), token_inputs(trace)
    if mask is None or not inputs or mask.shape != inputs[0].ids.shape:
        yield Skip("no attention over padded ids was seen" if inputs else "no token ids were seen")
        return
    padding, source = find_padding(trace, inputs[0].ids, inputs[0].padding_idx), trace.calls[0].source
    if fault := _fault(mask != 0, padding, inputs[0].name):
        yield found(
            f"attention_mask {fault}.\nThe model is called from {source}.",
            "make it 1 on the text and 0 on the padding.",
            owner="attention_mask",
            pad_id=padding and padding.id,
            source=source,
        )
    elif padding is None or mask[padding.sure].any():
        yield Skip("no attention over padded ids was seen")


def _fault(shown: np.ndarray, padding: Padding | None, ids_name: str) -> str | None:
    if not shown.any():
        return "is all zero, so it hides every token"
    if padding is None:
        return None
    text = ~padding.runs
    hidden, shown_padding = (text & ~shown).sum(), (shown & padding.sure).sum()
    if shown_padding and hidden >= 0.9 * text.sum():
        return f"is inverted: it hides the text and shows the padding (id {padding.id})"
    if padding.declared and hidden >= 0.5 * shown_padding >= 2:
        return f"hides text and shows padding (id {padding.id}), so it does not line up with {ids_name}"
    # Tokens that are dropped at random leave gaps. One block is another field, or a wrong length.
    one_block = ((np.diff(shown, axis=1, prepend=False) & shown).sum(1) <= 1).all()
    if one_block and hidden >= 0.25 * text.sum() and not padding.runs[:, 0].any():
        return (
            f"hides {hidden / text.sum():.0%} of the text in {ids_name}, as token types or a loss mask would"
        )
    return None
