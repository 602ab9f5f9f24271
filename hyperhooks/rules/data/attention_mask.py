import numpy as np

from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.padding import find_padding
from hyperhooks.trace.tokens import token_inputs

_CODE = "attention-mask-wrong"
SYMPTOMS = (_CODE, "nan-in-forward", "nonfinite-loss", "nonfinite-gradient", "zero-gradient")


@rule(_CODE, "error", check="attention-mask", phase="data", explains=SYMPTOMS, needs="calls")
def mask_disagrees_with_padding(trace: Trace) -> Verdict:
    """Error. The `attention_mask` of a transformers model is all zero or inverted, is on the wrong side, or
    hides a block of the text. transformers keeps what is 1, so the batch alone can show this.

    Why it matters: what the model makes of a text depends on the padding around it, or on none of its words.

    Fix: make it 1 on the text and 0 on the padding.

    Bad:

        loss = llama(ids, attention_mask=1 - mask, labels=labels).loss

    Good:

        loss = llama(ids, attention_mask=mask, labels=labels).loss
    """
    mask, inputs = trace.transformers_argument("attention_mask"), token_inputs(trace)
    unseen = Skip("no attention over padded ids was seen" if inputs else "no token ids were seen")
    if mask is None or not inputs or mask.shape != inputs[0].ids.shape:
        return unseen
    shown, padding = mask != 0, find_padding(trace, inputs[0].ids, inputs[0].padding_idx)
    if not shown.any():
        fault = "is all zero, so it hides every token"
    elif padding is None:
        return unseen
    else:
        hidden, shown_padding = (~padding.runs & ~shown).sum(), (shown & padding.sure).sum()
        share = hidden / (~padding.runs).sum()
        # Tokens that are dropped at random leave gaps. One block is another field, or a wrong length.
        is_one_block = ((np.diff(shown, axis=1, prepend=False) & shown).sum(1) <= 1).all()
        if shown_padding and share >= 0.9:
            fault = f"is inverted: it hides the text and shows the padding (id {padding.id})"
        elif padding.declared and hidden >= 0.5 * shown_padding >= 2:
            fault = f"hides text and shows padding (id {padding.id}), so it does not line up with the ids"
        elif is_one_block and share >= 0.25 and not padding.runs[:, 0].any():
            fault = f"hides {share:.0%} of the text in {inputs[0].name}, as token types or a loss mask would"
        else:
            return unseen if shown_padding else None
    source = trace.calls[0].source
    message = f"attention_mask {fault}.\nThe model is called from {source}."
    return found(message, owner="attention_mask", pad_id=padding and padding.id, source=source)
