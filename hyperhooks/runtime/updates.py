"""Follows gradients from the end of backward to the update that uses them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks._torch.autograd import in_backward
from hyperhooks.events import (
    AfterUpdate,
    BeforeUpdate,
    Clip,
    FinalGradients,
    GradientNorms,
    Param,
    Unscale,
    UpdateSkipped,
)
from hyperhooks.events.keepers import KEEPERS
from hyperhooks.events.model import gradients_of
from hyperhooks.events.norms import Reading
from hyperhooks.events.optimizers import trained_by
from hyperhooks.events.run import OptimizerFacts
from hyperhooks.runtime.hand_updates import WeightWitness
from hyperhooks.runtime.holdings import Holdings
from hyperhooks.runtime.host import Host
from hyperhooks.runtime.steps import Steps
from hyperhooks.runtime.unseen import UnseenSteps
from hyperhooks.tensors.norms import Norms
from hyperhooks.tensors.unwrap import local


class Updates:
    def __init__(self, runtime: Host, steps: Steps, unseen: UnseenSteps) -> None:
        self._runtime = runtime
        self._steps = steps
        self._unseen = unseen
        self._run = runtime.run
        self.scale: Tensor | None = None
        """The loss scale, from backward to the end of the step."""
        self.next_scale: Tensor | None = None
        self._loss: Tensor | None = None
        self.norms: GradientNorms | None = None
        # Optimizers are kept by id or weakly, so that none is kept alive.
        self._delivered: set[int] = set()
        self._stepped: set[int] = set()
        self._used_gradients: set[int] = set()
        self._unscaled: set[int] = set()
        self.holdings = Holdings(runtime.run, runtime.models)
        self._searched: WeakSet[Optimizer] = WeakSet()
        self.gradients_changed = False
        """The latest backward reached another number of parameters than the one before."""
        self._gradient_count = 0
        self.before_backward: list[Callable[[], None]] = []
        self.in_library = False
        """A library's code is running, which may step its optimizer once for each group, or not at all."""

    def register(self, optimizer: Optimizer, source: str | None = None) -> OptimizerFacts:
        if optimizer not in self._run.optimizers:
            self._run.optimizers[optimizer] = OptimizerFacts(source=source)
            self.holdings.forget()
            self._steps.wake_reasons.add("optimizer")
        return self._run.optimizers[optimizer]

    def start_step(self) -> None:
        self._loss = self.norms = self.scale = None
        self._stepped.clear()
        self._delivered.clear()
        self._unscaled.clear()
        self.holdings.forget()

    def optimizers_in_use(self) -> list[Optimizer]:
        return [optimizer for optimizer in list(self._run.optimizers) if self.holdings.of(optimizer)]

    def concerns_us(self, optimizer: Optimizer) -> bool:
        if self.in_library:
            return False
        if not self._run.discovers and not self.holdings.of(optimizer):
            self.holdings.forget()
            return bool(self.holdings.of(optimizer)) or id(optimizer) in self._runtime.given_optimizers
        return True

    def find_models(self) -> None:
        for optimizer in list(self._run.optimizers):
            if optimizer not in self._searched:
                self._searched.add(optimizer)
                self._runtime.models.find_for(optimizer)
                self.holdings.forget()

    def use_scale(self, scale: Tensor | float) -> None:
        is_tensor = isinstance(scale, Tensor)
        self.next_scale = torch.as_tensor(scale, device=None if is_tensor else "cpu").reshape(())

    def begin_backward(self, loss: Tensor | None) -> None:
        for prepare in self.before_backward:
            prepare()
        if self.next_scale is not None:
            self.scale, self.next_scale = self.next_scale, None
        earlier = self.norms.parameters if self.norms is not None and not self._stepped else ()
        if earlier and all(param.gradient is None for param in earlier):
            self._loss = None  # the loop has thrown those batches away
        if loss is not None:
            value = (
                local(loss.detach()).reshape(()).to(torch.promote_types(loss.dtype, torch.float32), copy=True)
            )
            self._loss = value if self._loss is None else value.add_(self._loss.to(value.device))
        self._delivered.clear()
        self._used_gradients.clear()
        self.holdings.forget()
        if not self._gradient_count:  # gradient hooks may do the update, and leave no gradient behind
            called = {call.root for call in self._steps.calls if not call.root.hidden_gradients}
            watched = self._runtime.models.parameters()
            self.expect_hand_update([param for param in watched if param.root in called and param.trainable])

    def measure(self, parameters: Sequence[Param], scaled: bool = True) -> GradientNorms:
        reached, gradients = gradients_of(parameters)
        scalars = {
            name: value for name, value in (("loss", self._loss), ("scale", self.scale)) if value is not None
        }
        norms = Norms(gradients, list(scalars.values()))
        names = list(scalars)

        def read() -> Reading:
            values, numbers = norms.result()
            found = dict(zip(names, numbers, strict=True))
            loss, scale = found.get("loss"), found.get("scale")
            if not scale:
                return values, loss, scale
            with np.errstate(all="ignore"):
                return values / scale if scaled else values, None if loss is None else loss / scale, scale

        return GradientNorms(reached, read, norms.readable, norms.on_host)

    def end_backward(self) -> GradientNorms:
        norms = self.measure_all()
        self.gradients_changed = len(norms.parameters) != self._gradient_count
        self._gradient_count = len(norms.parameters)
        return norms

    def measure_all(self) -> GradientNorms:
        """After backward, and again if the gradients are reduced or scaled later."""
        self.holdings.forget()  # FSDP has only now put its sharded parameters back
        self.norms = self.measure(self._runtime.models.parameters())
        return self.norms

    def await_update(self, norms: GradientNorms) -> None:
        if not self._run.in_schedule:
            self.expect_hand_update(norms.parameters)
            self._deliver_unheld_models(norms)

    def expect_hand_update(self, candidates: Sequence[Param]) -> None:
        """Until an optimizer is seen to step these parameters, the loop may be updating them itself."""
        optimizers = self._run.optimizers
        stepping = [optimizer for optimizer in list(optimizers) if optimizers[optimizer].updates]
        if self._run.in_schedule or not candidates or any(map(self.holdings.of, stepping)):
            return
        if free := [param for param in candidates if id(param.tensor) not in KEEPERS]:
            self._steps.witness = WeightWitness(free)

    def _deliver_unheld_models(self, norms: GradientNorms) -> None:
        in_use = self.optimizers_in_use()
        if in_use and any(facts.updates for facts in self._run.optimizers.values()):
            return  # they go along with an optimizer's own
        held = {param.root for optimizer in in_use for param in self.holdings.of(optimizer)}
        roots = {param.root for param in norms.parameters}
        if roots and not roots & held:
            parameters = [param for param in self._runtime.models.parameters() if param.root in roots]
            stamp = self._steps.stamp()
            self._runtime.emit(FinalGradients(*stamp, None, parameters, norms, self.scale))
            self._runtime.collector.release()

    def _deliver(self, optimizer: Optimizer) -> GradientNorms:
        """Tell the hooks, once, that this optimizer's gradients are final."""
        parameters = self.holdings.of(optimizer)
        scaled = self.scale is not None and id(optimizer) not in self._unscaled
        holds_all = len(parameters) == len(self._runtime.models.parameters())
        if not (holds_all or self._delivered or in_backward()):
            parameters = parameters + self.holdings.unheld()
        if self.norms is None or in_backward() or id(optimizer) in self._used_gradients:
            norms = self.measure(parameters, scaled)
        else:
            norms = self.norms if holds_all else self.norms.select(set(parameters))
        if id(optimizer) not in self._delivered:
            self._delivered.add(id(optimizer))
            stamp = self._steps.stamp()
            self._runtime.emit(
                FinalGradients(*stamp, optimizer, parameters, norms, self.scale if scaled else None)
            )
        return norms

    def deliver_leftovers(self) -> None:
        """The run ends between backward and update: in a trial of one pass, or because it saw a NaN."""
        norms = self.norms
        if norms is not None and norms.readable and (self._run.backwards == 1 or not norms.finite):
            for optimizer in self.optimizers_in_use():
                self._deliver(optimizer)

    def clip(self, tensors: Sequence[Tensor], limit: float, total_norm: Tensor | None) -> None:
        clipped = set(map(id, tensors))
        optimizers = [
            optimizer
            for optimizer, facts in list(self._run.optimizers.items())
            if not facts.inner
            and not clipped.isdisjoint(map(id, trained_by(optimizer)))
            and self.concerns_us(optimizer)
        ]
        # Gradients that an update has used, or that no backward has made yet, are not on their way to one.
        for optimizer in optimizers:
            if (self.norms is not None or in_backward()) and id(optimizer) not in self._used_gradients:
                self._deliver(optimizer)
        scaled = self.scale is not None and any(
            id(optimizer) not in self._unscaled for optimizer in optimizers
        )
        watched = (id(param.tensor) in clipped for param in self._runtime.models.parameters())
        if optimizers or not tensors or any(watched):
            self._runtime.emit(Clip(*self._steps.stamp(), tensors, limit, total_norm, scaled))

    def unscale(self, optimizer: Optimizer) -> None:
        self._unscaled.add(id(optimizer))
        self._runtime.emit(Unscale(*self._steps.stamp(), optimizer))

    def prepare(self, optimizer: Optimizer) -> GradientNorms:
        steps = self._steps
        self.register(optimizer).updates += 1
        self.find_models()
        is_fed = self._unseen.before_update(optimizer)
        if not steps.started:
            steps.begin_pass()
        elif id(optimizer) in self._stepped:
            norms, loss, scale = self.norms, self._loss, self.scale
            steps.start_step()  # no forward was seen between its two updates
            self.scale = scale
            if is_fed:  # or these numbers would stand in the record for every later step
                self.norms, self._loss = norms, loss
        self._runtime.open_record()
        steps.show_phase("update")
        norms = self._deliver(optimizer)
        for param in (*norms.parameters[:1], *norms.parameters[-1:]):
            param.root.trained = True
        self._stepped.add(id(optimizer))
        self._used_gradients.add(id(optimizer))
        return norms

    def before_update(self, optimizer: Optimizer, applies_gradients: bool) -> bool:
        """False if the optimizer is about to skip this update by itself, as fused ones do under a scaler."""
        norms = self.prepare(optimizer)
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is not None and norms.readable and not norms.finite and bool(found_inf):
            self.skipped(optimizer, norms)
            return False
        self.announce(optimizer, applies_gradients)
        return True

    def announce(self, optimizer: Optimizer, applies_gradients: bool) -> None:
        stamp = self._steps.stamp()
        parameters = self.holdings.of(optimizer)
        self._runtime.emit(BeforeUpdate(*stamp, optimizer, parameters, in_backward(), applies_gradients))
        self._runtime.collector.release()

    def after_update(self, optimizer: Optimizer) -> None:
        self._steps.count_update()
        self._runtime.emit(AfterUpdate(*self._steps.stamp(), optimizer, self.holdings.of(optimizer)))
        if self.norms is not None and not in_backward():
            self._unseen.after_update(optimizer, self.norms.parameters)
        self._settle()

    def skip_update(self, optimizer: Optimizer) -> None:
        self.skipped(optimizer, self.prepare(optimizer))

    def skipped(self, optimizer: Optimizer, norms: GradientNorms) -> None:
        self._steps.count_update()
        self._runtime.emit(UpdateSkipped(*self._steps.stamp(), optimizer, norms.loss_scale or 0.0))
        self._settle()

    def _settle(self) -> None:
        if not in_backward():
            self._runtime.collector.rows.flush(everything=True)
        self._runtime.collector.release()

    def loss(self) -> float | None:
        return self.norms.loss if self.norms is not None and self.norms.readable else None
