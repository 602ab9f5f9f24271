"""Records which device kernels ran under each chosen operator, through `torch.profiler`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from hyperhooks._torch.training import is_profiling
from hyperhooks.collector.context import Context
from hyperhooks.config import Settings
from hyperhooks.events import Detail, Event, Mode, RootCall
from hyperhooks.events.operators import Operator
from hyperhooks.hooks.dumps.dump import OperatorDumpHook

CHECK = "kernels"
_MARK = "hyperhooks#"


class KernelHook(OperatorDumpHook):
    """The profiler runs from a micro-batch's first call to the end of its backward."""

    checks = (CHECK,)

    def __init__(self, settings: Settings, **choices: Any) -> None:
        super().__init__(settings, **choices)
        self._profiler: Any = None
        self._marked: list[tuple[str, dict[str, Any] | None]] = []
        self._listed: dict[int, list[dict[str, Any]]] = {}

    def wants(self, step: int, mode: Mode) -> Detail:
        return super().wants(step, mode) & ~Detail.COMPILED  # a recomputation's kernels are not the run's

    def on_root_call(self, event: RootCall, context: Context) -> None:
        super().on_root_call(event, context)
        if not self._active or self._profiler is not None:
            return
        if is_profiling():
            context.blind("the script's own profiler is running, and there can be only one")
        else:
            self._profiler = torch.profiler.profile(acc_events=True)
            self._profiler.start()

    def on_operator(self, event: Operator, context: Context) -> None:
        if self._profiler is None:
            super().on_operator(event, context)
            return
        # The mark follows the operator's own event, which is how that is found again.
        with torch.profiler.record_function(f"{_MARK}{len(self._marked)}"):
            pass
        place = super().on_operator(event, context)
        entry = place and {"root": place[1], "name": place[0], "micro": event.micro, "call": place[2]}
        self._marked.append((event.function.name().partition(".")[0], entry))

    def on_backward_end(self, event: Event, context: Context) -> None:
        super().on_backward_end(event, context)
        profiler, marked, self._profiler, self._marked = self._profiler, self._marked, None, []
        if profiler is None:
            return
        profiler.stop()
        self._listed = {event.step: self._listed.get(event.step, [])}
        latest: dict[tuple[int, str], Any] = {}
        for item in sorted(profiler.events(), key=lambda item: item.time_range.end):
            if item.device_type != torch.autograd.DeviceType.CPU:
                continue
            latest[item.thread, item.name] = item
            if item.name.startswith(_MARK):
                operator, entry = marked[int(item.name.removeprefix(_MARK))]
                if entry is not None and (ran := latest.get((item.thread, operator))) is not None:
                    kernels = list(_device_kernels(ran)) or list(_host_kernels(ran))
                    self._listed[event.step].append({**entry, "kernels": kernels})
                    context.passed()
        context.note(f"kernels-{event.step}", self._listed[event.step])

    on_before_update = on_step_end = on_root_failure = on_backward_end


def _device_kernels(item: Any) -> Iterator[dict[str, Any]]:
    for kernel in item.kernels:
        yield {"name": kernel.name, "device": kernel.device, "microseconds": kernel.duration}
    for child in item.cpu_children:
        yield from _device_kernels(child)


def _host_kernels(item: Any) -> Iterator[dict[str, Any]]:
    """A CPU has no launches to list. The nearest thing is the operator and those that it called."""
    yield {"name": item.name, "device": "cpu", "microseconds": item.self_cpu_time_total}
    for child in item.cpu_children:
        yield from _host_kernels(child)
