"""Stands between Dynamo and the code that a backend has made of each graph."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from hyperhooks._torch import Unavailable, dynamo
from hyperhooks._torch.autograd import in_backward
from hyperhooks._torch.modes import require_dispatch_modes, require_function_modes
from hyperhooks._torch.tracing import is_being_traced, is_compiling, transparent
from hyperhooks.events import Detail, Mode
from hyperhooks.events.compiled import CompiledCall
from hyperhooks.events.source import describe_failure
from hyperhooks.runtime.compiled import memory
from hyperhooks.runtime.compiled.copying import copy_graph
from hyperhooks.runtime.compiled.module_calls import Note, module_at, notes_of, noting
from hyperhooks.runtime.compiled.program import InlinedModule, Program
from hyperhooks.runtime.compiled.recompute import Recomputer
from hyperhooks.runtime.compiled.taping import ModuleFinder, Taping
from hyperhooks.runtime.patching import replace
from hyperhooks.runtime.stack import variables

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


class Region:
    """One graph."""

    def __init__(self, runtime: Runtime, program: Program, code: CodeType, backend: dynamo.Backend) -> None:
        self._runtime, self._program = runtime, program
        self._frame = code.co_filename, code.co_name
        self._taping = Taping(runtime, program, backend, self._module_finder)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        runtime, calls, calls_models = self._runtime, self._runtime.calls, bool(self._program.models)
        compiled = self._taping.around(compiled)

        # Not `functools.wraps`: Dynamo would unwrap it by the attributes that this copies.
        @transparent
        def run_graph(*inputs: Any) -> Any:
            if not (calls.looks_into_compiled or (calls_models and not calls.stack)):
                return compiled(*inputs)
            if is_compiling() or runtime.replaying or not runtime.listens():
                return compiled(*inputs)
            recomputer = runtime.shield(self._before, inputs)
            # A backend may call modules of its own, as DDP's does for each bucket.
            was_blind, calls.blind = calls.blind, True
            try:
                result = compiled(*inputs)
            finally:
                calls.blind = was_blind
            if recomputer is not None:
                runtime.shield(self._after, recomputer, inputs, result)
            return result

        return run_graph

    def _before(self, inputs: Sequence[Any]) -> Recomputer | None:
        calls = self._runtime.calls
        calls.graphs_run += 1
        if in_backward() or is_being_traced() or self._runtime.steps.repeating:
            return None
        find_module = self._module_finder()
        wanted = Detail.COMPILED in calls.current_pass()[1]
        if not calls.stack:
            for inlined in self._program.models:
                if (module := find_module(inlined)) is not None:
                    wanted |= Detail.COMPILED in calls.expect(module, inlined.grad_enabled)
        if not wanted:
            return None
        recomputer = Recomputer(self._runtime, self._program, find_module)
        if not calls.in_compiled_code:
            recomputer.hidden = "hyperhooks was attached in the middle of compiled code"
            return recomputer
        try:
            require_function_modes()
            require_dispatch_modes()
            recomputer.run(inputs)
        except Unavailable as error:
            recomputer.hidden = str(error)
        return recomputer

    def _after(self, recomputer: Recomputer, inputs: Sequence[Any], result: Sequence[Any]) -> None:
        runtime, calls = self._runtime, self._runtime.calls
        for call in recomputer.root_calls:
            if call.grad_enabled:
                calls.gradients.confirm_when_reached(call, result)
        mode = calls.current_pass()[0] or (recomputer.root_calls[-1].mode if recomputer.root_calls else None)
        stamp, (root, name) = runtime.steps.stamp(mode or Mode.TRAIN), calls.innermost()
        outputs = recomputer.paired_with(inputs, result)
        runtime.emit(
            CompiledCall(*stamp, root, name, inputs, result, outputs, recomputer.hidden, recomputer.unchecked)
        )

    def _module_finder(self) -> ModuleFinder:
        return functools.partial(_find_module, functools.cache(self._scopes))

    def _scopes(self) -> dict[str, Any]:
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and (frame.f_code.co_filename, frame.f_code.co_name) != self._frame:
            frame = frame.f_back
        return {} if frame is None else {"L": variables(frame), "G": frame.f_globals}


def _find_module(scopes: Callable[[], dict[str, Any]], inlined: InlinedModule) -> Module | None:
    found = module_at(inlined.source, scopes())
    return inlined.traced() if found is None else found


def _read(output_graph: Any, graph_module: Any) -> Program:
    try:
        dynamo.TRACE_MODULE_CALL.get()
        notes: list[Note] = []
        for note in notes_of(output_graph):
            if isinstance(note, Exception):
                raise note
            notes.append(note)
        program = copy_graph(graph_module, notes)
        memory.plan(program, list(map(dynamo.example_of, graph_module.graph.find_nodes(op="placeholder"))))
    except Unavailable as error:
        return Program(hidden=str(error))
    except Exception as error:
        return Program(hidden=f"a compiled graph could not be read ({describe_failure(error)})")
    return program


def _region_of(runtime: Runtime, output_graph: Any, graph_module: Any) -> Region | None:
    try:
        code, home = dynamo.traced_code(output_graph)
        if runtime.stopped or dynamo.is_stored_elsewhere(output_graph) or home.startswith("torch.optim"):
            return None
    except AttributeError:
        return None  # its calls then count as compiled code that was not seen
    return Region(runtime, _read(output_graph, graph_module), code, dynamo.backend_of(output_graph))


def watch_backends(runtime: Runtime) -> None:
    owner, name = dynamo.CALL_BACKEND.place()
    call_backend = getattr(owner, name)

    @functools.wraps(call_backend)
    def watched(output_graph: Any, graph_module: Any, *args: Any, **kwargs: Any) -> Any:
        region = _region_of(runtime, output_graph, graph_module)
        compiled = call_backend(output_graph, graph_module, *args, **kwargs)
        return compiled if region is None else region.around(compiled)

    replace(runtime, owner, name, watched)


def watch_module_calls(runtime: Runtime) -> None:
    owner, name = dynamo.TRACE_MODULE_CALL.place()
    replace(runtime, owner, name, noting(getattr(owner, name)))
