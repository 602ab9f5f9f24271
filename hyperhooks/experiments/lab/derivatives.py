"""Holds one hand-written backward against finite differences, and tells a mistake from an estimator."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

import torch
from torch import Tensor

from hyperhooks.experiments.lab.graph import Op, Value
from hyperhooks.experiments.lab.nested import mapped, members
from hyperhooks.experiments.lab.replay import Run, widened

_DIRECTIONS = 6
_STEPS = {torch.float64: (1e-6, 1e-4), torch.float32: (1e-3, 4e-3)}
"""As shares of the input's size. Two must agree, or the differences are only rounding."""
_COARSE_STEP = 0.05
_ALLOWED = {torch.float64: 0.02, torch.float32: 0.1}


class Outcome(Enum):
    """Where a call's inputs have different ones, the first of these counts."""

    STEPS = "its forward is a step function, and its backward an estimator"
    PASSES_THROUGH = "it passes the gradient straight through"
    ONLY_BACKWARD = "it leaves values alone, and reverses, scales or clips their gradient"
    WRONG = "wrong"
    STOPS = "it stops the gradient of an input"
    UNKNOWN = "unknown"
    RIGHT = "right"


def try_backward(op: Op, real: Run, rewind: Callable[[], None]) -> tuple[Outcome, float]:
    """`real` has kept the call's inputs and its results' gradients. Also returns the relative error."""
    for dtype in _STEPS:
        try:
            trial = _Trial(op, real, rewind, dtype)
            outcomes = [trial.judge(value) for value in dict.fromkeys(op.inputs) if value.needs_grad]
        except Exception:  # a kernel may refuse the dtype in any way
            continue
        worst = min(outcomes, key=lambda pair: list(Outcome).index(pair[0]), default=(Outcome.RIGHT, 0.0))
        if worst[0] is not Outcome.UNKNOWN:
            return worst
    return Outcome.UNKNOWN, 0.0


class _Trial:
    def __init__(self, op: Op, real: Run, rewind: Callable[[], None], dtype: torch.dtype) -> None:
        self._op, self._rewind, self._dtype = op, rewind, dtype
        originals = {it: real.kept.get(it.key, it.data) for it in op.inputs}
        self._inputs = {value: widened(tensor, dtype).detach() for value, tensor in originals.items()}
        given = {slot: real.gradients.get(value.key) for slot, value in op.outputs.items()}
        self._seeds = {slot: seed.to(dtype) for slot, seed in given.items() if seed is not None}
        if not any(seed.any() for seed in self._seeds.values()):  # as behind a layer that starts at zero
            self._seeds = {slot: _noise(seed, 0) for slot, seed in self._seeds.items()}
        self._seed = torch.cat([seed.flatten() for seed in self._seeds.values()]).double()

    def _forward(self, value: Value, tensor: Tensor) -> Tensor:
        """With `tensor` in place of that input. All results in one row."""
        given = {it: own.clone().requires_grad_(it.needs_grad) for it, own in self._inputs.items()}
        given[value] = tensor
        args, kwargs = mapped((self._op.args, self._op.kwargs), lambda it, _: given[it].clone())
        self._rewind()
        results = dict(members(self._op.function(*args, **kwargs)))
        return torch.cat([results[slot].flatten().double() for slot in self._seeds])

    def _responses(self, value: Value, directions: list[Tensor], share: float) -> Tensor:
        point = self._inputs[value]
        step = share * (float(point.square().mean().sqrt()) or 1.0)
        with torch.no_grad():
            ends = [[self._forward(value, point + sign * step * it) for sign in (1, -1)] for it in directions]
        return torch.stack([(up - down) / (2 * step) for up, down in ends])

    def judge(self, value: Value) -> tuple[Outcome, float]:
        point = self._inputs[value].clone().requires_grad_()
        with torch.enable_grad():
            result = self._forward(value, point)
            result.backward(self._seed)  # not `autograd.grad`, which a home-made checkpoint refuses
        gradient = torch.zeros_like(point) if point.grad is None else point.grad.to_dense()
        directions = [_noise(point, seed) for seed in range(1, _DIRECTIONS + 1)]
        claimed = torch.stack([(gradient * direction).sum() for direction in directions]).double()
        fine, wider = (self._responses(value, directions, step) for step in _STEPS[self._dtype])
        error = min(_distance(claimed, responses @ self._seed) for responses in (fine, wider))
        if error <= _ALLOWED[self._dtype]:
            return Outcome.RIGHT, error
        if not gradient.any():
            return Outcome.STOPS, error
        coarse = self._responses(value, directions, _COARSE_STEP)
        if not torch.cosine_similarity(fine.flatten(), coarse.flatten(), dim=0, eps=1e-300) > 0.5:
            return Outcome.STEPS, error
        if result.numel() == point.numel():
            slopes = fine[0] * directions[0].flatten()
            if torch.allclose(result.detach(), point.detach().flatten().double()):
                return Outcome.ONLY_BACKWARD, error
            is_selection = torch.minimum(slopes.abs(), (slopes - 1).abs()).mean() < 0.05  # a clamp, a top-k
            if is_selection and torch.allclose(gradient.flatten().double(), self._seed):
                return Outcome.PASSES_THROUGH, error
        is_sound = _distance(fine @ self._seed, wider @ self._seed) < error / 4
        return Outcome.WRONG if is_sound else Outcome.UNKNOWN, error


def _noise(like: Tensor, seed: int) -> Tensor:
    signs = torch.randint(2, like.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (2 * signs - 1).to(like)


def _distance(a: Tensor, b: Tensor) -> float:
    return float((a - b).norm() / torch.maximum(a.norm(), b.norm()).clamp(min=1e-300))
