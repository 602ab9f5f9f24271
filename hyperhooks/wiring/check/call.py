"""The experiments of `hyperhooks check`, called from Python."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from hyperhooks.collector.triage import Triage
from hyperhooks.experiments.lab.laboratory import Lab
from hyperhooks.experiments.lab.loading import Loading
from hyperhooks.experiments.lab.names import Names
from hyperhooks.experiments.lab.recorder import Recorder
from hyperhooks.experiments.lab.state import Backup, State
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.experiments.runner import NONE_RAN, run_all
from hyperhooks.experiments.uncompile import compiled_parts
from hyperhooks.findings import Check, Finding, Lapse, Status, Verdict, verdict_of
from hyperhooks.tensors.random_state import (
    host_random_states,
    random_states,
    set_host_random_states,
    set_random_states,
)
from hyperhooks.tensors.unwrap import PLAIN_TYPES, readable
from hyperhooks.wiring import session as sessions

_UPDATES = 2


@dataclass(frozen=True)
class Checked:
    findings: list[Finding]
    checks: list[Check]

    @property
    def lapses(self) -> list[Lapse]:
        return [NONE_RAN] if all(check.status is Status.SKIPPED for check in self.checks) else []

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, self.lapses)

    def __str__(self) -> str:
        lines = [f"{check.name}: {check.status} {check.reason}".rstrip() for check in self.checks]
        return "\n\n".join([*map(str, self.findings), "\n".join(lines)])


def check(
    model: Module,
    batch: Any,
    loss: Callable[[Any, Any], Tensor],
    optimizer: Optimizer | None = None,
    *,
    accumulate: int = 1,
    seconds: float = 60,
) -> Checked:
    """Experiment on `loss(model, batch)`, and leave the model and the random state as they were.

    `batch` is one batch, or a DataLoader or an iterator of them. Only several batches can show state that is
    carried between them, and micro-batches that weigh unevenly: `accumulate` of them make one update.
    """
    if not isinstance(model, Module):
        raise TypeError(f"hyperhooks.check: `model` must be a Module, not {model!r:.80}.")
    if accumulate < 1:
        raise ValueError(f"hyperhooks.check: `accumulate` must be at least 1, not {accumulate}.")
    names, loading, start = Names(lambda: [model]), Loading(), State(model)
    uses_compile = bool(compiled_parts(model))
    with _left_as_it_is(model, start):
        with torch.compiler.set_stance("force_eager") if uses_compile else contextlib.nullcontext():
            tapes = _record(model, _batches(batch, loading, _UPDATES * accumulate), loss, names)
        updates = [tapes[first : first + accumulate] for first in range(0, len(tapes), accumulate)]
        optimizers = [] if optimizer is None else [optimizer]
        lab = Lab(
            [model], names, updates, start, optimizers, loading, time.monotonic() + seconds, uses_compile
        )
        results = list(run_all(lab))
    findings = Triage([]).admit([finding for _, found in results for finding in found])
    return Checked(findings, [outcome for outcome, _ in results])


def _batches(batch: Any, loading: Loading, count: int) -> Iterator[Any]:
    for item in itertools.islice(batch if isinstance(batch, (DataLoader, Iterator)) else [batch] * 2, count):
        if isinstance(batch, DataLoader):
            loading.note(item, batch)
        yield item


def _record(
    model: Module, batches: Iterator[Any], loss: Callable[[Any, Any], Tensor], names: Names
) -> list[Tape]:
    recorder, tapes = Recorder(names), []
    recorder.start()
    try:
        with torch.enable_grad():
            for batch in batches:
                result = loss(model, batch)
                tape = recorder.cut(result) if isinstance(result, Tensor) and result.numel() == 1 else None
                if tape is None:
                    raise ValueError(
                        "hyperhooks.check: `loss` must return one number that the model has led to."
                    )
                tapes.append(tape)
    finally:
        recorder.stop()
    if not tapes:
        raise ValueError("hyperhooks.check: `batch` gave no batch.")
    return tapes


@contextlib.contextmanager
def _left_as_it_is(model: Module, start: State) -> Iterator[None]:
    """A run that is being watched hears nothing of the experiments."""
    states, host_states = random_states({it.device for it in model.parameters()}), host_random_states()
    # A forward may write to these too, as to a codebook or to a queue that is too large for a `State`.
    tensors = (it for it in (*model.parameters(), *model.buffers()) if type(it) in PLAIN_TYPES)
    backup = Backup(it for it in tensors if it.layout is torch.strided and readable(it) is not None)
    session = sessions.current()
    runtime = session.runtime if session and not session.runtime.busy else None
    if runtime is not None:
        runtime.busy = True
    try:
        yield
    finally:
        start.restore()
        backup.restore()
        set_random_states(states)
        set_host_random_states(host_states)
        if runtime is not None:
            runtime.busy = runtime.stopped
