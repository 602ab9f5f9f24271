from __future__ import annotations

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import NO_TOKEN_LOSS, alignments, label_field
from hyperhooks.trace.tokens import find_padding, padding_mask


@rule(
    "padding-trained-on",
    Severity.WARNING,
    "padding is easy to predict, so the loss looks better than it is and the text gets less of the gradient.",
    check="padding-not-trained-on",
    phase="data",
    needs="nothing",
)
def padding_counts_in_the_loss(trace: Trace) -> Verdicts:
    """Warning. At least 5% of the counted labels of a language loss are padding, so the loss looks better than
    it is. Set those labels to -100, or give the loss an `ignore_index`.

    It is an info if nothing declares the id as padding and no mask hides it. A loss that is multiplied by a
    mask afterwards is no fault.

    Bad:

        loss = llama(ids, attention_mask=mask, labels=ids).loss

    Good:

        loss = llama(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
    """
    if not alignments(trace):
        yield Skip(NO_TOKEN_LOSS)
    for alignment in alignments(trace):
        labels, counted = alignment.labels, alignment.counted
        if (labels[:, -1] < 0).all():  # the gap that the shift left
            labels = np.concatenate([labels[:, :-1], labels[:, -2:-1]], axis=1)
        padding = find_padding(trace, labels, alignment.tokens.padding_idx)
        trained = 0 if padding is None or padding.id < 0 else int((padding.sure & counted).sum())
        if padding is None or trained < max(3, 0.05 * counted.sum()):
            continue
        mask = padding_mask(trace, alignment.ids)
        is_known = padding.declared or (mask is not None and not mask[alignment.ids == padding.id].all())
        if not is_known:
            yield Skip(
                f"id {padding.id} looks like padding and is trained on, but nothing declares it padding"
            )
        yield found(
            f"{trained:,} of the {counted.sum():,} counted labels are padding (id {padding.id}).\n"
            f"They reach {trace.describe_loss(alignment.loss)}.",
            "set the labels to -100 where rows are padded, or set the loss's ignore_index.",
            owner=label_field(trace, alignment.targets),
            severity=Severity.WARNING if is_known else Severity.INFO,
            id=padding.id,
            count=trained,
            source=trace.source_of(alignment.loss),
        )
