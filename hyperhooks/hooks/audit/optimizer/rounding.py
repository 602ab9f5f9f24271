"""Finds 16-bit weights whose updates are too small for their dtype to hold."""

from __future__ import annotations

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.collector.context import Context
from hyperhooks.events import AfterUpdate, BeforeUpdate, Hook, Param, Wake
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.optimizer.holdings import name_of, rate_of, source_of
from hyperhooks.hooks.audit.parts import listed
from hyperhooks.sampling import spread
from hyperhooks.tensors.unwrap import PLAIN_TYPES, dtype_name, local

ROUNDS_AWAY = Code(
    "update-rounds-away", Severity.WARNING, "these weights keep their values, whatever their gradients say."
)
_HALF = (torch.float16, torch.bfloat16)
_UPDATES = 6
_MOST_TENSORS = 32
_MOST_ELEMENTS = 256
_STUCK_SHARE_OF_TENSOR, _STUCK_SHARE_OF_ALL = 0.9, 0.75
_MOMENTS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}


def _sample(tensor: Tensor | None) -> Tensor | None:
    values = None if tensor is None else local(tensor)
    if type(values) not in PLAIN_TYPES or values is None or values.layout is not torch.strided:
        return None
    if values.is_meta or not values.numel():
        return None
    values = values.detach()
    while not values.is_contiguous() and values.dim() > 1:
        values = values[0]
    # An odd stride does not stay in one column.
    return values.reshape(-1)[:: values.numel() // _MOST_ELEMENTS | 1][:_MOST_ELEMENTS].clone()


@dataclass
class _Samples:
    parameters: list[Param]
    sizes: list[int]
    values: Tensor
    fed: Tensor
    """In how many updates each element had a gradient."""
    moved: Tensor
    pushes: Tensor
    """The sum of each element's gradient magnitudes."""

    @classmethod
    def take(cls, parameters: list[Param]) -> _Samples | None:
        found = {p: values for p in parameters if (values := _sample(p.tensor)) is not None}
        if not found:
            return None
        sizes = [len(values) for values in found.values()]
        values = _joined(list(found.values()))
        zeros = torch.zeros_like(values)
        return cls(list(found), sizes, values, zeros, zeros.bool(), zeros.clone())

    def read(self, tensors: list[Tensor | None]) -> Tensor:
        """With zeros for a gradient that is missing or sparse."""
        samples = zip(map(_sample, tensors), self.sizes, strict=True)
        blank = self.values.new_zeros(_MOST_ELEMENTS)
        return _joined([blank[:size] if s is None or len(s) != size else s for s, size in samples])


def _joined(samples: list[Tensor]) -> Tensor:
    return torch.cat([sample.to(samples[0].device, torch.float32) for sample in samples])


@dataclass
class _Watch:
    rate: float = 0.0
    peak: float = 0.0
    rates: list[float] = field(default_factory=list)
    samples: _Samples | None = None
    done: bool = False


class RoundingCheck(Hook):
    checks = (ROUNDS_AWAY.slug,)

    def __init__(self) -> None:
        self._watches: WeakKeyDictionary[Optimizer, _Watch] = WeakKeyDictionary()

    def on_wake(self, event: Wake, context: Context) -> None:
        if "unfreeze" in event.reasons:
            self._watches.clear()

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        optimizer = event.optimizer
        if (watch := self._watches.get(optimizer)) is None:
            watch = self._watches[optimizer] = _Watch()
            if not any(_is_half(param) for param in event.parameters):
                context.skip("no trained weight has 16 bits")
                watch.done = True
        if watch.done:
            if all(other in self._watches and self._watches[other].done for other in context.run.optimizers):
                context.sleep()
            return
        if not self._is_warm(optimizer, watch) and watch.samples is None:
            return context.blind("the learning rate was still warming up")
        if watch.samples is None:
            context.blind(f"the run had fewer than {_UPDATES} updates at its full rate")
            watch.samples = _Samples.take(_choose([p for p in event.parameters if _is_half(p)]))
            watch.done = watch.samples is None
        if (samples := watch.samples) is not None:
            pushes = samples.read([param.gradient for param in samples.parameters]).abs()
            samples.fed += pushes > 0
            samples.pushes += pushes

    def _is_warm(self, optimizer: Optimizer, watch: _Watch) -> bool:
        """Small updates are lost in every warm-up, and that does no harm."""
        groups = optimizer.param_groups
        earlier, watch.rate = watch.rate, max((rate_of(group) or 0 for group in groups), default=0)
        watch.peak = max(watch.peak, watch.rate)
        planned = max(rate_of(group, "max_lr") or rate_of(group, "initial_lr") or 0 for group in groups)
        if planned:
            return watch.rate >= 0.8 * planned or 0.25 * planned <= watch.rate < watch.peak
        return 0 < watch.rate <= earlier

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        watch = None if event.optimizer is None else self._watches.get(event.optimizer)
        if event.optimizer is None or watch is None or (samples := watch.samples) is None:
            return
        samples.moved |= samples.read([param.tensor for param in samples.parameters]) != samples.values
        watch.rates.append(watch.rate)
        if len(watch.rates) == _UPDATES:
            watch.samples, watch.done = None, True
            self._judge(event.optimizer, samples, watch, context)

    def _judge(self, optimizer: Optimizer, samples: _Samples, watch: _Watch, context: Context) -> None:
        fed, pushes = (samples.fed >= _UPDATES / 2).cpu(), samples.pushes.cpu()
        # What is only rounding noise, as the gradient of a key's bias is, may well be lost.
        fed &= pushes > 1e-3 * pushes[fed].median()
        rates = {id(t): rate_of(group) for group in optimizer.param_groups for t in group["params"]}
        fed &= torch.cat([torch.full((n,), bool(rates.get(id(p.tensor)))) for p, n in _sized(samples)])
        if not fed.any():
            return context.blind("the sampled weights had no gradients")
        still = fed & ~samples.moved.cpu()
        shares = zip(samples.parameters, still.split(samples.sizes), fed.split(samples.sizes), strict=True)
        counts = {param: (int(lost.sum()), int(count.sum())) for param, lost, count in shares}
        overall = int(still.sum()) / int(fed.sum())
        least = _STUCK_SHARE_OF_ALL if overall >= _STUCK_SHARE_OF_ALL else _STUCK_SHARE_OF_TENSOR
        stuck = [
            param
            for (param, size), (lost, count) in zip(_sized(samples), counts.values(), strict=True)
            if count >= min(size, 4) and lost >= least * count
        ]
        if not stuck:
            return context.passed()
        lost = sum(counts[param][0] for param in stuck)
        self._report(
            optimizer, stuck, overall, _may_compensate(optimizer, stuck, lost, watch), watch, context
        )

    def _report(
        self,
        optimizer: Optimizer,
        stuck: list[Param],
        share: float,
        unsure: bool,
        watch: _Watch,
        context: Context,
    ) -> None:
        names = [param.name for param in stuck]
        dtype = dtype_name(stuck[0].tensor.dtype)  # type: ignore[union-attr]
        message = (
            f"{_UPDATES} steps of {name_of(optimizer, context.run)} at a rate of {max(watch.rates):.2g} left "
            f"{listed(names)} as they were: each update is under half the spacing of {dtype}.\n"
            f"Of all sampled {dtype} weights with a gradient, {share:.0%} did not move."
        )
        if unsure:
            message += "\nThis optimizer may make up for that, by stochastic rounding or in its own state."
            context.skip("the optimizer may keep small updates in its own state")
        finding = ROUNDS_AWAY.finding(
            message,
            severity=Severity.INFO if unsure else Severity.WARNING,
            phase="update",
            owner_fqn=names[0],
            facts={
                "parameters": names,
                "dtype": dtype,
                "share": share,
                "source": source_of(optimizer, context.run),
            },
            remediation="keep the trained weights in float32 and use autocast, or use an optimizer with "
            "Kahan summation or stochastic rounding.",
        )
        context.report(finding)


def _sized(samples: _Samples) -> list[tuple[Param, int]]:
    return list(zip(samples.parameters, samples.sizes, strict=True))


def _is_half(param: Param) -> bool:
    tensor = param.tensor
    return tensor is not None and tensor.dtype in _HALF and tensor.requires_grad


def _choose(parameters: list[Param]) -> list[Param]:
    """One of each kind, such as `layers.#.norm.weight`, and then others from all over the model."""
    kinds = {"".join(c for c in param.name if not c.isdigit()): param for param in reversed(parameters)}
    chosen = set(spread(list(kinds.values()), _MOST_TENSORS))
    chosen.update(spread(parameters, max(2, _MOST_TENSORS - len(chosen))))
    return [param for param in parameters if param in chosen]


def _may_compensate(optimizer: Optimizer, stuck: list[Param], elements: int, watch: _Watch) -> bool:
    """Whether weights that stand still for a few steps may yet follow their gradients in the long run."""
    if type(optimizer).__module__.startswith(("torch.optim.", "transformers.")):
        return False
    tensor = stuck[0].tensor
    state = {} if tensor is None else optimizer.state.get(tensor, {})
    if tensor is None or "exp_avg" not in state or not set(state) <= _MOMENTS:
        return True
    # Rounded at random, so many elements would be expected to have moved.
    return elements * sum(watch.rates) / torch.finfo(tensor.dtype).eps < 30
