"""Records a script's first steps, and then takes its process over for the experiments."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
from collections import defaultdict
from threading import get_ident
from typing import Any

import torch
from torch.optim import Optimizer

from hyperhooks._torch.tracing import is_compiling, transparent
from hyperhooks.collector import tell
from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, Batch, BeforeUpdate, Hook, Mode, RootCall, StepStart
from hyperhooks.events.ending import ending_error, is_failure
from hyperhooks.events.model import Param, gradients_of
from hyperhooks.events.source import source_line
from hyperhooks.experiments.lab.laboratory import Lab
from hyperhooks.experiments.lab.loading import Loading
from hyperhooks.experiments.lab.names import Names
from hyperhooks.experiments.lab.recorder import Recorder
from hyperhooks.experiments.lab.state import State
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.runtime.core import Runtime
from hyperhooks.runtime.patching import observe
from hyperhooks.wiring.check.after_loop import AfterLoop
from hyperhooks.wiring.check.handover import Handover
from hyperhooks.wiring.check.judging import judge, wait_to_be_ended
from hyperhooks.wiring.check.saves import SaveGuard

_AUDITED_STEPS, _COMPILED_STEPS = 8, 5
"""Compiled code cannot be recorded. It is audited as it is, and then runs eagerly."""
_MOST_STEPS, _MOST_PASSES = 16, 256
_KEPT_UPDATES, _KEPT_PASSES = 3, 8


class Takeover(Hook):
    def __init__(self, runtime: Runtime, handover: Handover) -> None:
        self._runtime, self._run, self._handover = runtime, runtime.run, handover
        self._names = Names(self._models)
        self._recorder = Recorder(self._names, lambda: runtime.busy)
        self._start, self._loading = State(), Loading()
        self._updates: dict[int, list[Tape]] = defaultdict(list)
        self._is_recording = self._uses_compile = self._is_eager = False
        self._in_backward = self._is_over = self._hurries = False
        self._witness: tuple[Param, torch.Tensor] | None = None
        self._applies_plain_sum = False
        self._passes, self._began, self._process = 0, time.monotonic(), os.getpid()
        runtime.collector.should_print = lambda finding: False  # the command prints them all at the end
        self._watch_backward()
        self._watch_compile()
        observe(
            runtime, Optimizer, "__init__", after=lambda *_: None if self._uses_compile else self._record()
        )
        SaveGuard(handover, lambda: bool(self._passes) and not runtime.busy, self._on_save)
        self._after_loop = AfterLoop(self._on_cleanup, self._on_effect)

    def _models(self) -> list[torch.nn.Module]:
        return [model for root in self._run.roots if (model := root.module) is not None]

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if (model := event.call.root.module) is not None:
            self._start.add(model)

    def on_batch(self, event: Batch, context: Context) -> None:
        if event.loader is not None and event.mode is Mode.TRAIN:
            self._loading.note(event.batch, event.loader)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        pairs = zip(*gradients_of(event.norms.parameters), strict=True)
        plain = (pair for pair in pairs if type(pair[1]) is torch.Tensor and not pair[1].is_sparse)
        smallest = min(plain, key=lambda pair: pair[1].numel(), default=None)
        self._witness = None if smallest is None else (smallest[0], smallest[1].clone())

    def _gradients_are_as_left(self) -> bool | None:
        """By the last backward, going by one small gradient. None if none can be read."""
        if self._witness is None:
            return None
        param, earlier = self._witness
        return param.gradient is not None and torch.equal(param.gradient, earlier)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        """A trainer that declares accumulation is held to it by the audit."""
        is_declared = self._run.trainer is not None and (self._run.trainer.accumulation or 1) > 1
        self._applies_plain_sum = bool(self._gradients_are_as_left()) and not is_declared

    def on_step_start(self, event: StepStart, context: Context) -> None:
        if self._run.steps > _MOST_STEPS:  # the loop never calls backward
            self._take_over()

    def _watch_compile(self) -> None:
        original = torch.compile

        @functools.wraps(original)
        def compile(*args: Any, **kwargs: Any) -> Any:
            if not self._uses_compile:
                self._uses_compile = True
                if self._is_recording and (self._passes or self._recorder.within):
                    self._run_eagerly()
                elif self._is_recording:
                    self._recorder.stop()
                    self._is_recording = False
            return original(*args, **kwargs)

        torch.compile = compile

    def _watch_backward(self) -> None:
        original = torch.autograd.backward

        @functools.wraps(original)
        @transparent
        def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if is_compiling() or self._in_backward or self._is_over or os.getpid() != self._process:
                original(tensors, *args, **kwargs)
                return
            self._runtime.shield(self._cut, tensors)
            self._in_backward = True
            try:
                original(tensors, *args, **kwargs)
            finally:
                self._in_backward = False
            (torch.compiler.disable(self._after_pass) if self._uses_compile else self._after_pass)()

        torch.autograd.backward = backward

    def _record(self) -> None:
        if not self._is_recording:
            self._is_recording = True
            self._recorder.start()

    def _run_eagerly(self) -> None:
        """torch refuses that inside a compiled function, unless it is called from a disabled one."""
        self._is_eager = True
        torch.compiler.disable(lambda: torch.compiler.set_stance("force_eager"))()

    def _cut(self, tensors: Any) -> None:
        loss = tensors[0] if isinstance(tensors, (list, tuple)) and len(tensors) == 1 else tensors
        if self._is_recording and isinstance(loss, torch.Tensor):
            tape, passes = self._recorder.cut(loss), self._updates[self._run.steps]
            if tape is not None and loss.numel() == 1 and len(passes) < _KEPT_PASSES:
                tape.adds_to_last = self._gradients_are_as_left() is not False
                passes.append(tape)
            for step in list(self._updates)[: -_KEPT_UPDATES - 1]:
                del self._updates[step]
        self._names.refresh()

    def _after_pass(self) -> None:
        if not self._passes:
            self._began = time.monotonic()
            if (record := self._runtime.collector.path) is not None:
                self._handover.note("record", record)
        self._passes += 1
        # The handler that was registered last runs first.
        atexit.unregister(self._at_exit)
        atexit.register(self._at_exit)
        self._runtime.shield(self._after_loop.see_loop)
        steps = self._run.steps
        # Ranks must all stop at one step, so the clock counts only for a single process.
        is_slow = self._run.world_size == 1 and time.monotonic() - self._began > self._handover.seconds
        is_urgent = self._hurries or is_slow or self._runtime.stopped
        finished = len(self._finished_updates())
        has_enough = finished >= (1 if is_urgent else 2) and (is_urgent or steps >= _AUDITED_STEPS)
        if has_enough or steps >= _MOST_STEPS or self._passes >= _MOST_PASSES or self._runtime.stopped:
            self._take_over()
        if not self._uses_compile or self._is_eager:
            self._record()
        elif is_urgent or steps >= _COMPILED_STEPS or self._passes > _MOST_PASSES / 2:
            self._run_eagerly()  # the rest of this step may still be compiled, so recording must wait

    def _finished_updates(self) -> list[list[Tape]]:
        return [passes for step, passes in self._updates.items() if passes and step < self._run.steps]

    def _on_save(self, can_be_left_out: bool) -> None:
        if self._is_over or get_ident() != self._runtime.thread:
            return
        is_alone = self._run.world_size == 1
        is_ready = is_alone and any(self._updates.values()) and not is_failure(sys.exc_info()[1])
        if is_ready or not can_be_left_out:
            self._end_early(f"is about to save at {source_line(own_code=True)}")
        self._hurries = is_alone

    def _on_cleanup(self) -> None:
        """A script that fails goes on, so that it shows its own error."""
        if os.getpid() == self._process and not is_failure(sys.exc_info()[1]):
            self._end_early(f"has reached the `finally` at {source_line()}")

    def _on_effect(self, effect: str) -> None:
        """Not with several ranks, which must all stop at one place, nor after a warm-up with no update."""
        is_training_thread = (os.getpid(), get_ident()) == (self._process, self._runtime.thread)
        has_trained = self._run.world_size == 1 and self._run.steps > 0
        if is_training_thread and has_trained and not (self._is_over or is_failure(sys.exc_info()[1])):
            self._end_early(f"has left its loop and is about to {effect} at {source_line(own_code=True)}")

    def _end_early(self, reason: str) -> None:
        tell(f"hyperhooks: the script {reason}, so it ends here.")
        self._take_over(has_failed=is_failure(sys.exc_info()[1]))

    def _take_over(self, has_failed: bool = False) -> None:
        try:
            self._finish(has_failed)
        finally:
            wait_to_be_ended(self._handover)

    def _at_exit(self) -> None:
        """The script was too short to be taken over. It keeps its exit status."""
        if os.getpid() == self._process:
            self._finish(is_failure(ending_error()))
            atexit._clear()

    def _finish(self, has_failed: bool) -> None:
        self._is_over = True
        self._recorder.stop()
        updates = self._finished_updates() or [passes for passes in self._updates.values() if passes]

        def make_lab() -> Lab:
            return Lab(
                self._models(),
                self._names,
                updates,
                self._start,
                list(self._run.optimizers),
                self._loading,
                time.monotonic() + self._handover.seconds,
                self._uses_compile,
                self._applies_plain_sum,
            )

        judge(self._runtime, make_lab if updates else None, self._handover, has_failed)
