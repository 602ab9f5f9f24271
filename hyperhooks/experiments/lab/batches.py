"""Tells whether a batch is known not to continue the one before it."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import Value, ancestors
from hyperhooks.experiments.lab.nested import mapped
from hyperhooks.experiments.lab.sequences import shifts_of
from hyperhooks.experiments.lab.tape import Tape

_DRAWS = frozenset({"rand", "randn", "randint", "randperm", "multinomial", "normal", "bernoulli", "poisson"})


def why_unrelated(base: Baseline, earlier: Tape) -> str | None:
    """None where it may continue `earlier`, the pass before."""
    if not base.contents or len(earlier.constants) != len(base.tape.constants):
        return None
    content = base.contents[0]
    before = earlier.constants[base.tape.constants.index(content)]
    if before.shape == content.shape and torch.equal(before.tensor.cpu(), content.tensor.cpu()):
        return None  # one batch is refined over several passes
    if base.lab.loading.axis_of_samples(content, shuffled=True) is not None:
        return "the loader shuffles"
    if _is_fresh_draw(content, before):
        return "its samples are drawn at random"
    if _jumps(content.tensor.cpu(), before.tensor.cpu()):
        return "its series are smooth, but jump from one batch to the next"
    shifts = [shift for shift in shifts_of(base) if shift.is_as_long and shift.source is content]
    last_pass = shifts_of(Baseline.of(base.lab, earlier)) if shifts else []
    for shift in [it for it in last_pass if it.source is before and it.is_as_long][:1]:
        # What the last pass had to predict beyond its inputs must be among the new ones.
        beyond = shift.positions == shift.by_row.shape[1]
        targets, rows = shift.score.target.tensor.cpu().flatten()[beyond], shift.rows[beyond]
        inputs = shifts[0].by_row
        if len(targets) and len(inputs) == len(shift.by_row):
            found = (inputs[rows].reshape(len(rows), inputs.shape[1], -1) == targets[:, None, None]).any(2)
            if found.double().mean(0).max() < 0.8:
                return "its rows do not go on where the last ones ended"
    return None


def _jumps(now: Tensor, before: Tensor) -> bool:
    """Along whichever axis the series are smooth, no place in the last batch leads into the new one."""
    if not now.is_floating_point() or now.shape != before.shape or now.dim() != 3:
        return False
    jumps = []
    for axis in range(3):
        new, old = now.movedim(axis, 0).double(), before.movedim(axis, 0).double()
        if len(new) > 3 and (step := new.diff(dim=0).square().mean()) < new.var(1).mean() / 2:
            jumps.append((old - new[0]).square().flatten(1).mean(1).min() > 3 * step)
    return bool(jumps) and all(jumps)


def _is_fresh_draw(now: Value, before: Value) -> bool:
    """The same calls made both, from the same tensors and new random numbers or scattered rows."""
    new, old = ancestors([now]), ancestors([before])
    own = [
        [value for value in values if value not in others]
        for values, others in ((new, {*old}), (old, {*new}))
    ]
    if before in new or len(own[0]) != len(own[1]):
        return False
    pairs = list(zip(*own, strict=True))
    if any(_picks_other_rows(a, b) for a, b in pairs):
        return True
    is_same_recipe = all(_recipe(a) == _recipe(b) and (a.op or _is_same(a, b)) for a, b in pairs)
    goes_on = any(value.age < now.age and value.op and value.age >= before.age for value in new)
    return is_same_recipe and not goes_on and any(a.op and a.op.name in _DRAWS for a, _ in pairs)


def _recipe(value: Value) -> str:
    op = value.op
    return "" if op is None else repr((op.name, mapped((op.args, op.kwargs), lambda *_: None)))


def _is_same(a: Value, b: Value) -> bool:
    return a.data is not None and b.data is not None and torch.equal(a.data.cpu(), b.data.cpu())


def _picks_other_rows(now: Value, before: Value) -> bool:
    """As `data[order[start:end]]` does. Streams would be read at indices that all move by the same step."""
    if not all(it.op and it.op.name == "getitem" and len(it.inputs) == 2 for it in (now, before)):
        return False
    a, b = now.inputs[1], before.inputs[1]
    if a.dtype is not torch.int64 or a.shape != b.shape or a.data is None or b.data is None:
        return False
    is_from_data_set = now.inputs[0] is before.inputs[0] and now.inputs[0].shape[0] > 2 * a.data.numel()
    return is_from_data_set and len(a.shape) == 1 and len((a.data - b.data).unique()) > len(a.data) / 2
