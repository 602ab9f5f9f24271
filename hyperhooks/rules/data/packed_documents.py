import numpy as np

from hyperhooks.rules import Blind, Skip, Verdict, cannot_see, found, rule
from hyperhooks.trace import Attention, Trace
from hyperhooks.trace.tokens import is_positional, looked_up, token_inputs


@rule("packed-documents-leak", "error", check="packed-documents", needs="calls")
def documents_see_each_other(trace: Trace) -> Verdict:
    """Error. Positions restart within a row, yet attention lets a later document see an earlier one. Packing
    with positions that run on is taken as meant. Where the parts may be one example, such as a sentence pair
    or the rows of a grid, it is an info. With a kernel that takes no mask, such as FlashAttention, the check
    is blind.

    Why it matters: each document is learnt in the context of unrelated ones, at positions that collide with
    theirs.

    Fix: give attention a block-diagonal mask, or use a kernel for sequences of varied length. transformers
    builds that mask only with use_cache=False and no attention_mask, not even one of all ones.

    Bad:

        loss = llama(ids, position_ids=restarting, attention_mask=torch.ones_like(ids), labels=labels).loss

    Good:

        loss = llama(ids, position_ids=restarting, use_cache=False, labels=labels).loss
    """
    matrices = [(item.name, item.matrix) for item in trace.fields] + [
        (t.name, t.ids) for t in looked_up(trace)
    ]
    has_text = trace.calls and (token_inputs(trace) or trace.calls[0].is_transformers)
    packed = ((name, _documents(ids)) for name, ids in matrices if has_text and ids is not None)
    name, documents = next((pair for pair in packed if pair[1].max() > 1), ("", None))
    if documents is None:
        return Skip("no positions restart within a row of the audited batches")
    fitting = [
        (op, a)
        for op, a in trace.attentions
        if a.visible.size and documents.shape in (a.shape, (1, a.length))
    ]
    if not fitting and trace.is_complete:
        return Blind("attention runs in a kernel whose mask cannot be read")
    for op, attention in fitting:
        numbers = np.broadcast_to(documents, attention.shape)[: len(attention.visible)]
        keys, queries = numbers[:, None, :], numbers[:, attention.queries, None]
        if (attention.visible & (keys > 0) & (keys < queries)).any():
            message = f"{name} restarts within a row, but in the {op} later documents see earlier ones."
            return found(message, at=op, owner=name, sure=_are_documents(trace, documents, attention))
    return None if fitting else cannot_see(trace, "the model's attention was not seen on a packed batch")


def _documents(positions: np.ndarray) -> np.ndarray:
    """Numbers each position's document from 1. What does not count up from zero gets 0."""
    # Small categories, such as token types, count up only by chance.
    if positions.max() < 3 or not is_positional(positions):
        return np.zeros(1)
    starts = np.zeros(positions.shape, dtype=bool)
    starts[:, :-1] = (positions[:, :-1] == 0) & (positions[:, 1:] == 1)
    columns = np.arange(positions.shape[1])
    counts_up = positions == columns - np.maximum.accumulate(np.where(starts, columns, 0), axis=1)
    return np.where(counts_up, starts.cumsum(1), 0) if counts_up[positions > 1].mean() > 0.95 else np.zeros(1)


def _are_documents(trace: Trace, documents: np.ndarray, attention: Attention) -> bool:
    """Positions also restart along the rows of a grid, and between the halves of one example."""
    fields = [
        item.values for item in trace.fields if item.matrix is not None and item.shape == documents.shape
    ]
    # Labels that leave the first part out, or token types that mark the second, show a pair.
    for values in fields:
        first, second = values[documents == 1], values[documents == 2]
        if (first < 0).all() or (documents.max() == 2 and not first.any() and (second == 1).all()):
            return False
    lengths = {int(count) for row in documents for count in np.bincount(row)[1:]}
    if len(lengths) > 1 or (trace.calls[0].is_transformers and attention.causal):
        return True
    # Parts of one length are documents if they all begin or end with one token.
    edges = (np.diff(documents, axis=1, prepend=0) > 0, np.diff(documents, axis=1, append=0) != 0)
    return any(len(np.unique(ids[edge])) == 1 for ids in fields if not is_positional(ids) for edge in edges)
