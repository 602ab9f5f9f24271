import numpy as np

from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import NO_TOKEN_LOSS, about_labels, alignments
from hyperhooks.trace.padding import find_padding, padding_mask


@rule("padding-trained-on", "warning", check="padding-not-trained-on", phase="data", needs="calls")
def padding_counts_in_the_loss(trace: Trace) -> Verdicts:
    """Warning. At least 5% of the counted labels of a language loss are padding. It is an info if nothing
    declares the id as padding and no mask hides it. A loss that is multiplied by a mask afterwards is no
    fault.

    Why it matters: padding is easy to predict, so the loss looks better than it is and the text gets less of
    the gradient.

    Fix: set the labels to -100 where rows are padded, or set the loss's ignore_index.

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
        count = int((padding.sure & counted).sum()) if padding and padding.id >= 0 else 0
        if padding and count >= max(3, 0.05 * counted.sum()):
            mask = padding_mask(trace, alignment.ids)
            sure = padding.declared or (mask is not None and not mask[alignment.ids == padding.id].all())
            message = f"{count:,} of the {counted.sum():,} counted labels are padding (id {padding.id})."
            yield found(**about_labels(trace, alignment.loss, message), sure=sure, id=padding.id, count=count)
