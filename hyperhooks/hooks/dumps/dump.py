"""One preset's rows, at module level, operator level or both."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.config import Settings
from hyperhooks.events import Detail, Event, Mode, ModuleCall, RootCall, RunEnd, StepStart
from hyperhooks.events.operators import Operator
from hyperhooks.events.source import source_line
from hyperhooks.hooks.dumps.operator_rows import OperatorNames, Place, operator_tensors
from hyperhooks.hooks.dumps.values import Values
from hyperhooks.hooks.stats import KINDS, StatsHook

_KINDS_OF = {"forward": ("input", "output", "param"), "backward": ("grad_output", "grad"), "both": KINDS}


def chosen_kinds(settings: Settings) -> set[str]:
    kinds = set(_KINDS_OF[settings.direction])
    if not settings.inputs:
        kinds.discard("input")
    return kinds if settings.outputs else kinds - {"output", "grad_output"}


class DumpHook(StatsHook):
    def __init__(
        self,
        settings: Settings,
        *,
        modules: bool = True,
        first_step_only: bool = False,
        read: bool = True,
        values: Values | None = None,
    ) -> None:
        """`first_step_only` holds where the settings name no steps. Without `read`, only shapes are kept."""
        super().__init__(steps=settings.steps, names=settings.names, kinds=chosen_kinds(settings))
        self.model_inputs = settings.inputs is not False and settings.direction != "backward"
        self.settings = settings
        self.modules = modules
        self._first_step_only = first_step_only and settings.steps is None
        self._read = read
        self._values = values
        self._sources: dict[tuple[str, str, int, int], str | None] = {}
        if settings.source:
            self.on_module_call = self.hear_module_call
        if type(self).take is DumpHook.take and read and values is None and not settings.source:
            self.take = Context.record  # type: ignore[assignment,method-assign]

    def is_due(self, step: int, context: Context) -> bool:
        ranks = self.settings.ranks
        if ranks is not None and context.run.rank not in ranks:
            self._recorded = True  # nothing is amiss if this rank records nothing
            return False
        return step == context.run.first_step if self._first_step_only else super().is_due(step, context)

    def wants(self, step: int, mode: Mode) -> Detail:
        detail = super().wants(step, mode)
        return detail | Detail.MODULES if detail and self.settings.source else detail

    def take(self, context: Context, tensor: Tensor, *place: Any, **more: Any) -> None:
        if self.settings.source and len(place) > 4 and "source" not in more:
            more["source"] = self._sources.get((place[0], *place[2:5]))
        if self._values is not None:
            # The name, the kind, and for what a call makes: the micro-batch, call and slot.
            key = ":".join(map(str, (*place[:2], *place[3:6]))).rstrip(":")
            more["values"] = self._values.add(context, tensor, key)
        context.record(tensor, *place, read=self._read, **more)

    def on_step_start(self, event: StepStart, context: Context) -> None:
        super().on_step_start(event, context)
        self._sources.clear()

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if self._active and self.settings.source:
            call = event.call
            self._sources[call.name, call.root.name, event.micro, call.count] = source_line()
        super().on_root_call(event, context)

    def hear_module_call(self, event: ModuleCall, context: Context) -> None:
        if self.settings.source:
            self._sources[event.name, event.root.name, event.micro, event.call] = source_line()
        super().hear_module_call(event, context)

    def on_backward_end(self, event: Event, context: Context) -> None:
        if self._values is not None:
            self._values.flush(context)

    on_before_update = on_step_end = on_backward_end

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        self.on_backward_end(event, context)
        super().on_run_end(event, context)


class OperatorDumpHook(DumpHook):
    def __init__(self, settings: Settings, **choices: Any) -> None:
        super().__init__(settings, **choices)
        self.operator_lines = settings.source
        self.operator_inputs = bool(settings.inputs)
        self._outputs_only = settings.outputs and not settings.inputs
        self._names = OperatorNames(settings)

    def wants(self, step: int, mode: Mode) -> Detail:
        if not self._active:
            return Detail.NONE
        inside = Detail.NONE if self.settings.direction == "backward" else Detail.COMPILED
        return super().wants(step, mode) | Detail.OPERATORS | inside

    def on_operator(self, event: Operator, context: Context) -> Place | None:
        """Returns the place that it recorded, if any."""
        if (place := self._names.place(event)) is None:
            return None
        self._recorded = True
        name, root, call, module, source = place
        if self._outputs_only and type(event.result) is Tensor:
            tensors = [("output" if event.node is None else "grad_output", "", event.result)]
        else:
            tensors = operator_tensors(event, self.operator_inputs, self.settings.outputs)
        micro, operator = event.micro, event.operator
        for kind, slot, tensor in tensors:
            self.take(
                context, tensor, name, kind, root, micro, call, slot, module, operator=operator, source=source
            )
        return place
