"""Reads gradients for the loop's log."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from hyperhooks._torch.autograd import operand_nodes, operator_of, saved_tensor
from hyperhooks._torch.tracing import transparent
from hyperhooks.capture.models import LiveOptimizers
from hyperhooks.capture.reads import loop_reads
from hyperhooks.events import Clip, FinalGradients, GradientNorms, Param
from hyperhooks.events.keepers import KEEPERS
from hyperhooks.events.optimizers import gradient_of, has_gradient, rate_of, trained_by
from hyperhooks.events.source import source_line
from hyperhooks.records import Stats
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.samples import sample
from hyperhooks.trace import Backward, Clipping, Optimizer, Parameter

_SMALLEST_SCALE = 8


def gradient_norms(tensors: Sequence[Tensor | None]) -> np.ndarray:
    """As they are now, with 0 for no gradient. `loop_reads` fills them in."""
    present = ((i, gradient_of(tensor)) for i, tensor in enumerate(tensors) if tensor is not None)
    gradients = {i: gradient for i, gradient in present if gradient is not None}
    norms = np.zeros(len(tensors))
    if gradients:
        loop_reads.norms(list(gradients.values()), partial(norms.put, list(gradients)))
    return norms


def norms_by_optimizer(optimizers: LiveOptimizers) -> dict[Optimizer, np.ndarray]:
    return {record: gradient_norms(trained_by(optimizer)) for optimizer, record in optimizers}


def note_norms(
    row: Backward, found: GradientNorms, parameters: dict[Param, Parameter], optimizers: LiveOptimizers
) -> None:
    """Fills in what a backward pass has left. The models' gradients have been measured already."""
    row.scale, measured = found.loss_scale, found.by_parameter.items()
    row.model_norms = {parameters[p]: norm * (row.scale or 1) for p, norm in measured if p in parameters}
    for optimizer, record in optimizers:
        held, members = trained_by(optimizer), record.parameters
        bare = [t if p.model is None else None for t, p in zip(held, members, strict=True)]
        norms = row.after[record] = gradient_norms(bare)
        if any(tensor is not None and has_gradient(tensor) for tensor in bare):
            loop_reads.settle()
        norms += [row.model_norms.get(parameter, 0) for parameter in members]
        if norms.any() and (values := sample(held[norms.nonzero()[0][-1]], 4096)) is not None:
            loop_reads.stats(values, partial(_keep_checksum, row, record))


def _keep_checksum(row: Backward, optimizer: Optimizer, stats: Stats) -> None:
    row.weights[optimizer] = stats.checksum


def read_clipping(event: Clip, optimizers: LiveOptimizers) -> Clipping:
    clipped, source = set(map(id, event.tensors)), source_line(own_code=True)
    row = Clipping(event.limit, event.step, source=source, scaled=event.scaled, is_empty=not clipped)
    for optimizer, record in optimizers:
        pairs = zip(trained_by(optimizer), record.parameters, strict=False)
        row.parameters.update({p: has_gradient(t) for t, p in pairs if id(t) in clipped})
    if event.total_norm is None:
        row.before = norms_by_optimizer(optimizers)
    else:
        loop_reads.stats(event.total_norm, lambda stats: setattr(row, "total_norm", stats.max or 0.0))
    return row


def scale_by_hand(loss: Tensor | None) -> float | None:
    """The constant in `(loss * 1024).backward()`, also if that is then divided for accumulation."""
    node: Any = None if loss is None else loss.grad_fn
    for _ in range(3):
        if node is None or operator_of(node) not in ("mul", "div"):
            return None
        if operator_of(node) == "mul" and operand_nodes(node)[-1] is None:
            factor = saved_tensor(node, "other")
            value = tensor_stats(factor).max if type(factor) is Tensor and factor.numel() == 1 else None
            if value is not None and value >= _SMALLEST_SCALE:
                return value
        node = operand_nodes(node)[0]
    return None


@transparent
def _note_use(parameter: Parameter, gradient: Tensor | None) -> None:
    if gradient is not None:
        parameter.zero_filled = False


def await_gradient(parameter: Parameter, copy: Tensor) -> None:
    """A replica's copy of a weight shows what the weight itself cannot: whether backward has reached it."""
    if parameter.first_gradient is None and copy.requires_grad:
        parameter.zero_filled = True
        copy.register_hook(partial(_note_use, parameter))


def count_zero_gradients(event: FinalGradients, parameters: dict[Param, Parameter]) -> None:
    norms = event.norms
    if norms.readable and norms.finite and (event.optimizer is not None or not event.micro):
        moves = event.optimizer is None or any(rate_of(group) != 0 for group in event.optimizer.param_groups)
        for param, norm in norms.by_parameter.items():
            if (parameter := parameters.get(param)) is not None:
                parameter.has_signal |= norm != 0
                parameter.zero_filled &= not parameter.has_signal
                parameter.zero_updates += moves and not parameter.has_signal
        for param in event.parameters if KEEPERS else ():
            if param in parameters and _is_judged_elsewhere(param.tensor):
                parameters[param].has_signal = True


def _is_judged_elsewhere(tensor: Tensor | None) -> bool:
    """The rank with the start of a gradient judges it. The rest may rightly be zero, as unused rows are."""
    keeper = KEEPERS.get(id(tensor))
    if tensor is None or keeper is None or keeper.final is None or not has_gradient(tensor):
        return False
    return id(tensor) not in keeper.final or keeper.final[id(tensor)].start > 0
