"""What a call of a model was given, and what it could have been given."""

from __future__ import annotations

import dis
import inspect
from typing import Any

from hyperhooks._torch.modules import parts_in
from hyperhooks.events import Detail, RootCall
from hyperhooks.events.model import is_under, unwrap
from hyperhooks.events.source import source_line
from hyperhooks.hooks.audit.data.evidence.record import Given
from hyperhooks.hooks.audit.data.evidence.values import grid
from hyperhooks.tensors.nested import flatten, is_tensor


def _parameters(module: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(module.forward).parameters.values())
    except (TypeError, ValueError, AttributeError):
        return []


def names_taken(module: Any) -> list[str]:
    return [
        item.name for item in _parameters(module) if item.kind not in (item.VAR_KEYWORD, item.VAR_POSITIONAL)
    ]


def accepted_by(call: Given) -> list[str]:
    """The names that forward takes. Other keywords it looks up, or hands to the transformers model inside."""
    module = call.root.module if call.module is None else unwrap(call.module)
    keywords = next((item.name for item in _parameters(module) if item.kind is item.VAR_KEYWORD), None)
    if module is None or keywords is None:
        return names_taken(module)
    inner = next((part for part in parts_in(module) if _has_config(part)), None)
    return names_taken(module) + names_taken(inner) + _keys_looked_up(module, keywords)


def _keys_looked_up(module: Any, keywords: str) -> list[str]:
    """The strings that follow `**kwargs` in forward's code, as in `kwargs.get("audio")`."""
    code = getattr(inspect.unwrap(module.forward), "__code__", None)
    if code is None:
        return []
    # From Python 3.13, one instruction may handle two variables.
    loads = (step for step in dis.get_instructions(code) if "LOAD" in step.opname)
    steps = [step.argval[-1] if step.opname.count("FAST") == 2 else step.argval for step in loads]
    after = (steps[index + 1 : index + 3] for index, value in enumerate(steps) if value == keywords)
    keys = (pair[-1] if pair[0] in ("get", "pop") else pair[0] for pair in after if pair)
    return [key for key in keys if isinstance(key, str) and key in code.co_consts]


def _has_config(module: Any) -> bool:
    return hasattr(type(vars(module).get("config")), "model_type")


def is_transformers_model(call: Given) -> bool:
    """Whether the call goes straight to one, or through PEFT."""
    module = call.root.module if call.module is None else unwrap(call.module)
    return module is not None and (_has_config(module) or type(module).__module__.startswith("peft."))


def _own_arguments(event: RootCall) -> dict[str, Any]:
    names = names_taken(unwrap(event.module))
    named = {**dict(zip(names, event.args, strict=False)), **event.kwargs}
    batches = [value for value in named.values() if not is_tensor(value)]
    return {**{slot: tensor for batch in batches for slot, tensor in flatten(batch, 32)}, **named}


def read_call(event: RootCall) -> Given:
    call = event.call
    given = Given(call.root, dict(event.fields), {}, source_line(own_code=True), not call.name, event.module)
    if call.name:
        # A LightningModule that wraps a model calls it as a part.
        holds_all = all(is_under(param.name, call.name) for param in call.root.parameters)
        given.whole = holds_all or is_transformers_model(given)
        first = {f"the input of {call.name}": tensor for _, tensor in flatten(event.args, 1)}
        given.fields = _own_arguments(event) if given.whole else {**given.fields, **first}
    given.grids = {
        name: values for name, value in given.fields.items() if (values := grid(value)) is not None
    }
    given.args = event.args
    given.doubtful, given.watched = call.doubtful, bool(call.detail & Detail.FUNCTIONS)
    return given
