from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import ModelCall, Trace
from hyperhooks.trace.tokens import comes_in_runs, token_inputs

_TRANSFORMERS_ARGUMENTS = {
    "image": ("pixel_values", "images"),
    "video": ("pixel_values_videos",),
    "audio": ("input_features", "input_values", "audio_values"),
}


@rule(
    "batch-field-dropped",
    Severity.ERROR,
    "the model trains without this input, and the loss still falls.",
    check="batch-fields",
    phase="data",
    explains=["tower-never-runs", "no-gradient", "zero-gradient", "batch-field-dropped"],
    needs="nothing",
)
def nothing_fills_the_placeholders(trace: Trace) -> Verdicts:
    """It is an error if the ids hold image, video or audio placeholders, and nothing takes their place.
    Batches of text alone are no fault.

    Bad:

        loss = llava(captions, labels=captions.masked_fill(captions == IMAGE, -100)).loss

    Good:

        loss = llava(captions, pixel_values=images, labels=captions.masked_fill(captions == IMAGE, -100)).loss
    """
    inputs, calls = token_inputs(trace), trace.calls
    held = [
        (kind, token)
        for kind in _TRANSFORMERS_ARGUMENTS
        for token in trace.special(kind)
        for t in inputs[:1]
        if (t.ids == token).any()
    ]
    if not (held and calls and all(call.whole for call in calls)):
        yield Skip("the model itself was not given any placeholder tokens")
        return
    call, ids = calls[0], inputs[0].ids
    others = [
        item
        for item in trace.fields
        if item.is_features or item.name in _declared(call, *_TRANSFORMERS_ARGUMENTS)
    ]
    if any(item.used or item.shape is None or trace.hidden or not trace.traced for item in others):
        return
    for kind, token in held:
        offered = {**trace.batch.example_fields, **trace.batch.fields}
        names = [*(item.name for item in others), *_declared(call, kind)]
        names += [name for name, item in offered.items() if item.is_features and name in call.accepts]
        if not names and not call.model.model_type:
            names = [name for name in call.accepts if name not in call.fields][:1]
        lost = (
            f"The model is given {names[0]}, but its forward never uses that."
            if others
            else trace.batch.where_lost(next(iter(names), ""))
        )
        if names and (comes_in_runs(ids, token) or ((ids == token).any(1).all() and (lost or len(ids) > 3))):
            yield found(
                f"{inputs[0].name} holds {kind} tokens (id {token}), but {names[0]} never takes their place.\n"
                + f"{lost}\nThe model is called from {call.source}.".lstrip(),
                f"carry {names[0]} through the dataset, the collator and every forward on the way.",
                owner=names[0],
                field=names[0],
                source=call.source,
            )


def _declared(call: ModelCall, *kinds: str) -> list[str]:
    names = (name for kind in kinds for name in _TRANSFORMERS_ARGUMENTS[kind])
    return [name for name in names if name in call.accepts and call.model.model_type]
