"""Follows a network's cells and its optimizer by wrapping `Cell.__call__`, which leaves nothing on them."""

from __future__ import annotations

import atexit
import functools
import os
import platform
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import mindspore
from mindspore import Tensor, nn
from mindspore.communication import GlobalComm, get_group_size, get_rank

from hyperhooks import __version__
from hyperhooks.collector import Collector, RunPlace, tell
from hyperhooks.config import Settings, switch
from hyperhooks.events import RunState
from hyperhooks.events.ending import ending_error, status_after
from hyperhooks.files import InputError
from hyperhooks.findings import TrainingFault
from hyperhooks.report.summary import Summary
from hyperhooks.store.writer import new_run_name
from hyperhooks.wiring.exit_status import exit_with_failure
from hyperhooks.wiring.results import Results
from hyperhooks.wiring.settings import Choice, load_settings

from .origin import Origin
from .recorder import Recorder, refuse_what_cannot_be_done
from .tensors import flatten

CHECK = "finite-gradients"
_executor = nn.cell._pynative_executor


def attach(
    network: nn.Cell,
    optimizer: nn.Cell | None = None,
    *,
    config: Choice = None,
    strict: bool | str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> Watch:
    """Record a network's training. The options are those of `hyperhooks.attach`; `HYPERHOOKS` is the default
    `config`. With no optimizer, each backward pass is a step.
    """
    if not isinstance(network, nn.Cell):
        raise TypeError(f"hyperhooks: `network` must be a MindSpore Cell, not {network!r:.80}.")
    if switch() == "0":
        return Watch(network, optimizer, Settings())
    settings = load_settings(switch() or None if config is None else config, strict=strict, dir=dir)
    refuse_what_cannot_be_done(settings)
    if mindspore.get_context("mode") != mindspore.PYNATIVE_MODE:
        raise InputError("MindSpore: in graph mode no cell can be seen. Use PyNative mode.")
    watch = Watch(network, optimizer, settings)
    watch.start()
    return watch


class Watch(Results):
    collector: Collector

    def __init__(self, network: nn.Cell, optimizer: nn.Cell | None, settings: Settings) -> None:
        first = settings.first_step or 0
        rank, size = (get_rank(), get_group_size()) if GlobalComm.INITED else (0, 1)
        self._run = RunState(step=first, first_step=first, rank=rank, world_size=size)
        self.collector = Collector(settings, self._run, lambda: RunPlace(new_run_name(), rank, size))
        self._network, self._optimizer, self._settings = network, optimizer, settings
        self._recorder = Recorder(settings, self.collector, type(network).__name__)
        self._cells = {id(cell): (name, cell) for name, cell in network.cells_and_names()}
        self._parameters = dict(network.parameters_and_names())
        self._stack: list[str] = []
        self._calls: Counter[str] = Counter()
        self._origin = Origin()
        self._bad_gradients: list[str] = []
        self._weighed = self._had_backward = self._on = False
        self._undo: list[Callable[[], Any]] = []

    def start(self) -> None:
        original = nn.Cell.__call__

        @functools.wraps(original)
        def call(cell: nn.Cell, /, *args: Any, **kwargs: Any) -> Any:
            leave = self._shield(self._enter, cell, args, kwargs)
            if leave is None:
                return original(cell, *args, **kwargs)
            depth = len(self._stack)
            try:
                output = original(cell, *args, **kwargs)
            finally:
                del self._stack[max(0, depth - 1) :]
            self._shield(leave, output)
            return output

        def undo() -> None:
            if nn.Cell.__call__ is call:  # if someone has wrapped our wrapper since, it has to stay
                nn.Cell.__call__ = original

        nn.Cell.__call__ = call
        self._undo.append(undo)
        for name, parameter in self._parameters.items() if self._optimizer is None else ():
            if parameter.requires_grad:
                self._undo.append(parameter.register_hook(self._listener(self._take_gradient, name)).remove)
        self._on = True
        self.collector.ledger.declare([CHECK])
        self.collector.outlet.open()
        self._shield(self._describe)
        atexit.register(self._close_at_exit)

    def _shield(self, function: Callable[..., Any], *args: Any) -> Any:
        if not self._on:
            return None
        try:
            return function(*args)
        except TrainingFault:
            raise
        except Exception as error:
            self._on = False
            self.collector.ledger.abandon_all(f"hyperhooks failed ({error!r:.200})")
            self.collector.own_failure(
                "runtime", f"its own code failed ({error!r:.200}), so all checks are skipped"
            )
            return None

    def _listener(self, take: Callable[..., None], *place: Any) -> Callable[[Tensor], None]:
        def listen(gradient: Tensor) -> None:
            self._shield(take, gradient, *place)

        return listen

    def _enter(
        self, cell: nn.Cell, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        if cell is self._optimizer:
            self._before_update(cell, args[0] if args else kwargs["gradients"])
            return lambda _: self._end_step()
        if id(cell) not in self._cells or not _executor.grad_flag():
            return None
        if not self._stack:
            self._begin_pass()
        name = self._cells[id(cell)][0]
        parent = self._stack[-1] if self._stack else None
        place = (self._run.micro, self._calls[name])
        self._calls[name] += 1
        for slot, tensor in (*flatten(args), *flatten(kwargs)):
            nan, _ = self._recorder.take(tensor, name, "input", *place, slot, parent)
            self._origin.bad_input |= bool(nan) and not name
        self._stack.append(name)
        return functools.partial(self._leave, name, place, parent)

    def _leave(self, name: str, place: tuple[int, int], parent: str | None, output: Any) -> None:
        for slot, tensor in flatten(output):
            self._origin.cell_returned(
                name, *self._recorder.take(tensor, name, "output", *place, slot, parent)
            )
            if tensor._requires_grad and not isinstance(tensor, mindspore.Parameter):
                tensor.register_hook(self._listener(self._take_output_gradient, name, place, slot, parent))

    def _begin_pass(self) -> None:
        if self._had_backward and self._optimizer is None:
            self._judge()
            self._end_step()
        elif self._had_backward:
            # Accumulation; or an overflow that a loss scaler has dropped, which is no fault.
            self._had_backward = False
            self._run.micro += 1
            self._calls.clear()
            self.collector.rows.flush()
        if not self._weighed:
            self._weighed = True
            for name, parameter in self._parameters.items():
                if any(self._recorder.take(parameter, name, "param")):
                    self._origin.bad_weight = self._origin.bad_weight or name
        self.collector.outlet.set_progress(self._run.step, "forward", self._run.steps)

    def _take_output_gradient(
        self, gradient: Tensor, name: str, place: tuple[int, int], slot: str, parent: str | None
    ) -> None:
        self._had_backward = True
        counts = self._recorder.take(gradient, name, "grad_output", *place, slot, parent)
        self._origin.gradient_arrived(name, any(counts))

    def _take_gradient(self, gradient: Tensor, name: str) -> None:
        self._had_backward = True
        self.collector.ledger.passed(CHECK)
        if any(self._recorder.take(gradient, name, "grad")):
            self._bad_gradients.append(name)

    def _before_update(self, optimizer: nn.Cell, gradients: Sequence[Any]) -> None:
        names = {id(parameter): name for name, parameter in self._parameters.items()}
        for parameter, gradient in zip(optimizer.parameters, gradients, strict=False):
            if isinstance(gradient, Tensor):
                self._take_gradient(gradient, names.get(id(parameter), parameter.name))
        self._judge()

    def _judge(self, may_stop: bool = True) -> None:
        bad, self._bad_gradients = self._bad_gradients, []
        if bad:
            self.collector.report(self._origin.finding(bad), CHECK)
            self.collector.release(may_stop)

    def _end_step(self) -> None:
        run, collector = self._run, self.collector
        self._recorder.flush_values()
        collector.rows.flush(everything=True)
        collector.store_checks()
        run.steps += 1
        collector.outlet.set_progress(run.step, "between", run.steps)
        run.step, run.micro, collector.rows.order = run.step + 1, 0, 0
        self._calls.clear()
        self._origin = Origin()
        self._weighed = self._had_backward = False

    def _describe(self) -> None:
        root, outlet = type(self._network).__name__, self.collector.outlet
        versions = {
            "python": platform.python_version(),
            "hyperhooks": __version__,
            "mindspore": mindspore.__version__,
        }
        outlet.set_note(
            "setup",
            {"versions": versions, "world_size": self._run.world_size, "config": self._settings.to_json()},
        )
        parts: dict[str, dict[str, Any]] = {}
        for name, parameter in self._parameters.items():
            top = name.partition(".")[0]
            part = parts.setdefault(top, {"root": root, "part": top, "trainable": 0, "total": 0})
            part["total"] += parameter.size
            part["trainable"] += parameter.size * parameter.requires_grad
        outlet.set_note("trained", list(parts.values()))

    def close(self, error: BaseException | None = None) -> None:
        if not self._undo:
            return
        atexit.unregister(self._close_at_exit)
        if self._had_backward and self._optimizer is None:
            self._shield(self._judge, False)
            self._shield(self._end_step)
        self._shield(self._recorder.flush_values)
        self._on = False
        while self._undo:
            self._undo.pop()()
        collector = self.collector
        collector.close(status := status_after(error))
        tell(Summary.of_collector(collector, status).closing_lines())
        if status == "finished":
            collector.raise_unless_clean()

    def _close_at_exit(self) -> None:
        try:
            self.close(ending_error())
        except TrainingFault:
            exit_with_failure()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close(error)
