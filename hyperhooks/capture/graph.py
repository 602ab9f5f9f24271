"""Builds the dataflow graph of a `Trace` from the torch functions that a pass calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hyperhooks._torch.autograd import Node, is_leaf_node, next_node_number, node_inputs, nodes_behind
from hyperhooks._torch.modules import buffer_table, child_table, parameter_table, parameters_in
from hyperhooks._torch.tensors import base_of
from hyperhooks.capture.facts import FactReader
from hyperhooks.capture.functions import LEAVES_TORCH, name_of, why_grad_is_off
from hyperhooks.capture.loss_weights import LossWeights
from hyperhooks.capture.models import ModelRecords
from hyperhooks.capture.nodes import NodeIndex, op_of_node
from hyperhooks.capture.values import shape_of
from hyperhooks.events import FunctionCall, Root
from hyperhooks.events.compiled import CompiledCall, Recomputation
from hyperhooks.events.model import is_compiled
from hyperhooks.events.operators import calling_lines
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.origins import ByTensor
from hyperhooks.trace import Field, Op, Site, Trace
from hyperhooks.trace.ops import OPAQUE, READS_ONLY_FIRST, RESHAPES

COMPILED = "compiled code was not recomputed in this pass"
_BETWEEN_GRAPHS = "Dynamo runs some code eagerly between its graphs, where it cannot be traced"
_MOST_OPS, _MOST_UNTRACED_NODES = 50_000, 150
_SETTINGS = frozenset({bool, int, float, str, type(None)})


class GraphBuilder:
    def __init__(
        self, trace: Trace, models: ModelRecords, on_lookup: Callable[[Op], None] | None = None
    ) -> None:
        self.trace = trace
        self.unexplained: list[Op] = []
        """What a float of unknown origin is taken to come from, when it is given to a model."""
        self._models, self._on_lookup = models, on_lookup
        self._ops: ByTensor[Op] = ByTensor()
        self._parameter_ops: dict[int, Op] = {}
        self._numbers: dict[float, Op] = {}
        self._unused_fields: dict[Op, list[Field]] = {}
        self._nodes = [NodeIndex()]
        """The last is the running thread's. Each thread numbers its autograd nodes by itself."""
        self._running: tuple[FunctionCall, Op, int] | None = None
        self._module: Module | None = None
        self.loss_weights, self.facts = LossWeights(), FactReader()

    def note_field(self, tensor: Tensor, field: Field) -> None:
        op = self.op_of(tensor)
        if op.name == "constant":
            op.name, op.inputs = "input", self.unexplained * field.floating
            self._ops.set(tensor, op)
        op.given = op.given or field
        self._unused_fields.setdefault(op, []).append(field)

    def note_known(self, tensor: Tensor) -> None:
        """Marks a tensor as an input, since it existed before any traced code ran."""
        if self._ops.get(tensor) is None and tensor.grad_fn is None:
            self._add(Op("input", needs_grad=False), tensor)

    def op_of(self, tensor: Tensor) -> Op:
        op = self._ops.get(tensor) or self._parameter_ops.get(id(tensor))
        if op is not None and (op.needs_grad or tensor.grad_fn is None):
            return op
        if tensor.grad_fn is not None:
            return self._from_autograd(tensor, op)
        if (base := base_of(tensor)) is not None and (op := self._ops.get(base)) is not None:
            return self._add(Op("view", [op], needs_grad=False), tensor)
        return self._leaf(tensor)

    def _leaf(self, tensor: Tensor) -> Op:
        op = Op("constant", [], shape_of(tensor), tensor.requires_grad, floating=tensor.is_floating_point())
        op.parameter = self._models.parameter_with(tensor, self._module)
        if op.parameter is not None or issubclass(type(tensor), torch.nn.Parameter):
            op.name = "parameter"
        if op.parameter is not None and type(tensor) is torch.nn.Parameter:
            self._parameter_ops[id(tensor)] = op
        self.trace.ops.append(op)
        return op

    def _add(self, op: Op, tensor: Tensor) -> Op:
        op.shape, op.floating = shape_of(tensor), tensor.is_floating_point()
        if not issubclass(type(tensor), torch.nn.Parameter):
            self._ops.set(tensor, op)
        self.trace.ops.append(op)
        return op

    def traced_op(self, node: Node) -> Op | None:
        if is_leaf_node(node):
            return self._parameter_ops.get(id(node.variable))
        return self._nodes[-1].get(node)

    def _from_autograd(self, tensor: Tensor, inside: Op | None) -> Op:
        """`inside` made the tensor within an `autograd.Function`, which has given it a gradient since."""
        if inside is not None and inside.grad_off == "reentrant checkpointing":
            self._restore_gradients(inside)
            return inside
        made: dict[Node, Op] = {}
        for node in nodes_behind(
            [tensor.grad_fn], lambda node: self.traced_op(node) is None, _MOST_UNTRACED_NODES
        ):
            if (op := self.traced_op(node)) is None and is_leaf_node(node):
                op = self._leaf(node.variable)
            elif op is None:
                op = op_of_node(node, [made[n] for n in node_inputs(node) if n in made])
                self._nodes[-1].add(node, op)
                self.trace.ops.append(op)
                self.loss_weights.follow(op, node)
                if op.name == OPAQUE:
                    self.trace.hidden = self.trace.hidden or COMPILED
                elif self.trace.recomputed and op.name not in (*RESHAPES, "function"):
                    self.trace.hidden = self.trace.hidden or _BETWEEN_GRAPHS
            made[node] = op
        op = made[tensor.grad_fn]
        if op.name in ("function", OPAQUE):  # it may have several results
            return self._add(Op("alias", [op, *filter(None, [inside])], traced=False), tensor)
        self._ops.set(tensor, op)
        return op

    def _restore_gradients(self, result: Op) -> None:
        """Marks checkpointed ops as having gradients, since backward will run them again with grad on."""
        waiting = [result]
        while waiting:
            op = waiting.pop()
            if op.grad_off == "reentrant checkpointing":
                op.grad_off, op.needs_grad = None, op.floating and op.name not in ("detach", "data")
                waiting += op.inputs

    def site_of(self, root: Root | None, module: str | None) -> Site:
        return Site(self._models.model_of(root) if root else None, module, *calling_lines())

    def enter_module(self, module: Module | None) -> None:
        self._module = module

    def begin(self, call: FunctionCall) -> None:
        self._running = None
        if len(self.trace.ops) > _MOST_OPS:
            self.trace.hidden = self.trace.hidden or f"the pass has more than {_MOST_OPS:,} operators"
            return
        op = Op(name_of(call.function), site=self.site_of(call.root, call.name))
        self._read_arguments(op, call.args, call.kwargs)
        op.grad_off = None if call.grad_enabled else why_grad_is_off()
        self.facts.before(op, call.args, call.kwargs)
        if op.lookup is not None and self._on_lookup is not None:
            self._on_lookup(op)
        self._running = call, op, next_node_number()

    def _read_arguments(self, op: Op, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        inputs = op.inputs
        arguments: Iterable[tuple[int | str, Any]] = chain(enumerate(args), kwargs.items())
        for key, value in arguments:
            kind = type(value)
            if issubclass(kind, Tensor):
                inputs.append(self.op_of(value))
            elif kind in _SETTINGS:
                op.settings[key] = value
                if kind is float and value in self._numbers:
                    inputs.append(self._numbers[value])
            elif kind in (tuple, list, torch.Size):
                if value and type(value[0]) is int:
                    op.settings[key] = tuple(item for item in value[:8] if type(item) is int)
                inputs += [self.op_of(item) for item in value[:256] if issubclass(type(item), Tensor)]
        self._use(inputs)
        if op.name in READS_ONLY_FIRST or op.name.endswith("_like") or op.name.startswith("new_"):
            del inputs[op.name in READS_ONLY_FIRST :]

    def _use(self, inputs: list[Op], traced: bool = True) -> None:
        for op in inputs:
            if op.parameter is not None:
                op.parameter.ran |= traced
            for field in self._unused_fields.pop(op, ()):
                field.used = True

    def finish(self, call: FunctionCall, result: Any, recomputation: Recomputation | None) -> None:
        if self._running is None or self._running[0] is not call:
            self.begin(call)  # a property is told only afterwards
        running, self._running = self._running, None
        if running is None:
            return
        _, op, first_node = running
        results = flatten(call.args[0] if op.name == "setitem" else result)
        for index, (_, tensor) in enumerate(results):
            if index:
                op = Op(op.name, op.inputs, site=op.site, settings=op.settings, grad_off=op.grad_off)
            op.needs_grad = tensor.grad_fn is not None
            self._add(op, tensor)
            self.facts.after(op, tensor)
            if op.needs_grad and not index:
                self._nodes[-1].add_span(first_node, next_node_number(), op)
            if op.targets is not None:
                # A view that is changed in place later leaves its own node out of the graph.
                base = base_of(tensor)
                self.loss_weights.follow(op, (tensor if base is None else base).grad_fn, recomputation)
            elif call.args and tensor is call.args[0]:
                self._note_write(op, base_of(tensor))
        if not results:
            self._note_escape(op, result)

    def _note_write(self, op: Op, base: Tensor | None) -> None:
        """What is written to a view is written to its base."""
        if base is not None and len(op.inputs) > 1 and not issubclass(type(base), torch.nn.Parameter):
            written = [*filter(None, [self._ops.get(base)]), op]
            self._add(Op("setitem", written, needs_grad=base.grad_fn is not None, site=op.site), base)

    def _note_escape(self, op: Op, result: Any) -> None:
        op.needs_grad = op.floating = False
        self.trace.ops.append(op)
        if op.name == "item" and type(result) is float and result % 1:
            self._numbers[result] = op
        elif op.name in LEAVES_TORCH and op.site.model is not None:
            self.trace.escapes.append(op)

    def leave_module(self, root: Root, name: str, module: Module, arguments: Any, output: Any) -> None:
        """An output that no traced function made comes from compiled code, or from an extension."""
        for _, tensor in flatten(output, 16):
            if self._ops.get(tensor) is not None or issubclass(type(tensor), torch.nn.Parameter):
                continue
            hides, is_leaf = is_compiled(module), not child_table(module)
            if not (hides or is_leaf) and (tensor.grad_fn is not None or not tensor.is_floating_point()):
                continue
            weights = parameters_in(module) if hides else parameter_table(module).values() if is_leaf else ()
            given = (*dict(flatten(arguments)).values(), *weights)
            inputs = [self.op_of(item) for item in given if item is not None]
            self._use(inputs, traced=not hides)
            site = self.site_of(root, name)
            if tensor.grad_fn is None:
                cause = "detach" if torch.is_grad_enabled() else "no_grad"
                self._add(Op(OPAQUE, inputs, needs_grad=False, site=site, grad_off=cause), tensor)
            else:
                self._add(Op("alias", [self.op_of(tensor), *inputs], site=site, traced=False), tensor)

    def enter_thread(self) -> None:
        self._nodes.append(NodeIndex())

    def leave_thread(self) -> None:
        if len(self._nodes) > 1:
            self._nodes.pop()

    def join_moved(self, moves: Sequence[tuple[Tensor, Sequence[Tensor]]]) -> None:
        """A copy or a part of a batch takes the place of its source."""
        for result, sources in moves:
            ops = list(map(self.op_of, sources))
            if len(ops) > 1:
                self._add(Op("cat", ops, needs_grad=result.grad_fn is not None, site=ops[0].site), result)
            elif ops and result is not sources[0]:
                self._ops.set(result, ops[0])

    def join_compiled(self, call: CompiledCall) -> None:
        """The real results of a compiled graph take the places of the recomputed ones."""
        self.loss_weights.follow_outputs(call)
        made: dict[Node, list[Op]] = {}
        for real, recomputed, *_ in call.outputs:
            op = self.op_of(recomputed)
            if not issubclass(type(real), torch.nn.Parameter):
                self._ops.set(real, op)
            if real.grad_fn is not None and self.traced_op(real.grad_fn) is None:
                made.setdefault(real.grad_fn, []).append(op)
        for node, ops in made.items():
            self.trace.ops.append(alias := Op("alias", ops, ops[0].shape, traced=False))
            self._nodes[-1].add(node, alias)
        if self.trace.recomputed:
            self._note_gaps(call)
        self.trace.hidden, self.trace.recomputed = self.trace.hidden or call.hidden, True

    def _note_gaps(self, call: CompiledCall) -> None:
        """An input from nowhere was made by code that Dynamo ran eagerly since the last graph."""
        unknown = [item for item in call.inputs if type(item) is Tensor and self._ops.get(item) is None]
        if unknown:
            self._use(list(self._unused_fields))
        features = {id(item) for item in unknown if item.is_floating_point() and item.dim() > 1}
        for _, module in call.root.named_modules() if features and call.root else ():
            features -= {id(item) for item in (*buffer_table(module).values(), *vars(module).values())}
        if features and call.root:
            self.trace.hidden = self.trace.hidden or _BETWEEN_GRAPHS

    def end_forward(self, losses: list[Tensor]) -> None:
        self.trace.losses = [self.op_of(tensor) for tensor in losses]
        self._ops, self._parameter_ops, self._running, self._module = ByTensor(), {}, None, None
