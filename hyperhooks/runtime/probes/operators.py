"""Shows hooks every operator of a pass, forward and backward, through a dispatch mode."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from hyperhooks._torch.autograd import (
    NODE_NUMBER,
    backward_task,
    is_outside_function,
    keeps_graph,
    next_node_number,
    node_number,
    running_node,
)
from hyperhooks._torch.lookup import require
from hyperhooks._torch.modes import COMPILES_UNDER_MODES, PassiveMode, require_dispatch_modes
from hyperhooks._torch.operators import (
    COLLECTIVE_NAMESPACES,
    VALUELESS,
    bare_call,
    schema_of,
    written_arguments,
)
from hyperhooks._torch.tracing import frame_callback, never_compiled
from hyperhooks.events import Detail, Mode, Root
from hyperhooks.events.operators import LOSS_CODE, Lines, Operator, Site, calling_lines, recorded_site
from hyperhooks.runtime.lens import Lens
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import local, readable, unobserved

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

# Their results are not values yet, or not at all.
_SILENT_NAMESPACES = (*COLLECTIVE_NAMESPACES, "profiler", "prim", "fsdp")
_MOST_NODES = 1_000_000
_MOST_KNOWN_SITES = 100_000
_NO_LINES = Lines()
_is_grad_enabled = torch.is_grad_enabled


class _Traits(NamedTuple):
    function: Any
    """Held, so that its id stays its own."""
    run: Callable[..., Any]
    name: str
    computes: bool
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it changes."""


_traits: dict[int, _Traits] = {}  # by id, since an operator's hash is Python code


def _study(function: Any) -> _Traits:
    schema = schema_of(function)
    if schema is None:  # a higher-order operator, such as flex_attention
        return _traits.setdefault(id(function), _Traits(function, function, function.name(), True, ()))
    namespace, _, name = schema.name.partition("::")
    silent = (
        namespace in _SILENT_NAMESPACES
        or name in VALUELESS
        or function.is_view
        or torch.Tag.inplace_view in function.tags
    )
    written = () if silent else written_arguments(function)
    run, name = (bare_call(function), name) if namespace == "aten" else (function, schema.name)
    return _traits.setdefault(id(function), _Traits(function, run, name, not silent, written))


def _copy(tensor: Tensor) -> Tensor | None:
    with unobserved():
        values = readable(local(tensor))
        return None if values is None else values.clone()


class OperatorWatcher(PassiveMode):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime, self._run = runtime, runtime.run
        self.mode: Mode | None = None
        self.root: Root | None = None
        self._lines = self._inputs = self._for_replay = False
        # By autograd's sequence number. A recompute may run on another thread, which counts by itself.
        self._sites: dict[int, Site] = {}
        self._recomputed_sites: dict[int, Site] = {}
        self._recomputing_task = -1
        self._known_sites: dict[tuple[Any, ...], Site] = {}
        """New ones on every step would bring on the garbage collector's full collections."""

    def listen(self, mode: Mode | None) -> None:
        self.mode, self._for_replay = mode, mode is Mode.REPLAY
        if mode is not None:
            subscribers = self.runtime.dispatcher.subscribers[Operator.handler, mode]
            self._lines = any(getattr(context.hook, "operator_lines", False) for _, context in subscribers)
            self._inputs = any(getattr(context.hook, "operator_inputs", False) for _, context in subscribers)

    def forget(self, everything: bool) -> None:
        self._recomputed_sites.clear()
        self._recomputing_task = -1
        if everything or len(self._sites) > _MOST_NODES:
            self._sites.clear()
        if len(self._known_sites) > _MOST_KNOWN_SITES:
            self._known_sites.clear()

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        runtime, mode = self.runtime, self.mode
        if (
            mode is None
            or runtime.busy
            or runtime.replaying != self._for_replay
            or frame_callback() is not None
        ):
            return func(*args, **kwargs)
        _, run, name, computes, written = _traits.get(id(func)) or _study(func)
        if not computes:
            # Half of all operators are views. Only the node that one may have made needs a place.
            if _is_grad_enabled() or not is_outside_function():
                runtime.shield(self._place, name, mode)
            return run(*args, **kwargs)
        overwritten = runtime.shield(self._overwritten, written, args, kwargs) if written else ()
        result = run(*args, **kwargs)
        runtime.shield(self._tell, mode, func, name, args, kwargs, result, overwritten)
        return result

    def _overwritten(self, written: Any, args: Any, kwargs: Any) -> list[tuple[Tensor, Tensor | None]]:
        values = [args[index] if index < len(args) else kwargs.get(name) for index, name in written]
        tensors = values if all(type(item) is Tensor for item in values) else dict(flatten(values)).values()
        return [(tensor, _copy(tensor) if self._inputs else None) for tensor in tensors]

    def _tell(
        self, mode: Mode, func: Any, name: str, args: Any, kwargs: Any, result: Any, overwritten: Any
    ) -> None:
        mode, site, node = self._place(name, mode)
        step, micro = self._run.step, self._run.micro
        self.runtime.emit(
            Operator(step, micro, mode, func, name, site, node, args, kwargs, result, overwritten)
        )

    def _place(self, operator: str, mode: Mode) -> tuple[Mode, Site | None, str | None]:
        """The running operator's mode, its site, and in backward its node's name."""
        task = backward_task()
        if task == -1:
            return mode, self._forward_site(operator, self._sites, None), None
        node = running_node()
        is_inner = self._recomputed_sites and self._recomputing_task not in (-1, task)
        site = (
            None
            if node is None
            else (self._recomputed_sites if is_inner else self._sites).get(node_number(node))
        )
        builds_graph = _is_grad_enabled()
        if (builds_graph or self.runtime.calls.stack) and self._is_recomputing():
            self._recomputing_task = task if self._recomputing_task == -1 else self._recomputing_task
            site = self._forward_site(operator, self._recomputed_sites, site)
            return mode if mode is Mode.REPLAY else Mode.RECOMPUTE, site, None
        if builds_graph and site is not None:  # as for a penalty
            self._sites.setdefault(next_node_number() - 1, site)
        return mode, site, "backward" if node is None else node.name().rpartition("::")[2]

    def _is_recomputing(self) -> bool:
        stack = self.runtime.calls.stack
        if stack and (stack[-1].mode is Mode.RECOMPUTE or not is_outside_function()):
            return True
        return _is_grad_enabled() and not keeps_graph()

    def _forward_site(self, operator: str, sites: dict[int, Site], around: Site | None) -> Site | None:
        stack = self.runtime.calls.stack
        if stack:
            self.root, module = stack[-1].root, stack[-1].name
        elif (recorded := recorded_site()) is not None:
            self.root, module = recorded.root, recorded.module
        else:
            module = LOSS_CODE if around is None else around.module
        if self.root is None:
            return None
        fields = self.root, module, operator, calling_lines() if self._lines else _NO_LINES
        if (site := self._known_sites.get(fields)) is None:
            site = self._known_sites[fields] = Site(*fields)
        # Autograd has made this operator's node already. Later operators that make none must not claim it.
        sites.setdefault(next_node_number() - 1, site)
        return site


