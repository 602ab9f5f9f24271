"""The live models and their recorded passes, and the one way in which experiments run them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from hyperhooks._torch.modules import named_parts, parts_in
from hyperhooks.events.model import unwrap
from hyperhooks.experiments.lab.graph import Key
from hyperhooks.experiments.lab.loading import Loading
from hyperhooks.experiments.lab.names import Names
from hyperhooks.experiments.lab.replay import Changes, Replay, Run
from hyperhooks.experiments.lab.state import State
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.tensors.random_state import (
    host_random_states,
    random_states,
    set_host_random_states,
    set_random_states,
)

_MOST_KINDS = 3


class Skip(Exception):
    """The experiment does not apply. Its argument is the reason."""


class Blind(Exception):
    """The experiment applies, but cannot be carried out. Its argument is the reason."""


@dataclass(frozen=True)
class Conditions:
    training: bool = True
    """Each module has the mode that it had in the pass. Otherwise all are in eval mode, with no dropout."""
    dtype: torch.dtype | None = None
    traced: bool = True
    compiled: bool = False
    backend: str | None = None
    """For compiled code, in place of the script's own."""


AS_TRAINED = Conditions()


@dataclass(eq=False)
class Lab:
    models: Sequence[Module]
    names: Names
    updates: list[list[Tape]]
    """The passes of the latest updates, oldest first."""
    start: State
    """The models before they were trained."""
    optimizers: Sequence[Optimizer]
    loading: Loading
    deadline: float
    """By `time.monotonic`."""
    uses_compile: bool = False
    applies_plain_sum: bool = True
    """The optimizer gets the gradients as backward has added them up."""
    tell_ranks: Callable[[Any], None] | None = None
    """Has the other ranks make the same run, as their collectives require."""

    def __post_init__(self) -> None:
        self.tapes = [tape for update in self.updates for tape in update]
        self.models = list(dict.fromkeys([*self.models, *(m for tape in self.tapes for m in tape.models)]))
        self.parts = list(dict.fromkeys(part for model in self.models for part in parts_in(model)))
        self.state = State(*self.models)
        self.baselines: dict[Tape, Any] = {}
        self.devices = {value.device for tape in self.tapes for value in (tape.loss, *tape.constants)}
        self._random, self._host_random = random_states(self.devices), host_random_states()

    @cached_property
    def kinds(self) -> list[Tape]:
        """The latest pass of each kind, such as a GAN's two. One with a finite loss, if there is any."""
        ranked = sorted(self.tapes, key=lambda tape: tape.has_finite_loss)
        return list({tape.place: tape for tape in ranked}.values())[-_MOST_KINDS:]

    @cached_property
    def is_sharded(self) -> bool:
        kinds = {kind.__name__ for part in self.parts for kind in type(part).__mro__}
        kinds |= {type(weight).__name__ for part in self.parts for weight in part.parameters(recurse=False)}
        return bool(kinds & {"FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine", "DTensor"})

    @cached_property
    def whole_models(self) -> list[Module]:
        """Those that are no part of another."""
        models = list(dict.fromkeys(map(unwrap, self.models)))
        inner = {part for model in models for name, part in named_parts(model) if name}
        return [model for model in models if model not in inner]

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def reset(self) -> None:
        self.state.restore()
        self.rewind()

    def rewind(self) -> None:
        set_random_states(self._random)
        set_host_random_states(self._host_random)

    def run(
        self,
        tape: Tape,
        conditions: Conditions = AS_TRAINED,
        *,
        changes: Changes | None = None,
        keep: Collection[Key] = (),
        gradients: Sequence[Key] | None = None,
        weights: Sequence[Tensor] = (),
        note: Callable[[Tensor], Any] | None = None,
        prepare: Callable[[], None] | None = None,
    ) -> Run:
        """Run a pass from the state and the random state that every run starts from.

        It keeps the values with the keys `keep`, and what `note` makes of each value. It takes the gradients
        of the values `gradients` and, by their ids, of `weights`. `prepare` may change the state first.
        """
        if self.seconds_left < 0:
            raise Blind("the time budget was used up")
        if self.tell_ranks is not None:
            self.tell_ranks((self.tapes.index(tape), conditions, gradients, bool(weights)))
        self.reset()
        tape.before.restore()
        if prepare is not None:
            prepare()
        for part in () if conditions.training else self.parts:
            part.training = False
        replay = Replay(self.names, conditions.dtype, changes, {*keep, *(gradients or ())}, note)
        needs_graph = gradients is not None or bool(weights) or tape.differentiates
        with torch.set_grad_enabled(needs_graph), self._surroundings(conditions):
            run = replay.play(tape, conditions.traced)
            wanted: dict[Key, Any] = {
                key: replay.edges[key] for key in gradients or () if key in replay.edges
            }
            wanted |= {id(weight): weight for weight in weights}
            if wanted:
                found = torch.autograd.grad(run.loss, list(wanted.values()), allow_unused=True)
                run.gradients = {key: it for key, it in zip(wanted, found, strict=True) if it is not None}
        run.loss = run.loss.detach()
        return run

    @contextlib.contextmanager
    def _surroundings(self, conditions: Conditions) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self.uses_compile:
                stance = "default" if conditions.compiled else "force_eager"
                stack.enter_context(torch.compiler.set_stance(stance, force_backend=conditions.backend))
            if conditions.dtype is not None and any(device.type != "cpu" for device in self.devices):
                # Or the graph would hold a wider copy of all weights on the device.
                stack.enter_context(torch.autograd.graph.save_on_cpu())
                stack.enter_context(_without_tf32())
            for part in self.parts if self.is_sharded else ():
                if reshard := getattr(part, "reshard", None):  # FSDP2 leaves that to a backward
                    stack.callback(reshard)
            yield


@contextlib.contextmanager
def _without_tf32() -> Iterator[None]:
    """cuDNN goes too: it has TF32 of its own, and its RNNs have no backward in eval mode."""
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "enabled", torch.backends.cudnn.enabled)
        torch.backends.cudnn.enabled = False
        # torch has an old and a new switch, and refuses to read the old one once the new one has been used.
        try:
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        except RuntimeError:
            matmul = torch.backends.cuda.matmul
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield
