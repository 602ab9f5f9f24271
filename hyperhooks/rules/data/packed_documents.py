from __future__ import annotations

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, found, rule
from hyperhooks.rules.rule import cannot_see
from hyperhooks.trace import Trace
from hyperhooks.trace.ops import Attention
from hyperhooks.trace.tokens import is_positional, looked_up, token_inputs


@rule(
    "packed-documents-leak",
    Severity.ERROR,
    "each document is learnt in the context of unrelated ones, at positions that collide with theirs.",
    check="packed-documents",
    phase="forward",
    needs="nothing",
)
def documents_see_each_other(trace: Trace) -> Verdicts:
    """Error. Positions restart within a row, yet attention lets a later document see an earlier one.
    transformers builds the block-diagonal mask only with `use_cache=False` and no `attention_mask`, so an
    all-ones mask turns it off. In your own model, mask by document.

    Packing with positions that run on is taken as meant. Where the parts may be one example, such as a
    sentence pair or the rows of a grid, it is an info. With a kernel that takes no mask, such as
    FlashAttention, the check is blind.

    Bad:

        loss = llama(ids, position_ids=restarting, attention_mask=torch.ones_like(ids), labels=labels).loss

    Good:

        loss = llama(ids, position_ids=restarting, use_cache=False, labels=labels).loss
    """
    name, documents = _packing(trace)
    if documents is None:
        yield Skip("no positions restart within a row of the audited batches")
        return
    readable = [(op, a) for op in trace.attention_ops if (a := op.attention) and a.visible is not None]
    fitting = [
        (op, a) for op, a in readable if a.length == documents.shape[1] and len(documents) in (1, a.rows)
    ]
    if not fitting:
        yield (
            Blind("attention runs in a kernel whose mask cannot be read")
            if trace.traced and not trace.hidden
            else cannot_see(trace, "the model's attention was not seen on a packed batch")
        )
    for op, attention in [pair for pair in fitting if _leaks(pair[1], documents)][:1]:
        is_sure, has_mask = (
            _are_documents(trace, documents, attention),
            trace.transformers_argument("attention_mask") is not None,
        )
        if not is_sure:
            yield Skip("positions restart, but the parts may belong to one example")
        yield found(
            f"{name} restarts within a row, but in the {op} later documents see earlier ones."
            + "\nWith a 2-D attention_mask, transformers does not look for the documents' bounds." * has_mask,
            "leave attention_mask out of packed batches, and pass use_cache=False."
            if trace.calls[0].is_transformers
            else "give attention a block-diagonal mask, or use a kernel for sequences of varied length.",
            owner=name,
            at=op,
            severity=Severity.ERROR if is_sure else Severity.INFO,
            module=op.site.module,
        )


def _packing(trace: Trace) -> tuple[str, np.ndarray | None]:
    """The field of positions, and each position's document from 1. What does not count up from zero gets 0."""
    matrices = [(item.name, item.matrix) for item in trace.fields] + [
        (t.name, t.ids) for t in looked_up(trace)
    ]
    is_text = token_inputs(trace) or trace.transformers_argument("position_ids") is not None
    for name, positions in matrices if is_text and trace.calls else ():
        if positions is not None and positions.max() > 1 and is_positional(positions):
            starts = np.zeros(positions.shape, dtype=bool)
            starts[:, :-1] = (positions[:, :-1] == 0) & (positions[:, 1:] == 1)
            columns = np.arange(positions.shape[1])
            counts_up = positions == columns - np.maximum.accumulate(np.where(starts, columns, 0), axis=1)
            documents = np.where(counts_up, starts.cumsum(1), 0)
            # Small categories, such as token types, seldom count up for long.
            if (
                documents.max() > 1
                and (counts_up | (positions == 0))[positions != 1].mean() > 0.95
                and positions.max() > 2
            ):
                return name, documents
    return "", None


def _leaks(attention: Attention, documents: np.ndarray) -> bool:
    assert attention.visible is not None
    numbers = np.broadcast_to(documents, (attention.rows, attention.length))[: len(attention.visible)]
    keys, queries = numbers[:, None, :], numbers[:, attention.queries, None]
    return bool((attention.visible & (keys > 0) & (keys < queries)).any())


def _are_documents(trace: Trace, documents: np.ndarray, attention: Attention) -> bool:
    """Positions also restart along the rows of a grid, and between the halves of one example."""
    fields = [item for item in trace.fields if item.values is not None and item.shape == documents.shape]
    if any((item.values[documents == 1] < 0).all() for item in fields):  # type: ignore[index]
        return False
    # Token types, or languages, mark the second half of a pair.
    masks = (item.values for item in trace.fields if item.is_mask and item.values is not None)
    if documents.max() == 2 and any(
        m.shape[1] == documents.shape[1]
        and (m[documents[: len(m)].repeat(len(m) // len(documents) or 1, 0) == 1] == 0).all()
        and m.any()
        for m in masks
    ):
        return False
    lengths = {int(count) for row in documents for count in np.bincount(row)[1:]}
    if len(lengths) > 1 or (trace.calls[0].is_transformers and attention.causal):
        return True
    # Parts of one length are documents if they all begin or end with one token.
    edges = (np.diff(documents, axis=1, prepend=0) > 0, np.diff(documents, axis=1, append=0) != 0)
    texts = [item.values for item in fields if item.values is not None and not is_positional(item.values)]
    return any(len(np.unique(ids[edge])) == 1 for ids in texts for edge in edges)
