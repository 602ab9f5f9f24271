"""A watched model as hooks see it: modules and parameters by the user's own names.

Every reference is weak, so that watching a model never keeps it alive. Parameters are found through
their modules, since a weak reference to a tensor makes `torch.utils.swap_tensors` raise.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, repeat
from operator import attrgetter, getitem, is_not, methodcaller
from typing import TYPE_CHECKING, Any

from hyperhooks._torch.lookup import read_all
from hyperhooks._torch.modules import (
    WRAPPED_CHILD,
    child_table,
    compiled_call,
    is_compiled_function,
    parameter_table,
)
from hyperhooks.events.keepers import KEEPERS
from hyperhooks.events.optimizers import gradient_of, own_gradients
from hyperhooks.names import is_under, top_part, trunk_of

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

_WRAPPED_CHILD = {
    **WRAPPED_CHILD,
    "DeepSpeedEngine": "module",
    "Float16Module": "module",
    "_FabricModule": "_forward_module",
}
_OWNER, _KEY, _MODULE = map(attrgetter, ("owner", "key", "module"))
_FOLLOW: Callable[[Any], Any] = weakref.ref.__call__
_VALUES = methodcaller("values")


def wrapped_child(module: Module) -> Module | None:
    """The module inside a DDP, FSDP, compile or checkpoint wrapper; None for any other module."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPED_CHILD:
            key, children = _WRAPPED_CHILD[kind.__name__], child_table(module)
            return children[key] if key in children else None  # noqa: SIM401
    return None


def unwrap(module: Module) -> Module:
    while (inner := wrapped_child(module)) is not None:
        module = inner
    return module


def has_no_graph(module: Module) -> bool:
    """Whether what runs inside this module is hidden, and cannot be recomputed either."""
    return any(kind.__name__ == "ScriptModule" for kind in type(module).__mro__)


def is_compiled(module: Module) -> bool:
    """Whether what runs inside this module is hidden in a graph."""
    if has_no_graph(module) or any(kind.__name__ == "OptimizedModule" for kind in type(module).__mro__):
        return True
    return is_compiled_function(module.forward) or compiled_call(module) is not None


@dataclass(eq=False, slots=True)
class Param:
    root: Root
    name: str
    names: list[str]
    """All its names: a tied parameter has several."""
    owner: weakref.ref[Module]
    key: str

    @property
    def tensor(self) -> Tensor | None:
        try:
            return None if (owner := self.owner()) is None else parameter_table(owner)[self.key]
        except KeyError:
            return None

    @property
    def trainable(self) -> bool:
        tensor = self.tensor
        return tensor is not None and tensor.requires_grad

    @property
    def gradient(self) -> Tensor | None:
        """`main_grad` if there is one, else `grad`. Under ZeRO, this rank's piece, at `FinalGradients`."""
        tensor = self.tensor
        return None if tensor is None or self.root.hidden_gradients else gradient_of(tensor)

    @property
    def part(self) -> str:
        return self.root.part_of(self.name)


def tensors_of(parameters: Sequence[Param]) -> list[Tensor | None]:
    """The `tensor` of each, with no call for each."""
    try:
        tables = read_all(parameter_table, list(map(_FOLLOW, map(_OWNER, parameters))))
        return list(map(getitem, tables, map(_KEY, parameters)))
    except (AttributeError, KeyError):  # a module is gone, or has lost a parameter
        return [param.tensor for param in parameters]


def gradients_of(parameters: Sequence[Param]) -> tuple[list[Param], list[Tensor]]:
    """The parameters that have a gradient, and these gradients."""
    gradients: Any = (
        [param.gradient for param in parameters] if KEEPERS else own_gradients(tensors_of(parameters))
    )
    are_there = list(map(is_not, gradients, repeat(None)))
    return list(compress(parameters, are_there)), list(compress(gradients, are_there))


