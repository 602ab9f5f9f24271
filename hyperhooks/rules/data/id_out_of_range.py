from hyperhooks.rules import Verdict, found, rule
from hyperhooks.trace import Op, Trace


@rule("token-id-out-of-range", "error", check="token-ids", explains=["token-id-out-of-range"])
def id_has_no_row(lookup: Op, trace: Trace) -> Verdict:
    """Error. An id is negative or not below its embedding's row count, or a label is not below the number of
    classes. The finding names the id, the field and the table.

    It is printed before the operator runs in traced passes, and a pass is traced whenever a DataLoader's
    batch brings an id past a table's end. Otherwise it is read from the operator's error, which works only
    on the CPU.

    Why it matters: a CPU raises, a GPU asserts at some later line, and MPS reads memory that is not the
    table's.

    Fix: make the table as large as the tokenizer, as with resize_token_embeddings, or mend the ids.

    Bad:

        loss = llama(ids + 1, labels=labels).loss

    Good:

        loss = llama(ids, labels=labels).loss
    """
    assert lookup.lookup is not None
    size, lowest, highest = lookup.lookup.rows, lookup.lookup.lowest, lookup.lookup.highest
    if not size or 0 <= lowest <= highest < size:
        return None
    stray, what, fix = highest if highest >= size else lowest, "rows", ""
    fields = [*(op.producer().given for op in lookup.inputs), *trace.fields, *trace.batch.fields.values()]
    name = next((item.name for item in fields if item and stray in item.values), None)
    # `table[ids]` counts negative ids from the end, which is meant for offsets and a spare last row.
    if lookup.name == "getitem" and -size <= stray < 0 and not (name and (lowest, highest) == (-1, size - 1)):
        return None
    if lookup.targets:
        name, what = "labels", "classes"
        fix = "number the classes from 0, and mark what is ignored with the loss's ignore_index."
    elif stray < 0:
        fix = "negative ids belong in labels only, so give the inputs a real pad id."
    message = f"{name or 'The input'} holds id {stray}, but the {lookup} has {size:,} {what}, "
    message += f"for ids 0 to {size - 1}."
    return found(message, fix, at=lookup, owner=name, id=stray, field=name, size=size)
