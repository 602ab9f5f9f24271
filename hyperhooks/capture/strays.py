"""Finds modules and parameters that a model uses, but that are missing from its tree."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from hyperhooks._torch.autograd import is_leaf_node, node_inputs, nodes_behind
from hyperhooks._torch.modules import parameters_in, parts_in
from hyperhooks.capture.models import ModelRecords
from hyperhooks.capture.values import checksum
from hyperhooks.events import ModuleCall, Root, RunState
from hyperhooks.events.optimizers import held_ids
from hyperhooks.events.source import source_line
from hyperhooks.objects import attributes, class_attribute, first_items
from hyperhooks.trace.model import Model, Stray

_TORCH_ATTRIBUTES = frozenset(vars(Module()))
_PLAIN = frozenset({type(None), bool, int, float, str})
_MOST_ITEMS = 256


def _members(value: Any, path: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The modules and parameters in a Python container or plain object."""
    kind = type(value)
    if issubclass(kind, (Module, Parameter)):
        yield path, value
    elif kind is Tensor and value.grad_fn is not None:
        # `nn.Parameter(x).to(device)` gives a plain tensor, which a module does not register.
        first = nodes_behind([value.grad_fn], lambda node: len(node_inputs(node)) == 1, most=3)[0]
        if is_leaf_node(first) and isinstance(first.variable, Parameter):
            yield path, first.variable
    elif depth and issubclass(kind, (list, tuple, set, dict)):
        items = first_items(value, _MOST_ITEMS + 1)
        for key, item in items if len(items) <= _MOST_ITEMS else ():
            yield from _members(item, f"{path}[{repr(key) if type(key) in _PLAIN else '?'}]", depth - 1)
    elif depth == 3 and not str(class_attribute(value, "__module__")).startswith(("torch", "transformers.")):
        for key, item in first_items(attributes(value), _MOST_ITEMS):
            yield from _members(item, f"{path}.{key}", 1) if type(item) not in _PLAIN else ()


def _kept_by(root: Root) -> Iterator[tuple[str, Any]]:
    for name, module in root.named_modules():
        own = vars(module)
        for key in sorted(own.keys() - _TORCH_ATTRIBUTES):
            if type(own[key]) not in _PLAIN:
                yield from _members(own[key], f"{name}.{key}".lstrip("."))


class StrayFinder:
    def __init__(self, models: ModelRecords) -> None:
        self._models = models
        self._called: dict[tuple[Root, str], tuple[weakref.ref[Module], Stray]] = {}
        self._is_worth_a_search = True

    def note_call(self, event: ModuleCall) -> None:
        """A module from outside the tree is called. It may be held by a closure, or by nothing."""
        key = event.root, event.name
        if key in self._called or not event.grad_enabled or event.name.count("<") != 1:
            return
        weights = [weight for weight in parameters_in(event.module) if weight.requires_grad]
        if weights and all(weights[0] is not param.tensor for param in event.root.parameters):
            kind, source = type(event.module).__name__, source_line(own_code=True)
            stray = Stray(event.name, kind, source, not event.module.training, checksum(weights[0]), True)
            self._called[key] = weakref.ref(event.module), stray

    def find(self, run: RunState) -> dict[Model, list[Stray]]:
        called, self._called = self._called, {}
        if not (called or self._is_worth_a_search):
            return {}
        found = {}
        for root in [root for root in run.roots if root.module is not None]:
            members = {id(member): (path, member, None) for path, member in reversed(list(_kept_by(root)))}
            strays = []
            for reference, stray in [entry for (owner, _), entry in called.items() if owner is root]:
                if (module := reference()) is None:
                    strays.append(stray)
                else:
                    members.setdefault(id(module), (stray.path, module, stray.source))  # type: ignore[arg-type]
            strays += filter(None, (_if_stray(root, run, *entry) for entry in reversed(members.values())))
            if strays:
                found[self._models.model_of(root)] = strays
        self._is_worth_a_search = bool(found)
        return found


def _if_stray(root: Root, run: RunState, path: str, member: Any, source: str | None) -> Stray | None:
    is_module = isinstance(member, Module)
    if id(member) in root.nodes or (is_module and any(part is root.module for part in parts_in(member))):
        return None
    known = held_ids(run) | {id(param.tensor) for param in root.parameters}
    weights = parameters_in(member) if is_module else [member]
    fed = [
        weight for weight in weights if id(weight) not in known and weight.is_leaf and weight.grad is not None
    ]
    in_eval_mode = is_module and not member.training and getattr(root.module, "training", False)
    return Stray(path, type(member).__name__, source, in_eval_mode, checksum(fed[-1]), False) if fed else None
