from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Verdicts, found, rule
from hyperhooks.trace import Op, Trace


@rule(
    "token-id-out-of-range",
    Severity.ERROR,
    "a CPU raises, a GPU asserts at some later line, and MPS reads memory that is not the table's.",
    check="token-ids",
    phase="forward",
    explains=["token-id-out-of-range"],
)
def id_has_no_row(lookup: Op, trace: Trace) -> Verdicts:
    """Error. An id is negative or not below its embedding's row count, or a label is not below the number of
    classes. The finding names the id, the field and the table. Resize the table, as with
    `resize_token_embeddings`, or mend the tokenizer.

    It is printed before the operator runs in traced passes, and a pass is traced whenever a DataLoader's
    batch brings an id past a table's end. Otherwise it is read from the operator's error, which works only
    on the CPU.

    Bad:

        loss = llama(ids + 1, labels=labels).loss

    Good:

        loss = llama(ids, labels=labels).loss
    """
    assert lookup.lookup is not None
    size, lowest, highest = lookup.lookup.rows, lookup.lookup.lowest, lookup.lookup.highest
    stray = highest if highest >= size > 0 else lowest
    given = lookup.inputs[-1 if lookup.name == "getitem" else 0].producer().given if lookup.inputs else None
    fields = [given, *(() if lookup.targets else (*trace.fields, *trace.batch.fields.values()))]
    name = next(
        (item.name for item in fields if item and item.values is not None and (item.values == stray).any()),
        None,
    )
    # `table[ids]` counts negative ids from the end, which is meant for offsets and a spare last row.
    wraps = (
        lookup.name == "getitem" and -size <= stray < 0 and not (name and (lowest, highest) == (-1, size - 1))
    )
    if 0 <= stray < size or not size or wraps:
        return
    if lookup.targets:
        name, fix = (
            "labels",
            "number the classes from 0, and mark what is ignored with the loss's ignore_index.",
        )
    elif stray < 0:
        fix = "negative ids belong in labels only, so give the inputs a real pad id."
    else:
        fix = "make the table as large as the tokenizer, as with resize_token_embeddings, or mend the ids."
    yield found(
        f"{name or 'The input'} holds id {stray}, but the {lookup} has {size:,} "
        f"{'classes' if lookup.targets else 'rows'}, for ids 0 to {size - 1}.",
        fix,
        owner=name,
        at=lookup,
        id=stray,
        field=name,
        size=size,
        module=lookup.site.module,
    )
