"""Follows gradients from the end of backward to the update that uses them."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks._torch.autograd import in_backward
from hyperhooks._torch.training import takes_step_hooks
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
from hyperhooks.events.keepers import KEEPERS, Keeper
from hyperhooks.events.model import gradients_of
from hyperhooks.events.norms import Reading
from hyperhooks.events.optimizers import trained_by
from hyperhooks.events.run import OptimizerFacts
from hyperhooks.runtime.hand_updates import WeightWitness
from hyperhooks.runtime.host import Host
from hyperhooks.runtime.steps import Steps
from hyperhooks.runtime.unseen import UnseenSteps
from hyperhooks.tensors.norms import Norms
from hyperhooks.tensors.unwrap import local


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper, which is the one that really steps."""
    while not takes_step_hooks(optimizer) or "param_groups" not in vars(optimizer):
        inner = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer"))
        if hasattr(inner, "__dict__") and not isinstance(inner, Optimizer):
            inner = vars(inner).get("optimizer")  # a library's wrapper lies between
        if not isinstance(inner, Optimizer):
            break
        optimizer = inner
    return optimizer


def _as_norms(total: Tensor | float) -> GradientNorms:
    if not isinstance(total, Tensor):
        return GradientNorms((), lambda: (np.array([total], float), None, None), on_host=True)
    copy = Norms([], [total])
    return GradientNorms((), lambda: (np.array(copy.result()[1]), None, None), on_host=copy.on_host)


