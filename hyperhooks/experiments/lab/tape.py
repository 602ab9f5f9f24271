"""A recorded pass: the calls that led to its loss.

A call of a model is one entry, and a replay runs the model's code. Of the loop's own code, the torch calls
are entries. What they take from the batch is kept as constants, on the host.
"""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.nn import Module

from hyperhooks.events.model import unwrap
from hyperhooks.experiments.lab.graph import Op, Value
from hyperhooks.experiments.lab.nested import members
from hyperhooks.experiments.lab.state import State


@dataclass(eq=False)
class Tape:
    loss: Value
    before: State
    """The models as they were when the pass called them."""
    after: State
    place: tuple[Any, ...]
    """The user's lines that led to backward. Passes from one place are of one kind."""
    differentiates: bool
    """The pass itself takes gradients, as for a penalty on them."""
    has_finite_loss: bool
    adds_to_last: bool = True
    """The last pass's gradients were still there, unlike in a line search."""

    @cached_property
    def entries(self) -> list[Op]:
        found: dict[Op, None] = {}
        waiting = [self.loss]
        while waiting:
            value = waiting.pop()
            entry = value.op and (value.op.within or value.op)
            if value.replayed and entry is not None and entry not in found:
                found[entry] = None
                waiting += entry.inputs
        return sorted(found, key=lambda entry: entry.number)

    @cached_property
    def stored(self) -> list[Value]:
        """What the loop uses although a model has only stored it, such as an auxiliary loss."""
        used = [self.loss, *(value for entry in self.entries for value in entry.inputs)]
        inner = ((value, value.op.within) for value in used if value.replayed and value.op)
        return [value for value, entry in inner if entry and value not in entry.outputs.values()]

    @cached_property
    def models(self) -> list[Module]:
        return list(dict.fromkeys(op.function for op in self.entries if isinstance(op.function, Module)))

    @cached_property
    def constants(self) -> list[Value]:
        used = (value for entry in self.entries for value in entry.inputs)
        return list(dict.fromkeys(value for value in used if not (value.replayed or value.is_weight)))

    @cached_property
    def fields(self) -> dict[Value, tuple[Op, str]]:
        """The constants that a model is given, each with that call and its name there."""
        found: dict[Value, tuple[Op, str]] = {}
        for entry in self.entries:
            if isinstance(entry.function, Module) and any(True for _ in entry.function.parameters()):
                for name, value in members(_named_arguments(entry), objects=True):
                    if value in self.constants:
                        found.setdefault(value, (entry, name))
        return found


def argument_names(module: Module) -> list[str]:
    """Those that its `forward` spells out."""
    try:
        parameters = inspect.signature(unwrap(module).forward).parameters.values()
    except (TypeError, ValueError):
        return []
    return [it.name for it in parameters if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]


def _named_arguments(entry: Op) -> dict[str, Any]:
    names = argument_names(entry.function)
    names += [f"args.{index}" for index in range(len(names), len(entry.args))]
    return {**dict(zip(names, entry.args, strict=False)), **entry.kwargs}