class OperatorLens(Lens):
    """On from a training call to the end of backward, so that the loss code is seen too."""

    detail = Detail.OPERATORS

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._watcher = OperatorWatcher(runtime)
        self._on = False
        self._outer: list[Mode | None] = []
        self._step: int | None = None

    def grants(self, root: Root, wanted: Detail) -> Detail:
        may_be_on = Detail.COMPILED in wanted and self._runtime.calls.can_avoid_dynamo
        return (
            wanted & self.detail if self._runtime.replaying or not root.compiled or may_be_on else Detail.NONE
        )

    def enter(self, mode: Mode, granted: Detail) -> None:
        wanted = self.detail in granted
        if mode is Mode.REPLAY:
            return
        self._outer.append(self._watcher.mode)
        if wanted:  # of a compiled model it sees no operator, but the loss code is still that model's
            self._watcher.root = self._runtime.calls.innermost()[0]
        if self._step != self._runtime.run.step and mode is Mode.TRAIN:
            self._step = self._runtime.run.step
            self._watcher.forget(everything=not wanted or len(self._runtime.run.optimizers) < 2)
        self._switch(mode if wanted else None)

    def leave(self, mode: Mode, failed: bool) -> None:
        if mode is not Mode.REPLAY:
            outer = self._outer.pop() if self._outer else None
            self._switch(None if failed else self._watcher.mode if mode is Mode.TRAIN else outer)

    def at_edge(self) -> None:
        self._switch(self._watcher.mode)

    def on_this_thread(self) -> contextlib.AbstractContextManager[None]:
        return self._watcher.on() if self._on else contextlib.nullcontext()

    def before_backward(self) -> None:
        runtime = self._runtime
        # Something in between may have switched it off, such as a call of a compiled model.
        if any(call.detail & self.detail for call in runtime.steps.calls) and not runtime.steps.repeating:
            runtime.dispatcher.ask(runtime.run.step, Mode.RECOMPUTE)
            self._switch(None if any(call.root.compiled for call in runtime.steps.calls) else Mode.TRAIN)

    def after_backward(self) -> None:
        self._watcher.forget(everything=False)
        self.close()

    def close(self) -> None:
        if not self._runtime.replaying:
            self._switch(None)

    def _switch(self, mode: Mode | None) -> None:
        self._watcher.listen(mode)
        calls = self._runtime.calls
        # Where compiled code is recomputed, its operators must not come a second time.
        stays_out = calls.in_compiled_code and (calls.looks_into_compiled or not COMPILES_UNDER_MODES)
        if self._on or (mode is not None and not stays_out):
            self._on = mode is not None and not stays_out
            self._watcher.switch(self._on)


def _try_out() -> None:
    """Inside a dispatch mode, a missing name could no longer be told from a failure of the operator."""
    require_dispatch_modes()
    require(backward_task, running_node, next_node_number, keeps_graph)
    _study(torch.ops.aten.add_.Tensor)
    NODE_NUMBER.get()


def watching_replay(runtime: Runtime) -> contextlib.AbstractContextManager[None]:
    """A replay is seen whole, with its backward, by a watcher of its own."""
    _try_out()
    watcher = OperatorWatcher(runtime)
    watcher.listen(Mode.REPLAY)
    return watcher.on()


def install(runtime: Runtime) -> None:
    if not any(isinstance(lens, OperatorLens) for lens in runtime.calls.lenses):
        with runtime.needed_for(Operator):
            _try_out()
            lens = OperatorLens(runtime)
            runtime.calls.lenses.append(lens)
            runtime.on_stop(lens.close)