class KeptUpdate(NamedTuple):
    keeper: Keeper
    optimizer: Optimizer
    norms: GradientNorms
    announced: bool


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
        self._norms: GradientNorms | None = None
        # Optimizers are kept by id or weakly, so that none is kept alive.
        self._delivered: set[int] = set()
        self._stepped: set[int] = set()
        self._used_gradients: set[int] = set()
        self._unscaled: set[int] = set()
        self._searched: WeakSet[Optimizer] = WeakSet()
        self._holdings: dict[int, list[Param]] = {}
        self._by_tensor: dict[int, Param] | None = None
        self._whole_holdings: WeakKeyDictionary[Optimizer, tuple[list[int], list[Param], list[Param]]]
        self._whole_holdings = WeakKeyDictionary()
        self.gradients_changed = False
        """The latest backward reached another number of parameters than the one before."""
        self._gradient_count = 0
        self.before_backward: list[Callable[[], None]] = []
        self.in_library = False
        """A library's code is running, which may step its optimizer once for each group, or not at all."""

    def register(self, optimizer: Optimizer, source: str | None = None) -> OptimizerFacts:
        if optimizer not in self._run.optimizers:
            self._run.optimizers[optimizer] = OptimizerFacts(source=source)
            self._holdings.pop(id(optimizer), None)
            self._steps.wake_reasons.add("optimizer")
        return self._run.optimizers[optimizer]

    def start_step(self) -> None:
        self._loss = self._norms = self.scale = None
        self._stepped.clear()
        self._delivered.clear()
        self._unscaled.clear()
        self._forget_holdings()

    def _forget_holdings(self) -> None:
        self._holdings.clear()
        self._by_tensor = None

    def parameters_of(self, optimizer: Optimizer) -> list[Param]:
        if id(optimizer) not in self._holdings:
            self._holdings[id(optimizer)] = self._find_holding(optimizer)
        return self._holdings[id(optimizer)]

    def _find_holding(self, optimizer: Optimizer) -> list[Param]:
        tensors, watched = list(map(id, trained_by(optimizer))), self._runtime.models.parameters()
        earlier = self._whole_holdings.get(optimizer)
        if earlier is not None and earlier[0] == tensors and earlier[1] is watched:
            return earlier[2]
        if self._by_tensor is None:
            self._by_tensor = {id(param.tensor): param for param in watched}
        holding = [param for param in map(self._by_tensor.get, tensors) if param is not None]
        # A tensor that is missing may only be swapped out for now, as FSDP's are during forward.
        if len(holding) == len(tensors):
            self._whole_holdings[optimizer] = (tensors, watched, holding)
        return holding

    def optimizers_in_use(self) -> list[Optimizer]:
        return [optimizer for optimizer in list(self._run.optimizers) if self.parameters_of(optimizer)]

    def concerns_us(self, optimizer: Optimizer) -> bool:
        if self.in_library:
            return False
        if not self._run.discovers and not self.parameters_of(optimizer):
            self._forget_holdings()
            return bool(self.parameters_of(optimizer)) or id(optimizer) in self._runtime.given_optimizers
        return True

    def find_models(self) -> None:
        for optimizer in list(self._run.optimizers):
            if optimizer not in self._searched:
                self._searched.add(optimizer)
                self._runtime.models.find_for(optimizer)
                self._forget_holdings()

    def use_scale(self, scale: Tensor | float) -> None:
        is_tensor = isinstance(scale, Tensor)
        self.next_scale = torch.as_tensor(scale, device=None if is_tensor else "cpu").reshape(())

    def begin_backward(self, loss: Tensor | None) -> None:
        for prepare in self.before_backward:
            prepare()
        if self.next_scale is not None:
            self.scale, self.next_scale = self.next_scale, None
        earlier = self._norms.parameters if self._norms is not None and not self._stepped else ()
        if earlier and all(param.gradient is None for param in earlier):
            self._loss = None  # the loop has thrown those batches away
        if loss is not None:
            value = (
                local(loss.detach()).reshape(()).to(torch.promote_types(loss.dtype, torch.float32), copy=True)
            )
            self._loss = value if self._loss is None else value.add_(self._loss.to(value.device))
        self._delivered.clear()
        self._used_gradients.clear()
        self._forget_holdings()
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
        # FSDP has only now put its sharded parameters back.
        self._forget_holdings()
        self._norms = self.measure(self._runtime.models.parameters())
        self.gradients_changed = len(self._norms.parameters) != self._gradient_count
        self._gradient_count = len(self._norms.parameters)
        return self._norms

    def measure_again(self) -> GradientNorms:
        """The gradients have been reduced or scaled since backward ended."""
        self._forget_holdings()
        self._norms = self.measure(self._runtime.models.parameters())
        return self._norms

    def await_update(self, norms: GradientNorms) -> None:
        if not self._run.in_schedule:
            self.expect_hand_update(norms.parameters)
            self._deliver_unheld_models(norms)

    def expect_hand_update(self, candidates: Sequence[Param]) -> None:
        """Until an optimizer is seen to step these parameters, the loop may be updating them itself."""
        optimizers = self._run.optimizers
        stepping = [optimizer for optimizer in list(optimizers) if optimizers[optimizer].updates]
        if self._run.in_schedule or not candidates or any(map(self.parameters_of, stepping)):
            return
        if free := [param for param in candidates if id(param.tensor) not in KEEPERS]:
            self._steps.witness = WeightWitness(free)

    def _deliver_unheld_models(self, norms: GradientNorms) -> None:
        in_use = self.optimizers_in_use()
        if in_use and any(facts.updates for facts in self._run.optimizers.values()):
            return  # they go along with an optimizer's own
        held = {param.root for optimizer in in_use for param in self.parameters_of(optimizer)}
        roots = {param.root for param in norms.parameters}
        if roots and not roots & held:
            parameters = [param for param in self._runtime.models.parameters() if param.root in roots]
            stamp = self._steps.stamp()
            self._runtime.emit(FinalGradients(*stamp, None, parameters, norms, self.scale))
            self._runtime.collector.release()

    def _deliver(self, optimizer: Optimizer) -> GradientNorms:
        """Tell the hooks, once, that this optimizer's gradients are final."""
        parameters = self.parameters_of(optimizer)
        scaled = self.scale is not None and id(optimizer) not in self._unscaled
        holds_all = len(parameters) == len(self._runtime.models.parameters())
        if not (holds_all or self._delivered or in_backward()):
            parameters = parameters + self._unheld()
        if self._norms is None or in_backward() or id(optimizer) in self._used_gradients:
            norms = self.measure(parameters, scaled)
        else:
            norms = self._norms if holds_all else self._norms.select(set(parameters))
        if id(optimizer) not in self._delivered:
            self._delivered.add(id(optimizer))
            stamp = self._steps.stamp()
            self._runtime.emit(
                FinalGradients(*stamp, optimizer, parameters, norms, self.scale if scaled else None)
            )
        return norms

    def deliver_leftovers(self) -> None:
        """The run ends between backward and update: in a trial of one pass, or because it saw a NaN."""
        norms = self._norms
        if norms is not None and norms.readable and (self._run.backwards == 1 or not norms.finite):
            for optimizer in self.optimizers_in_use():
                self._deliver(optimizer)

    def _unheld(self) -> list[Param]:
        held = {param for optimizer in list(self._run.optimizers) for param in self.parameters_of(optimizer)}
        if len(held) == len(self._runtime.models.parameters()):
            return []
        trained = (root for root in self._run.roots if root.trained)
        return [
            param for root in trained for param in root.parameters if param not in held and param.trainable
        ]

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
            if (self._norms is not None or in_backward()) and id(optimizer) not in self._used_gradients:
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

    def _prepare(self, optimizer: Optimizer) -> GradientNorms:
        steps = self._steps
        self.register(optimizer).updates += 1
        self.find_models()
        is_fed = self._unseen.before_update(optimizer)
        if not steps.started:
            steps.begin_pass()
        elif id(optimizer) in self._stepped:
            norms, loss, scale = self._norms, self._loss, self.scale
            steps.start_step()  # no forward was seen between its two updates
            self.scale = scale
            if is_fed:  # or these numbers would stand in the record for every later step
                self._norms, self._loss = norms, loss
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
        norms = self._prepare(optimizer)
        found_inf = getattr(optimizer, "found_inf", None)
        if found_inf is not None and norms.readable and not norms.finite and bool(found_inf):
            self._skipped(optimizer, norms)
            return False
        self._announce(optimizer, applies_gradients)
        return True

    def _announce(self, optimizer: Optimizer, applies_gradients: bool) -> None:
        stamp = self._steps.stamp()
        parameters = self.parameters_of(optimizer)
        self._runtime.emit(BeforeUpdate(*stamp, optimizer, parameters, in_backward(), applies_gradients))
        self._runtime.collector.release()

    def before_kept_update(self, keepers: Sequence[Keeper]) -> list[KeptUpdate]:
        """A library is about to unscale and clip the gradients that it keeps, and to apply or skip them."""
        found = ((keeper, keeper.optimizer()) for keeper in keepers)
        pairs = [(keeper, item) for keeper, item in found if item is not None and self.concerns_us(item)]
        pending = []
        with contextlib.ExitStack() as stack:
            for keeper, _ in pairs:
                stack.enter_context(keeper.final_gradients())
            if pairs and self._norms is not None:
                self.measure_again()
            for keeper, optimizer in pairs:
                norms = self._prepare(optimizer)
                overflows = norms.readable and not norms.finite and norms.loss_scale is not None
                if not overflows:
                    self._announce(optimizer, applies_gradients=False)
                pending.append(KeptUpdate(keeper, optimizer, norms, not overflows))
        self.in_library |= bool(pending)
        return pending

    def leave_library(self, _: object = None) -> None:
        self.in_library = False

    def after_kept_update(self, pending: list[KeptUpdate], result: Any) -> None:
        self.leave_library()
        for keeper, optimizer, norms, announced in pending:
            applied, overall = keeper.outcome(result)
            if not applied:
                overall = math.inf if norms.finite else None  # another rank has the bad gradient
            if overall is not None:
                norms.overall = _as_norms(overall)
            if not applied:
                self._skipped(optimizer, norms)
                continue
            if not announced:
                self._announce(optimizer, applies_gradients=False)
            self.after_update(optimizer)

    def after_update(self, optimizer: Optimizer) -> None:
        self._steps.count_update()
        self._runtime.emit(AfterUpdate(*self._steps.stamp(), optimizer, self.parameters_of(optimizer)))
        if self._norms is not None and not in_backward():
            self._unseen.after_update(optimizer, self._norms.parameters)
        self._settle()

    def skip_update(self, optimizer: Optimizer) -> None:
        self._skipped(optimizer, self._prepare(optimizer))

    def _skipped(self, optimizer: Optimizer, norms: GradientNorms) -> None:
        self._steps.count_update()
        self._runtime.emit(UpdateSkipped(*self._steps.stamp(), optimizer, norms.loss_scale or 0.0))
        self._settle()

    def _settle(self) -> None:
        if not in_backward():
            self._runtime.collector.rows.flush(everything=True)
        self._runtime.collector.release()

    def loss(self) -> float | None:
        return self._norms.loss if self._norms is not None and self._norms.readable else None
