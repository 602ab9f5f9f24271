"""Copies Dynamo's graph into a flat list of steps, up to the first node that must not be run again."""

from __future__ import annotations

import operator
import os
import re
import weakref
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

import hyperhooks
from hyperhooks._torch import dynamo
from hyperhooks._torch.modules import has_parameters
from hyperhooks._torch.operators import COLLECTIVE_NAMESPACES, namespace_of
from hyperhooks.events.operators import Lines
from hyperhooks.events.source import is_library, short_path
from hyperhooks.runtime.compiled.module_calls import Note
from hyperhooks.runtime.compiled.program import (
    CannotRecompute,
    InlinedModule,
    Kind,
    Program,
    Step,
    Value,
    in_order,
    leaves,
    name_of,
    substitute,
)

_FRAME = re.compile(r'^  File "(.+)", line (\d+)', re.MULTILINE)
PLUMBING_FOLDERS = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in (torch, hyperhooks))
_PYTHON = ("_operator", "operator", "math", "builtins")
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def copy_graph(graph_module: Any, notes: list[Note]) -> Program:
    copier, program = _Copier(notes), Program()
    for node in graph_module.graph.find_nodes(op="placeholder"):
        example = dynamo.example_of(node)
        numel = dynamo.usual_numel(example) if isinstance(example, Tensor) else 0
        program.inputs.append(Value(dynamo.is_written(node), numel))
    try:
        program.outputs = copier.copy(graph_module, program.inputs, program.steps)
    except CannotRecompute as reason:
        program.hidden = str(reason)
    program.constants, program.models = copier.constants, copier.models
    last_uses = {}
    for step in in_order(program.steps):
        last_uses.update(dict.fromkeys(leaves((step.args, step.kwargs, step.result), Value), step))
    for value in last_uses.keys() - leaves(program.outputs, Value):
        last_uses[value].frees.append(value)
    return program


