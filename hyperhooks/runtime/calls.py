"""Turns module calls into events: always those from the loop into a model, and inner ones on request."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from hyperhooks._torch.autograd import in_backward, in_function_forward, next_node_number
from hyperhooks._torch.lookup import is_available
from hyperhooks._torch.modules import has_parameters
from hyperhooks._torch.tracing import DYNAMO, current_transform, is_being_traced
from hyperhooks.events import (
    Call,
    Detail,
    Mode,
    ModuleCall,
    ModuleReturn,
    Root,
    RootCall,
    RootFailure,
    RootReturn,
)
from hyperhooks.events.compiled import CompiledCall, Recomputation
from hyperhooks.events.loop import RECOMPUTE, REPLAY, TRAIN
from hyperhooks.events.model import Node, has_no_graph, is_compiled
from hyperhooks.runtime.fields import call_fields, entry_fields
from hyperhooks.runtime.host import Host
from hyperhooks.runtime.lens import Lens
from hyperhooks.runtime.output_gradients import OutputGradients
from hyperhooks.runtime.replicas import Replicas
from hyperhooks.runtime.steps import Steps
from hyperhooks.runtime.unseen import UnseenSteps
from hyperhooks.runtime.visit import Visit

_NUMBERS_NODES = is_available(next_node_number)
_is_grad_enabled = torch.is_grad_enabled


def _only_wraps_a_function(module: Module) -> bool:
    """transformers makes such a class for each function that a kernel may replace. Its name says nothing."""
    return "<locals>" in type(module).__qualname__ and not has_parameters(module)


class Calls:
    def __init__(self, runtime: Host, steps: Steps, unseen: UnseenSteps) -> None:
        self._runtime = runtime
        self._run, self._subscribers = runtime.run, runtime.dispatcher.subscribers
        self._steps = steps
        self._unseen = unseen
        self.stack: list[Visit] = []
        self.blind = False
        """Inside a module whose inner calls nobody wants, or may have."""
        self.spans: list[tuple[int, int, int]] | None = None
        """Those of the training call that is under way."""
        self.in_backward = False
        self.lenses: list[Lens] = []
        self.replicas = Replicas()
        self.gradients = OutputGradients(runtime, steps)
        self._latest: tuple[Root | None, int] = (None, 0)
        self._detail = Detail.NONE
        self.is_detailed = self._wants_gradients = False
        self.training_detail = Detail.NONE
        """All that this step's training calls have given."""
        self.looks_into_compiled = False
        """Whether a hook may want the next compiled graph recomputed."""
        self.in_compiled_code = self.sees_edges = False
        self.graphs_run = 0

    @property
    def can_avoid_dynamo(self) -> bool:
        """False if compiled code could meet a lens. That would cost one more compilation."""
        return self.sees_edges or DYNAMO not in sys.modules

    def innermost(self) -> tuple[Root | None, str | None]:
        return (self.stack[-1].root, self.stack[-1].name) if self.stack else (None, None)

    def current_pass(self) -> tuple[Mode | None, Detail, Root | None]:
        """That of the running model or, in loss code, of the latest training call."""
        if self.stack:
            return self.stack[-1].mode, self._detail, self.stack[-1].root
        calls = self._steps.calls
        return (TRAIN, calls[-1].detail, calls[-1].root) if calls else (None, Detail.NONE, None)

    def enter(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], from_compiled_code: bool
    ) -> Visit | None:
        if from_compiled_code and not self.in_compiled_code:
            return None  # a lens could not be kept away from it
        if not self.stack:
            return self._enter_from_outside(module, args, kwargs, from_compiled_code)
        if current_transform() is not None:
            return None
        outer = self.stack[-1]
        if self.replicas.known:
            module = self.replicas.original_of(module)
        node = self._runtime.models.nodes.get(id(module))
        if node is None or node.module() is not module:
            if _only_wraps_a_function(module):
                return None
            node = None
            root, name = outer.root, f"{outer.name}.<{type(module).__name__}>".lstrip(".")
        else:
            root, name = node.root, node.name
        if outer.compiled and root is outer.root and name == outer.name:
            return None  # the compile wrapper has stood for it
        mode = RECOMPUTE if self.in_backward and outer.mode is not REPLAY and in_backward() else outer.mode
        parent = outer.name if outer.announced else outer.parent
        return self._open(
            Visit(root, name, module, mode, outer.micro, _is_grad_enabled(), parent), node, args, kwargs
        )

    def _enter_from_outside(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any], from_compiled_code: bool
    ) -> Visit | None:
        runtime = self._runtime
        if is_being_traced():
            return None
        again = runtime.replaying or in_backward()
        node = runtime.models.node(module) if again else runtime.models.find(module)
        if node is None:
            meets_lenses = is_compiled(module) and (has_no_graph(module) or not self.can_avoid_dynamo)
            if not again and (meets_lenses or has_parameters(module)):
                self.close_lenses()  # a mode could change its graph, or turn off a fused path
            return None
        if from_compiled_code:
            node.root.compiled.add(node.name)
        visit = Visit(node.root, node.name, module, Mode.REPLAY, runtime.run.micro, _is_grad_enabled())
        if runtime.replaying:
            self._set_detail(self._granted(node.root, Mode.REPLAY))
        elif again:
            visit.mode = Mode.RECOMPUTE
            self._set_detail(runtime.dispatcher.ask(runtime.run.step, Mode.RECOMPUTE) | self.training_detail)
        else:
            self._call_root(visit, args, kwargs)
            node = runtime.models.node(module) or node
        opened = self._open(visit, node, args, kwargs)
        if not in_backward():
            for lens in self.lenses:
                lens.enter(visit.mode, self._detail)
        return opened

    def expect(self, module: Module, grad_enabled: bool) -> Detail:
        """A graph that holds this model's call is about to run. Returns what hooks want of the call."""
        runtime = self._runtime
        if (node := runtime.models.find(module)) is None:
            return Detail.NONE
        node.root.compiled.add(node.name)
        if not grad_enabled or (not module.training and node.root in self._steps.validates_with_grad):
            if node.root.trained and not module.training:
                self._steps.note_evaluation()
            return self._granted(node.root, Mode.EVAL)
        self._steps.note_training_root(node.root)
        self._steps.begin_pass()
        return self._granted(node.root, TRAIN)

    def _call_root(self, visit: Visit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        runtime, steps, root = self._runtime, self._steps, visit.root
        model = root.module
        assert model is not None
        self._unseen.note_call(root)
        training = visit.module.training or model.training
        learns = visit.grad_enabled or (training and in_function_forward())
        doubtful = learns and not training
        if steps.repeating:
            visit.mode = Mode.RECOMPUTE
        elif learns and not (doubtful and root in steps.validates_with_grad):
            visit.mode = Mode.TRAIN
            steps.note_training_root(root)
            steps.begin_pass()
        else:
            visit.mode = Mode.EVAL
            steps.saw_grad_in_eval |= doubtful
            if root.trained and not training:
                steps.note_evaluation()
        visit.micro = runtime.run.micro
        self._note_company(root)
        self._set_detail(self._granted(root, visit.mode))
        count = steps.call_counts[root, visit.name]
        call = Call(
            root, visit.name, visit.mode, visit.micro, count, visit.grad_enabled, doubtful, self._detail
        )
        visit.call = call
        if visit.mode is Mode.TRAIN:
            self.training_detail |= self._detail
            steps.add_call(call)
            self.spans = call.spans if _NUMBERS_NODES else None
        if visit.name:
            read_fields = functools.partial(entry_fields, model)
        else:
            read_fields = functools.partial(call_fields, model.forward, args, kwargs)
        runtime.emit(RootCall(*steps.stamp(visit.mode), call, visit.module, args, kwargs, read_fields))

    def _note_company(self, root: Root) -> None:
        (other, step), self._latest = self._latest, (root, self._runtime.run.step)
        if other is not None and other is not root and (root.was_called or step == self._latest[1]):
            root.has_company = other.has_company = True
        root.was_called = True

    def _granted(self, root: Root, mode: Mode) -> Detail:
        detail = self._runtime.dispatcher.ask(self._runtime.run.step, mode)
        if detail:
            available = Detail.MODULES | Detail.OUTPUT_GRADIENTS | Detail.COMPILED
            for lens in self.lenses:
                available |= lens.detail if mode is Mode.REPLAY else lens.grants(root, detail)
            detail &= available
        return detail

    def _set_detail(self, detail: Detail) -> None:
        self._detail = detail
        self.is_detailed = detail is not Detail.NONE
        self._wants_gradients = self.is_detailed and Detail.OUTPUT_GRADIENTS in detail
        self.looks_into_compiled = Detail.COMPILED in detail or Detail.COMPILED in self.training_detail

    def _open(self, visit: Visit, node: Node | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Visit:
        if _NUMBERS_NODES:
            visit.first_node = next_node_number()
        if node is not None and node.compiled and visit.mode is not REPLAY:
            visit.compiled = True
        if self.is_detailed and (node is None or not node.wrapper or visit.compiled):
            visit.announced = True
            if visit.mode is TRAIN:
                counts, key = self._steps.call_counts, (visit.root, visit.name)
                count = visit.count = counts.get(key, 0)
                counts[key] = count + 1
            if self._subscribers[ModuleCall.handler, visit.mode]:
                place = visit.root, visit.name, visit.module, visit.count, visit.parent
                self._runtime.emit(
                    ModuleCall(
                        self._run.step, visit.micro, visit.mode, *place, visit.grad_enabled, args, kwargs
                    )
                )
        self.stack.append(visit)
        self.blind = not self.is_detailed
        if visit.compiled:
            self.blind |= Detail.COMPILED not in self._detail
            if has_no_graph(visit.module):
                self.blind = True
                self.tell_hidden(f"what runs inside a {type(visit.module).__name__} cannot be seen")
        return visit

    def _pop(self, visit: Visit, failed: bool) -> None:
        stack = self.stack
        while stack and stack.pop() is not visit:
            pass
        self.blind = False
        if self.spans is not None:
            self.spans.append((visit.first_node, next_node_number(), id(visit.module)))
        if not stack:
            self.spans = None
            for lens in () if in_backward() else self.lenses:
                lens.leave(visit.mode, failed)

    def leave(self, visit: Visit, output: Any) -> None:
        if (call := visit.call) is not None and call.grad_enabled:
            self.gradients.confirm_when_reached(call, output)  # while no lens is on for the loss code
        self._pop(visit, failed=False)
        module, visit.module = visit.module, None  # the graph keeps this visit, and must not keep the model
        if visit.announced:
            root, name, step = visit.root, visit.name, self._run.step
            if self._subscribers[ModuleReturn.handler, visit.mode]:
                event = ModuleReturn(
                    step, visit.micro, visit.mode, root, name, module, visit.count, visit.parent, output
                )
                self._runtime.emit(event)
            if self._wants_gradients and self._run.recomputation is None:
                self.gradients.listen(visit, output, step)
        if call is not None:
            self._runtime.emit(RootReturn(*self._steps.stamp(visit.mode), call, module, output))
            self._steps.end_call(call)

    def fail(self, visit: Visit, error: BaseException) -> None:
        self._pop(visit, failed=True)
        if visit.call is not None:
            self._runtime.emit(RootFailure(*self._steps.stamp(visit.mode), visit.call, error))
            self._runtime.collector.release(may_stop=False)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """A replay starts from outside any model, wherever the real pass stands."""
        outer = self.stack, self.blind, self.spans, self._detail
        self.stack, self.blind, self.spans = [], False, None
        try:
            yield
        finally:
            self.stack, self.blind, self.spans = outer[:3]
            self._set_detail(outer[3])

    @contextlib.contextmanager
    def recomputing(self, recomputation: Recomputation) -> Iterator[None]:
        """The module calls in this block are those of a compiled graph."""
        was_blind, self.looks_into_compiled = self.blind, True
        self.set_in_compiled_code(True)  # a lens that is still on comes off
        try:
            with self._runtime.dispatcher.recomputing(recomputation):
                yield
        finally:
            self.blind = was_blind

    def set_in_compiled_code(self, inside: bool) -> None:
        self.in_compiled_code = inside
        for lens in self.lenses:
            lens.at_edge()

    def tell_hidden(self, reason: str) -> None:
        """Code has run, or is about to, of which there is no graph to recompute."""
        if self.looks_into_compiled and (mode := self.current_pass()[0]) in (TRAIN, Mode.EVAL):
            stamp = self._steps.stamp(mode or TRAIN)
            self._runtime.emit(CompiledCall(*stamp, *self.innermost(), (), (), (), reason))

    def start_step(self) -> None:
        self.training_detail, self.looks_into_compiled = Detail.NONE, False
        self.gradients.start_step()

    def begin_backward(self) -> None:
        self.in_backward = self.gradients.in_training_backward = True
        for lens in self.lenses:
            lens.before_backward()

    def end_backward(self) -> None:
        self.in_backward = self.gradients.in_training_backward = False
        for lens in self.lenses:
            lens.after_backward()

    def close_lenses(self) -> None:
        if not (self.stack or in_backward()):
            for lens in self.lenses:
                lens.close()
