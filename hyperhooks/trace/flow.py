"""Follows values through a pass: what does the loss depend on, and where was the gradient's way cut?"""

from __future__ import annotations

from typing import NamedTuple

from hyperhooks.trace.graph import Trace, once_per_trace
from hyperhooks.trace.loop import LoopLog
from hyperhooks.trace.model import Parameter
from hyperhooks.trace.ops import LOSS_SUFFIXES, Op
from hyperhooks.trace.parts import members, parts_of, unmoved


class Cut(NamedTuple):
    op: Op
    """The first on the way that has no gradient."""
    only_target: bool
    """From there on, the values serve only as the target of a loss."""

    @property
    def how(self) -> str:
        return self.op.grad_off or {"data": ".data"}.get(self.op.name, self.op.name)

    @property
    def has_no_derivative(self) -> bool:
        return not (self.op.floating or self.op.grad_off)

    def __str__(self) -> str:
        _, _, line, own_line = self.op.site
        return f"{self.how} at {line}" + ("" if own_line in (None, line) else f" (called from {own_line})")


def starving(log: LoopLog) -> list[Parameter]:
    """The parameters that are meant to learn, and have had no gradient yet."""
    by_hand = not any(optimizer.parameters for optimizer in log.optimizers)
    waiting = (p for p in log.parameters if p.trainable and p.first_gradient is None)
    return members(unmoved(p for p in waiting if p.in_optimizer or (by_hand and p.model and p.model.called)))


def possible_originals(suspects: list[Parameter], fed: list[Parameter]) -> dict[Parameter, list[Parameter]]:
    """For one matrix of each part, the trained ones that it may be a copy of, as a target network is."""
    found = {}
    for part in parts_of(suspects)[:32]:
        for own in [p for p in part.parameters if p.is_matrix and len(part.parameters) > 1][:1]:
            home, rest = part.model.part_of(own.name), own.name.partition(".")[2]
            alike = [p for p in fed if p.shape == own.shape]
            others = [p for p in alike if p.model is not part.model or part.model.part_of(p.name) != home]
            found[own] = sorted(others, key=lambda p: p.name.partition(".")[2] != rest)[:4]
    return found


def why_unseen(traces: list[Trace]) -> str | None:
    """Why these passes may not show all that ran, if so."""
    hidden = next((trace.hidden for trace in traces if trace.hidden), None)
    return hidden or (None if any(trace.traced for trace in traces) else "no pass could be traced")


@once_per_trace
def feeding_loss(trace: Trace) -> dict[Op, bool]:
    """The ops whose values reach the loss, each with whether they do so only as a target."""
    found = dict.fromkeys([*trace.losses, *trace.escapes], False)
    for op in reversed(trace.ops):
        if op in found:
            compares = op.needs_grad and op.name.endswith((*LOSS_SUFFIXES, "sub"))
            for earlier in op.inputs:
                as_target = found[op] or (compares and not earlier.needs_grad)
                found[earlier] = found.get(earlier, True) and as_target
    return found


def reached_from(trace: Trace, parameters: list[Parameter]) -> dict[Op, int]:
    """For each op, the parameters that a gradient could reach from its inputs, as one bit each."""
    bit_of = {parameter: 1 << index for index, parameter in enumerate(parameters)}
    bits: dict[Op, int] = {}
    for op in trace.ops:
        own = bit_of.get(op.parameter, 0) if op.parameter and op.needs_grad else 0
        for earlier in op.inputs:
            own |= bits.get(earlier, 0) if earlier.needs_grad else 0
        if own:
            bits[op] = own
    return bits


def cuts_of(traces: list[Trace], parameters: list[Parameter]) -> dict[Parameter, list[Cut]]:
    """For each of these parameters that the loss depends on, where its gradient is lost."""
    found: dict[Parameter, list[Cut]] = {}
    for trace in traces:
        feeding = feeding_loss(trace)
        for op, bits in reached_from(trace, parameters).items():
            while bits and op in feeding and not op.needs_grad:
                index = bits.bit_length() - 1
                bits ^= 1 << index
                found.setdefault(parameters[index], []).append(Cut(op, feeding[op]))
    return {parameter: _likeliest(cuts) for parameter, cuts in found.items()}


def _likeliest(cuts: list[Cut]) -> list[Cut]:
    """The likeliest first. A cut inside an `autograd.Function`, which has its own backward, counts least."""
    if any(not cut.only_target and "Function" not in cut.how for cut in cuts):
        cuts = [cut for cut in cuts if "Function" not in cut.how]
    return sorted(cuts, key=lambda cut: (cut.only_target, "Function" in cut.how))
