from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Verdicts, Wait, found, rule
from hyperhooks.rules.schedule import FIRST_PASSES
from hyperhooks.trace import Field, Model, Trace
from hyperhooks.trace.parts import parts_of

_JUDGED_ELSEWHERE = ("labels", "shift_labels", "attention_mask", "decoder_attention_mask", "position_ids")
"""Arguments of transformers. A loss may take labels outside the model, and attention shows if a mask matters."""


@rule(
    "batch-field-dropped",
    Severity.WARNING,
    "the model trains without this input, and the loss still falls.",
    check="batch-fields",
    phase="data",
    explains=["tower-never-runs", "no-gradient", "zero-gradient"],
    needs="nothing",
)
def field_never_reaches_the_model(traces: list[Trace], final: bool) -> Verdicts:
    """An input is lost on its way into the model. The finding names the field and says where it was lost: in
    the Trainer's `remove_unused_columns`, in the collator, in the call, or inside `forward`.

    It is a warning if the data has a field that `forward` takes, for eight passes it is not given or not
    used, and a part of the model never runs. Otherwise it is an info. Labels that the loss takes outside the
    model are no fault. Loader workers collate out of sight, so with them only lists and `datasets` tables
    show their examples' fields.

    Bad:

        train(fusion, lambda batch: fusion(batch["text"]).square().mean(), DataLoader(examples, 4))

    Good:

        train(fusion, lambda batch: fusion(**batch).square().mean(), DataLoader(examples, 4))
    """
    calls = [call for trace in traces for call in trace.calls if call.whole]
    if not calls:
        yield Blind("the model itself was not called, only its parts or a compiled function")
        return
    batch, lost = traces[-1].batch, []
    received = {item.name for trace in traces for item in trace.fields}
    offered = {name: Field(name) for name in batch.removed_columns} | batch.example_fields
    offered |= {name: item for trace in traces for name, item in trace.batch.fields.items()}
    for name, item in sorted(offered.items()):
        takers = (
            c
            for c in calls
            if name in c.accepts or (c.takes_keywords and item.is_features and not c.is_transformers)
        )
        if name not in received and (call := next(takers, None)) and not _serves_elsewhere(item, traces):
            lost.append(
                (
                    item,
                    call,
                    f"The model takes {name}, but got it in none of its first passes.\n{batch.where_lost(name)}",
                )
            )
    firsts = [
        trace.calls[0]
        for trace in traces
        if trace.traced and not trace.hidden and trace.calls and trace.calls[0].whole
    ]
    for name, item in firsts[0].fields.items() if firsts else ():
        if item.is_features and all(name in call.fields and not call.fields[name].used for call in firsts):
            if (name in firsts[0].accepts or item.is_signal) and not _serves_elsewhere(
                item, traces, given=True
            ):
                lost.append((item, firsts[0], f"The model is given {name}, but its forward never uses it."))
    for item, call, message in lost:
        matters = len(traces) > 1 and _has_idle_part(call.model, item, traces) and not item.is_mask
        if (call.is_transformers and item.name in _JUDGED_ELSEWHERE) or not (matters or item.floating):
            continue
        if len(traces) < FIRST_PASSES and not final:
            if matters or len(traces) == 1:
                yield Wait("the run was too short to tell whether a field is left out of every call")
                continue
        yield found(
            f"{message.strip()}\nThe model is called from {call.source}.",
            f"carry {item.name} through the dataset, the collator and every forward on the way.",
            owner=item.name,
            severity=Severity.WARNING if matters else Severity.INFO,
            confirm=1 if matters or final else FIRST_PASSES - 1,
            confirm_at_end=1,
            field=item.name,
            source=call.source,
        )


def _serves_elsewhere(item: Field, traces: list[Trace], given: bool = False) -> bool:
    """By its shape, it may go to another model, or be the target that the output is compared with."""
    if item.shape is None:
        return False
    shapes = [shape for trace in traces for call in trace.calls for shape in call.output_shapes]
    shapes += [other.shape for trace in traces for other in trace.fields if other.shape and not given]
    shapes += [
        other.shape
        for trace in traces
        for op in trace.loss_ops
        for other in op.inputs
        if not other.needs_grad
    ]
    return any(shape and shape[1:] == item.shape[1:] for shape in shapes) and not (given and item.is_signal)


def _has_idle_part(model: Model, item: Field, traces: list[Trace]) -> bool:
    """Whether a tower never ran. A pooler that runs and feeds no loss is none, and nor is a spare expert."""
    frozen_count = item.is_signal and any(trace.traced and not trace.hidden for trace in traces)
    idle = [
        p
        for p in model.parameters
        if not p.ran and p.first_gradient is None and (p.trainable or frozen_count)
    ]
    return any(part.is_tower for part in parts_of(idle, beside=set(model.parameters) - set(idle)))
