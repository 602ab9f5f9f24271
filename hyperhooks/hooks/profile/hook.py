"""Measures the layer profile that the pipeline planner reads, on real steps and with no replay."""

from __future__ import annotations

from collections.abc import Callable

from hyperhooks._torch import autograd
from hyperhooks._torch.autograd import in_backward, is_outside_function
from hyperhooks.collector.context import Context
from hyperhooks.config import Ranges
from hyperhooks.events import (
    BackwardEnd,
    BackwardStart,
    Detail,
    Event,
    Hook,
    Mode,
    ModuleCall,
    ModuleReturn,
    Root,
    RootCall,
    RootReturn,
)
from hyperhooks.hooks.profile import graph
from hyperhooks.hooks.profile.blocks import outline
from hyperhooks.hooks.profile.clock import Clock
from hyperhooks.hooks.profile.document import Measurements, describe, resident_bytes
from hyperhooks.hooks.profile.passes import Part, Pass
from hyperhooks.tensors.nested import flatten

STEPS = 10
MOST_PASSES = 512
MOST_MARKS = 100_000  # a loop that never calls backward must not fill the memory


class ProfileHook(Hook):
    checks = ("layer-profile",)
    modes = (Mode.TRAIN, Mode.RECOMPUTE, Mode.EVAL)

    def __init__(self, steps: Ranges | None, when_done: Callable[[str | None], None]) -> None:
        """It measures `steps`, or the first ten. `when_done` gets the reason if there is no profile."""
        self._steps, self._when_done = steps, when_done
        self._measured: Measurements | None = None
        self._pass: Pass | None = None
        self._without_blocks: set[Root] = set()
        self._steps_measured: set[int] = set()
        self._saw_recompute = self._done = False

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.MODULES if mode is not Mode.EVAL and self._measures(step) else Detail.NONE

    def _measures(self, step: int) -> bool:
        has_room = self._measured is None or len(self._measured.passes) < MOST_PASSES
        return has_room and not self._done and (self._steps is None or step in self._steps)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if event.mode is Mode.EVAL and self._pass:
            self._pass.mark(Part.ELSEWHERE)
        if event.mode is not Mode.TRAIN or not self._measures(event.step):
            return
        measured = self._measured = self._measured or self._start(event.call.root)
        if measured is None or measured.root is not event.call.root:
            return
        if self._pass is None or len(self._pass) > MOST_MARKS:
            devices = (param.tensor.device for param in measured.root.parameters if param.tensor is not None)
            self._pass = Pass(measured.outline, Clock(next(devices)))
        if not (event.call.name and self._pass):
            self._pass.mark(Part.HEAD)

    def _start(self, root: Root) -> Measurements | None:
        if root not in self._without_blocks and root.module is not None:
            found = outline(root.module)
            if found.blocks:
                return Measurements(root, found)
            self._without_blocks.add(root)
        return None

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        if event.mode is Mode.EVAL and self._pass:
            self._pass.mark(Part.GLUE)

    def on_module_call(self, event: ModuleCall, context: Context) -> None:
        measured, name = self._measured, event.name
        self._saw_recompute |= event.mode is Mode.RECOMPUTE
        if measured is None or self._pass is None or event.root is not measured.root:
            return
        if event.mode is Mode.RECOMPUTE:
            if in_backward():  # not an optimizer's line search
                measured.recomputed.add(name)
        elif name in measured.outline.blocks or name in measured.outline.others:
            inputs = [tensor for _, tensor in flatten((event.args, event.kwargs))]
            measured.input_bytes[name] = graph.bytes_of(inputs[0]) if inputs else 0
            self._pass.mark(name, has_node=not event.grad_enabled and not is_outside_function())

    def on_module_return(self, event: ModuleReturn, context: Context) -> None:
        measured = self._measured
        ours = measured is not None and event.root is measured.root and event.name in measured.outline.blocks
        if ours and event.mode is Mode.TRAIN and self._pass:
            self._pass.mark(Part.GLUE)

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        if self._pass is None or self._measured is None or not self._pass.saw_blocks:
            self._pass = None
            return
        readable = autograd.READS_WITHOUT_UNPACKING or (
            bool(self._measured.passes) and not self._saw_recompute
        )
        self._pass.start_backward(
            event.outputs, _resident_addresses(self._measured.root) if readable else None
        )

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        finished, self._pass = self._pass, None
        if finished is not None and self._measured is not None:
            self._measured.passes.append(costs := finished.costs())
            if event.step not in self._steps_measured or not costs.keys() <= self._measured.resident.keys():
                self._steps_measured.add(event.step)
                self.on_after_update(event, context)

    def on_after_update(self, event: Event, context: Context) -> None:
        if self._measured is not None and event.step in self._steps_measured:
            self._measured.resident = resident_bytes(self._measured, list(context.run.optimizers))

    def on_step_end(self, event: Event, context: Context) -> None:
        self._pass = None
        enough = self._measured is not None and len(self._measured.passes) >= MOST_PASSES
        if enough or (self._steps is None and context.run.steps >= STEPS):
            self._finish(context)
        elif event.step in self._steps_measured and not self._obstacle():
            self._write(context)  # a run that is killed keeps what there is so far

    def on_run_end(self, event: Event, context: Context) -> None:
        self._finish(context)

    def _write(self, context: Context) -> None:
        assert self._measured is not None
        context.note("profile", describe(self._measured))

    def _finish(self, context: Context) -> None:
        context.sleep()
        if self._done:
            return
        self._done = True
        if obstacle := self._obstacle():
            context.blind(obstacle)
        else:
            self._write(context)
            context.passed()
        self._when_done(obstacle)
        self._measured = None

    def _obstacle(self) -> str | None:
        measured = self._measured
        if measured is None and self._without_blocks:
            return "the model has no repeated blocks. Put its layers into a ModuleList or a Sequential."
        if measured is not None and not measured.passes and measured.root.compiled:
            return "the blocks are inside a compiled graph. Compile them one by one, or not at all."
        if measured is None or not measured.passes:
            return "no forward and backward pass through the model's blocks was seen in the measured steps."
        if not autograd.READS_WITHOUT_UNPACKING and (self._saw_recompute or len(measured.passes) < 2):
            return "this version of torch needs two passes, and activation checkpointing turned off."
        return None


def _resident_addresses(root: Root) -> set[int]:
    tensors = [param.tensor for param in root.parameters]
    tensors += [buffer for _, module in root.named_modules() for buffer in module.buffers(recurse=False)]
    return {graph.memory_of(tensor)[0] for tensor in tensors if tensor is not None}
