"""Reads what a call of a model was given, and what it could have been given."""

from __future__ import annotations

import inspect
from typing import Any

from hyperhooks._torch.modules import parts_in
from hyperhooks.capture.graph import GraphBuilder
from hyperhooks.capture.models import transformers_config
from hyperhooks.capture.values import is_dense, read_field
from hyperhooks.events import RootCall
from hyperhooks.events.model import unwrap
from hyperhooks.events.source import source_line
from hyperhooks.names import is_under
from hyperhooks.tensors.nested import flatten, is_given, is_tensor
from hyperhooks.trace import Model, ModelCall


def _signature(module: Any) -> tuple[list[str], bool]:
    """The names that its `forward` takes, and whether it takes other keywords."""
    try:
        taken = inspect.signature(module.forward).parameters.values()
    except (TypeError, ValueError, AttributeError):
        return [], False
    names = [item.name for item in taken if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)]
    return names, any(item.kind is item.VAR_KEYWORD for item in taken)


def _own_arguments(event: RootCall, names: list[str]) -> dict[str, Any]:
    named = {**dict(zip(names, event.args, strict=False)), **event.kwargs}
    batches = [value for value in named.values() if not is_tensor(value)]
    return {**{slot: tensor for batch in batches for slot, tensor in flatten(batch, 32)}, **named}


def read_call(event: RootCall, model: Model, graph: GraphBuilder) -> ModelCall:
    module, part = unwrap(event.module), event.call.name
    call = ModelCall(model, source=source_line(own_code=True))
    call.is_transformers = transformers_config(module) is not None or type(module).__module__.startswith(
        "peft."
    )
    call.accepts, call.takes_keywords = _signature(module)
    # A LightningModule that wraps a model calls it as a part.
    call.whole = call.is_transformers or all(is_under(parameter.name, part) for parameter in model.parameters)
    if not part:
        arguments = event.fields
    elif call.whole:
        arguments = _own_arguments(event, call.accepts)
    else:
        arguments = {f"the input of {part}": tensor for _, tensor in flatten(event.args, 1)}
        arguments = {**event.fields, **arguments}
    if call.takes_keywords and model.model_type:
        call.accepts += _signature(next(filter(transformers_config, parts_in(module)), None))[0]
    for name, value in arguments.items():
        if is_given(value):
            call.fields[name] = read_field(name, value)
            if is_dense(value):
                graph.note_field(value, call.fields[name])
    return call
