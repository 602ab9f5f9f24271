from collections import Counter

import numpy as np

from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.endings import next_token_loss, row_endings
from hyperhooks.trace.labels import about_labels

_ENOUGH_ROWS, _FEWEST_ROWS = 16, 4


@rule("eos-never-trained", "warning", check="eos-trained", phase="data", needs="calls")
def end_of_text_is_no_target(traces: list[Trace], final: bool) -> Verdict:
    """Warning. The rows end with the end-of-text token, but it is never a counted target. Usually the token
    is also the pad token, and labels are masked by that id. Sharing the id is no fault in itself. If the rows
    may hold the token only as padding, it is an info: then add it to the end of each text.

    Why it matters: the model never learns to stop, and generates until it hits the length limit.

    Fix: use a pad token of its own, or mask labels by attention_mask and not by the pad id.

    Bad:

        ids = ids.masked_fill(ids == PAD, EOS)
        loss = llama(ids, attention_mask=mask, labels=ids.masked_fill(ids == EOS, -100)).loss

    Good:

        ids = ids.masked_fill(ids == PAD, EOS)
        loss = llama(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss
    """
    losses = {trace: alignment for trace in traces if (alignment := next_token_loss(trace))}
    if not losses:
        return Skip("no loss on the next token was seen")
    trace, first = next(iter(losses.items()))
    declared, counted = trace.special("eos"), np.concatenate([a.labels[a.counted] for a in losses.values()])
    if any(token in counted for token in declared):
        return None
    batches = list(filter(None, map(row_endings, losses)))
    endings = [ending for batch in batches for ending in batch]
    tally = Counter(e.token for e in endings if e.token is not None and (e.token in declared or not declared))
    token, count = tally.most_common(1)[0] if tally else (None, 0)
    too_few = "too few end-of-text tokens were seen" if declared else "no end-of-text id is declared"
    if token is None or token in counted or (final and count < _FEWEST_ROWS):
        return Skip(too_few)
    if not final and (len(batches) < 3 or len(endings) < _ENOUGH_ROWS or count < _FEWEST_ROWS):
        return Wait(too_few)
    pads = token in (*trace.special("pad"), first.tokens.padding_idx, first.targets.ignore_index)
    pads |= any(ending.repeated for ending in endings)
    # Where nearly all rows end on one counted token, that token is the stop that the model learns.
    has_own_stop = max(Counter(e.last_counted for e in endings).values()) >= 0.9 * len(endings)
    is_needed = (not has_own_stop and max(e.counted for e in endings) > 2) or (pads and declared)
    # Do the documents end with the token, or are they merely padded with it? A batch is padded to its longest
    # row, so that row's token is no padding.
    shown = [e.shown for e in endings if e.token == token and e.shown is not None]
    is_tight = all(min(ending.positions_left for ending in batch) == 1 for batch in batches)
    widths_vary = len({alignment.ids.shape[1] for alignment in losses.values()}) > 1
    is_text = declared and (sum(shown) >= _FEWEST_ROWS or not pads)
    if count == len(endings):
        is_text = is_text or (is_tight and widths_vary) or (declared and (is_tight or not shown))
    lines = [
        f"The end-of-text token, id {token}, is never a target: {count} rows' labels stop just before it."
    ]
    if pads:
        lines.append("It is also the pad id, so masking the padding masks it too.")
    if not (sure := bool(is_text and is_needed)):
        lines.append("The rows may hold it only as padding, or the model may not need it.")
    if not (sure or declared):
        return Skip(f"id {token} is never a target, but it may be padding, or not needed to stop")
    return found(**about_labels(trace, first.loss, "\n".join(lines)), sure=sure, id=token, rows=count)
