from collections.abc import Iterator

from hyperhooks.rules import Blind, Verdicts, found, rule
from hyperhooks.trace import Field, Model, ModelCall, Trace
from hyperhooks.trace.parts import parts_of

SYMPTOMS = ("tower-never-runs", "no-gradient", "zero-gradient")
_JUDGED_ELSEWHERE = ("labels", "shift_labels", "attention_mask", "decoder_attention_mask", "position_ids")
"""Arguments of transformers. A loss may take the labels, and attention shows whether a mask matters."""


@rule(
    "batch-field-dropped",
    "warning",
    check="batch-fields",
    phase="data",
    explains=SYMPTOMS,
    needs="calls",
    confirm=7,
    confirm_at_end=1,
)
def field_never_reaches_the_model(traces: list[Trace]) -> Verdicts:
    """An input is lost on its way into the model. The finding names the field and says where it was lost: in
    the Trainer's `remove_unused_columns`, in the collator, in the call, or inside `forward`.

    It is a warning if the data has a field that `forward` takes, for eight passes it is not given or not
    used, and a part of the model never runs. Otherwise it is an info. Labels that the loss takes outside the
    model are no fault. Loader workers collate out of sight, so with them only lists and `datasets` tables
    show their examples' fields.

    Why it matters: the model trains without this input, and the loss still falls.

    Fix: carry the field through the dataset, the collator and every forward on the way.

    Bad:

        train(fusion, lambda batch: fusion(batch["text"]).square().mean(), DataLoader(examples, 4))

    Good:

        train(fusion, lambda batch: fusion(**batch).square().mean(), DataLoader(examples, 4))
    """
    if not any(call.whole for trace in traces for call in trace.calls):
        yield Blind("the model itself was not called, only its parts or a compiled function")
    for item, call, message in (*_never_given(traces), *_never_used(traces)):
        matters = len(traces) > 1 and not item.is_mask and _has_idle_tower(call.model, item, traces)
        if (matters or item.floating) and not (call.is_transformers and item.name in _JUDGED_ELSEWHERE):
            message += f"\nThe model is called from {call.source}."
            severity = "warning" if matters else "info"
            yield found(message, owner=item.name, severity=severity, field=item.name, source=call.source)


def _never_given(traces: list[Trace]) -> Iterator[tuple[Field, ModelCall, str]]:
    batch, given = traces[-1].batch, [item for trace in traces for item in trace.fields]
    offered = {name: Field(name) for name in batch.removed_columns} | batch.example_fields
    offered |= {name: item for trace in traces for name, item in trace.batch.fields.items()}
    calls = [call for trace in traces for call in trace.calls if call.whole]
    for name in sorted(offered.keys() - {item.name for item in given}):
        item = offered[name]
        takers = [call for call in calls if name in call.accepts]
        takers += [
            call for call in calls if call.takes_keywords and item.is_features and not call.is_transformers
        ]
        # By its shape, it may go to another model.
        if takers and not (
            _may_be_target(item, traces) or any(map(item.is_shaped_like, (g.shape for g in given)))
        ):
            lost = batch.where_lost(name)
            yield item, takers[0], f"The model takes {name}, but got it in none of its first passes.\n{lost}"


def _never_used(traces: list[Trace]) -> Iterator[tuple[Field, ModelCall, str]]:
    calls = [call for trace in traces if trace.is_complete for call in trace.calls[:1] if call.whole]
    for name, item in calls[0].fields.items() if calls else ():
        is_input = item.is_signal or (item.is_features and name in calls[0].accepts)
        is_unused = all(name in call.fields and not call.fields[name].used for call in calls)
        if is_input and is_unused and (item.is_signal or not _may_be_target(item, traces)):
            yield item, calls[0], f"The model is given {name}, but its forward never uses it."


def _may_be_target(item: Field, traces: list[Trace]) -> bool:
    shapes = [shape for trace in traces for call in trace.calls for shape in call.output_shapes]
    shapes += [
        other.shape for t in traces for op in t.loss_ops for other in op.inputs if not other.needs_grad
    ]
    return any(map(item.is_shaped_like, shapes))


def _has_idle_tower(model: Model, item: Field, traces: list[Trace]) -> bool:
    """Whether a named part of the model never ran. A frozen one counts only for images and the like."""
    frozen_too = item.is_signal and any(trace.is_complete for trace in traces)
    idle = {
        p for p in model.parameters if not p.ran and p.first_gradient is None and (p.trainable or frozen_too)
    }
    return any(part.is_tower for part in parts_of(idle, beside=set(model.parameters) - idle))