class _Copier:
    def __init__(self, notes: list[Note]) -> None:
        self.constants: dict[Value, Any] = {}
        self.models: list[InlinedModule] = []
        self._notes = notes
        self._values: dict[Node, Any] = {}
        self._depth = 0

    def copy(self, graph_module: Any, inputs: list[Any], steps: list[Step]) -> Any:
        """Add the steps of a graph or subgraph, and return its outputs."""
        graph = graph_module.graph
        self._values.update(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        notes = self._notes_by_node(graph)
        self._add_module_calls(notes[None], steps)
        for node in graph.nodes:
            if node.op == "output":
                return self._read(node.args[0])
            if node.op == "get_attr":
                constant = self._values[node] = operator.attrgetter(node.target)(graph_module)
                if isinstance(constant, Tensor):
                    self.constants[self._new_value(node)] = constant
            elif node.op != "placeholder":
                self._add_call(node, steps)
            self._add_module_calls(notes[node], steps)
        return ()

    def _notes_by_node(self, graph: Any) -> defaultdict[Node | None, list[Note]]:
        """Under None are those from before the first call. Dynamo has erased some nodes since."""
        found: defaultdict[Node | None, list[Note]] = defaultdict(list)
        present = set(graph.nodes)
        for note in self._notes:
            node = note.after
            if node is graph:
                found[None].append(note)
            elif getattr(node, "graph", None) is graph:
                while node not in present and node.op != "root":
                    node = node.prev
                found[None if node.op in ("root", "placeholder") else node].append(note)
        return found

    def _new_value(self, node: Node) -> Value:
        value = self._values[node] = Value()
        return value

    def _read(self, nested: Any) -> Any:
        def read(leaf: Any) -> Any:
            if isinstance(leaf, dynamo.Variable):
                return self._values.get(leaf.node)
            return self._values.get(leaf) if isinstance(leaf, Node) else leaf

        return substitute(nested, read)

    def _add_module_calls(self, notes: list[Note], steps: list[Step]) -> None:
        for note in notes:
            if note.module is None:
                steps.append(Step(Kind.LEAVE_MODULE, None, self._read(note.values), {}))
                self._depth -= 1
                continue
            module = InlinedModule(note.source, weakref.ref(note.module), note.grad_enabled)
            args, kwargs = self._read(note.values)
            steps.append(Step(Kind.ENTER_MODULE, module, args, kwargs, lines=_lines(note.frames)))
            if not self._depth and has_parameters(note.module):
                self.models.append(module)
            self._depth += 1

    def _add_call(self, node: Node, steps: list[Step]) -> None:
        target: Any = node.target
        args, kwargs = self._read((node.args, node.kwargs))
        name, namespace, lines = name_of(target), namespace_of(target), _lines_in(node.stack_trace or "")
        if namespace == "higher_order" and name in dynamo.INLINED_BODIES:
            first = len(steps)
            self._values[node] = self.copy(args[0], args[1:], steps)
            for step in steps[first:]:
                step.is_checkpointed = True
            return
        if target is operator.getitem and type(args[0]) is tuple:
            self._values[node] = args[0][args[1]]  # a result of such a body
            return
        if name.startswith(dynamo.CHANGES_NO_VALUE) and (node.op == "call_method" or _is_torchs(target)):
            return
        backward = None
        if namespace == "higher_order" and name == dynamo.AUTOGRAD_FUNCTION:
            kind, target = Kind.AUTOGRAD_FUNCTION, []
            body, given = args[0], args[2:]
            # In torch 2.8 the body takes a context first.
            padding = [None] * (len(body.graph.find_nodes(op="placeholder")) - len(given))
            outputs, kwargs["saved"] = self.copy(body, [*padding, *given], target)
            backward, args = copy_graph(args[1], []), (given, outputs)
        elif name in dynamo.SETS_GRAD_OR_AUTOCAST and _is_torchs(target):
            kind = Kind.SET_STATE
        elif obstacle := _obstacle(node, name, namespace):
            place = f" at {lines.nearest}" if lines.nearest else ""
            raise CannotRecompute(f"compiled code is not seen past {obstacle}{place}")
        elif name == dynamo.DATA_ATTRIBUTE:
            kind, target, args = Kind.CALL, getattr, (*args, "data")
        else:
            kind = (
                Kind.QUIET_CALL if any(map(dynamo.is_number_in_tensor, node.all_input_nodes)) else Kind.CALL
            )
        steps.append(Step(kind, target, args, kwargs, self._new_value(node), lines, dynamo.example_of(node)))
        steps[-1].backward = backward


def _home(target: Any) -> str:
    return str(getattr(getattr(target, "__objclass__", target), "__module__", ""))


def _is_torchs(target: Any) -> bool:
    if (namespace := namespace_of(target)) is not None:
        return namespace in ("aten", "prims", "profiler")
    return _home(target).partition(".")[0] == "torch" and not _home(target).startswith(dynamo.FOREIGN_PARTS)


def _obstacle(node: Node, name: str, namespace: str | None) -> str | None:
    """Only what is known to be plain arithmetic may run again."""
    if namespace in COLLECTIVE_NAMESPACES:
        return f"the collective {name}"
    if namespace == "higher_order":
        return f"the higher-order operator {name}"
    if namespace is not None and not _is_torchs(node.target):
        return f"the custom operator {namespace}::{name}"
    if node.op == "call_method":
        is_plain = isinstance(dynamo.example_of(node.all_input_nodes[0]), (Tensor, *_SYMBOLS))
    elif node.op == "call_function" and _home(node.target) not in _PYTHON:
        has_result = leaves(dynamo.example_of(node), (Tensor, *_SYMBOLS))  # type: ignore[arg-type]
        takes_tensors = any(isinstance(dynamo.example_of(item), Tensor) for item in node.all_input_nodes)
        is_plain = _is_torchs(node.target) and bool(has_result or takes_tensors)
    else:
        is_plain = node.op == "call_function"
    return None if is_plain and name not in dynamo.ACTS_ON_THE_RUN else f"the call of {name}"


@lru_cache(maxsize=4096)
def _lines_in(stack_trace: str) -> Lines:
    return _lines(reversed(_FRAME.findall(stack_trace)))


def _lines(frames: Iterable[tuple[str, int]]) -> Lines:
    frames = [frame for frame in frames if not frame[0].startswith(PLUMBING_FOLDERS)]
    places = [(f"{short_path(filename)}:{line}", is_library(filename)) for filename, line in frames]
    own = next((place for place, in_library in places if not in_library), None)
    return Lines(places[0][0] if places else None, own)
