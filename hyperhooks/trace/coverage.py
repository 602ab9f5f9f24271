"""Holds what the optimizers step against what gets gradients."""

from __future__ import annotations

from dataclasses import dataclass

from hyperhooks.trace.loop import LoopLog, Optimizer
from hyperhooks.trace.model import Parameter
from hyperhooks.trace.parts import Part, members, size_of, unmoved, witnesses

TOO_SHORT = "the run was too short to tell whether parameters outside the optimizer change"
_STEPS_TO_PROVE, _STEPS_AT_END = 6, 3
"""Six steps are more than a GAN's critic takes before the generator's turn."""


@dataclass
class Coverage:
    optimizer: Optimizer
    left_out: list[Part]
    """They get gradients, no optimizer holds them, and they have been seen not to change."""
    unproven: list[Parameter]
    """Their values have to be read for longer, to tell that of further parts."""
    trained: list[Parameter]
    stale: list[Parameter]
    """The optimizer's tensors that no model in use has, and that get no gradient."""
    bare: list[Parameter]
    """Those that no model has, but that do get one."""

    @property
    def steps_copies(self) -> bool:
        """Whether the optimizer steps copies of the model's weights, such as float32 master weights."""
        return bool(self.bare) and size_of(self.bare) == size_of(members(self.left_out))

    @property
    def is_wrapped(self) -> bool:
        """Whether the whole model was sharded or copied after the optimizer was made."""
        parameters = members(self.left_out)
        if not (self.stale and parameters):
            return False
        if any(p.sharded for p in parameters) and not any(p.sharded for p in self.stale):
            return True
        is_whole = any(len(part.parameters) == len(part.model.parameters) for part in self.left_out)
        several = len({part.model.part_of(p.name) for part in self.left_out for p in part.parameters}) > 1
        return not (self.trained or self.bare) and (is_whole or several)


def coverage_of(log: LoopLog, final: bool) -> Coverage | None:
    """None before the first update."""
    stepping = [optimizer for optimizer in log.optimizers if optimizer.updates]
    if not stepping:
        return None
    optimizer = max(
        stepping, key=lambda item: (item.updates[-1].step, any(p.model is None for p in item.parameters))
    )
    parts = unmoved(p for p in log.parameters if p.first_gradient is not None and not p.in_optimizer)
    needed = _STEPS_AT_END if final else _STEPS_TO_PROVE
    left_out = [part for part in parts if max(parameter.readings for parameter in part.parameters) >= needed]
    unproven = witnesses(members(parts)) if len(left_out) < min(len(parts), 32) else []
    # An optimizer with no gradient at all may hold a model that the loop has put aside for a copy.
    held = optimizer.parameters
    is_fed = any(parameter.has_gradient for parameter in held)
    in_use = [
        m
        for m in log.models
        if not m.gone and ((is_fed and m.trained) or any(p.has_gradient for p in m.parameters))
    ]
    trained = [p for model in in_use for p in model.parameters if p.in_optimizer and p.trainable]
    foreign = [parameter for parameter in held if parameter.model not in in_use]
    stale, bare = ([p for p in foreign if p.has_gradient == fed] for fed in (False, True))
    return Coverage(optimizer, left_out, unproven, trained, stale, bare)