@dataclass(eq=False, slots=True)
class Node:
    """A module's place in a model."""

    root: Root
    name: str
    module: weakref.ref[Module]
    wrapper: bool
    compiled: bool


class Root:
    """One model."""

    def __init__(self, module: Module, taken_names: Counter[str]) -> None:
        self._module = weakref.ref(module)
        self._taken_names = taken_names
        self.kind = type(module).__name__
        self.wrappers: set[str] = set()
        """The classes of the wrappers that it was called through."""
        self.trained = False
        """Whether a gradient has reached it."""
        self.was_called = self.has_company = False
        """The second says that it has shared a step with another model, or taken turns with one."""
        self.hidden_gradients: str | None = None
        """Why its gradients cannot be read, if they cannot."""
        self.parameters: list[Param] = []
        self.nodes: dict[int, Node] = {}
        self.compiled: set[str] = set()
        """The modules whose insides can only be recomputed. The empty name stands for the whole model."""
        self._outline: list[int] = []
        self.trunk = ""
        """A shell that all parameters lie under, with its final dot."""
        self.refresh()

    @cached_property
    def name(self) -> str:
        """Its class, with `#2` and so on for more of a class. Given on first use, so copies take none."""
        self._taken_names[self.kind] += 1
        count = self._taken_names[self.kind]
        return self.kind if count == 1 else f"{self.kind}#{count}"

    @property
    def has_name(self) -> bool:
        return "name" in vars(self)

    @property
    def module(self) -> Module | None:
        return self._module()

    def named_modules(self) -> Iterator[tuple[str, Module]]:
        """In the model's order, without wrappers."""
        for node in self.nodes.values():
            if not node.wrapper and (module := node.module()) is not None:
                yield node.name, module

    def hides(self, name: str) -> bool:
        """Whether calls of this module cannot be seen, since it is inside a compiled region."""
        return any(name != region and is_under(name, region) for region in self.compiled)

    def part_of(self, name: str) -> str:
        return top_part(name, self.trunk)

    def refresh(self) -> bool:
        """Follow modules and parameters that were added or replaced. True if there were any."""
        module = self.module
        if module is None or (self.nodes and self._outline == self._read_outline()):
            return False
        known = {(param.name, id(param.owner())): param for param in self.parameters}
        self.nodes = {}
        found: dict[int, Param] = {}
        self._walk(module, "", found, ())
        self.parameters = []
        for param in found.values():
            # Hooks key their state on these objects, so an unchanged parameter keeps its own.
            kept = known.get((param.name, id(param.owner())), param)
            kept.names = param.names
            self.parameters.append(kept)
        self.compiled.update(node.name for node in self.nodes.values() if node.compiled)
        self.trunk = trunk_of([param.name for param in self.parameters])
        self._outline = self._read_outline()
        return True

    def _walk(self, module: Module, name: str, found: dict[int, Param], above: tuple[int, ...]) -> None:
        if id(module) in above:
            return
        inner = wrapped_child(module)
        reference = weakref.ref(module)
        self.nodes.setdefault(id(module), Node(self, name, reference, inner is not None, is_compiled(module)))
        prefix = f"{name}." if name else ""
        for key, tensor in parameter_table(module).items():
            if tensor is not None:
                param = found.setdefault(id(tensor), Param(self, prefix + key, [], reference, key))
                param.names.append(prefix + key)
        for key, child in child_table(module).items():
            if child is not None:
                self._walk(child, name if child is inner else prefix + key, found, (*above, id(module)))

    def _read_outline(self) -> list[int]:
        modules = [module for module in map(_FOLLOW, map(_MODULE, self.nodes.values())) if module is not None]
        # A scripted module has a stand-in for its table of children.
        children = [table for table in read_all(child_table, modules) if isinstance(table, dict)]
        members = chain.from_iterable(map(_VALUES, chain(read_all(parameter_table, modules), children)))
        return list(map(id, chain(members, read_all(compiled_call, modules))))
