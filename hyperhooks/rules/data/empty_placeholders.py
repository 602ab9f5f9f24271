from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.rules.data.dropped_field import SYMPTOMS
from hyperhooks.trace import Trace
from hyperhooks.trace.tokens import comes_in_runs, token_inputs

_CODE = "batch-field-dropped"
_TRANSFORMERS_ARGUMENTS = {
    "image": ("pixel_values", "images"),
    "video": ("pixel_values_videos",),
    "audio": ("input_features", "input_values", "audio_values"),
}


@rule(_CODE, "error", check="batch-fields", phase="data", explains=[*SYMPTOMS, _CODE], needs="calls")
def nothing_fills_the_placeholders(trace: Trace) -> Verdicts:
    """It is an error if the ids hold image, video or audio placeholders, and nothing takes their place.
    Batches of text alone are no fault.

    Why it matters: the model trains without this input, and the loss still falls.

    Fix: carry the field through the dataset, the collator and every forward on the way.

    Bad:

        loss = llava(captions, labels=caption_labels).loss

    Good:

        loss = llava(captions, pixel_values=images, labels=caption_labels).loss
    """
    inputs, batch = token_inputs(trace), trace.batch
    if not (inputs and trace.calls and all(call.whole for call in trace.calls)):
        yield Skip("the model itself was not given any token ids")
        return
    call, ids = trace.calls[0], inputs[0].ids
    declared = {
        kind: [name for name in names if name in call.accepts]
        for kind, names in _TRANSFORMERS_ARGUMENTS.items()
    }
    given = [
        item for item in trace.fields if item.is_features or any(item.name in d for d in declared.values())
    ]
    if given and (not trace.is_complete or any(item.used or not item.shape for item in given)):
        return
    offered = [item for item in (*batch.example_fields.values(), *batch.fields.values()) if item.is_features]
    held = {token: kind for kind in declared for token in trace.special(kind) if token in ids}
    for token, kind in held.items():
        names = [
            *(item.name for item in given),
            *declared[kind],
            *(i.name for i in offered if i.name in call.accepts),
        ]
        names += [name for name in call.accepts if name not in call.fields and not call.model.model_type]
        name = next(iter(names), "")
        lost = (
            f"The model is given {name}, but its forward never uses that."
            if given
            else batch.where_lost(name)
        )
        if name and (comes_in_runs(ids, token) or ((ids == token).any(1).all() and (lost or len(ids) > 3))):
            message = (
                f"{inputs[0].name} holds {kind} tokens (id {token}), but {name} never takes their place."
            )
            message += f"\n{lost}\nThe model is called from {call.source}."
            yield found(message, owner=name, field=name, source=call.source)
