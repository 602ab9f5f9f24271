"""Loss scaling, and weights in 16 bits."""

import pytest
import torch
from learning import STEPS, Net, adam, assert_found, assert_quiet, audit, loss_of, status, train
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim.lr_scheduler import LambdaLR

TWICE, SKIPS, ROUNDS = "gradients-unscaled-twice", "scaler-skips-all-steps", "update-rounds-away"


def divide(model, divisor):
    for parameter in model.parameters():
        parameter.grad.div_(divisor)


def scaled(order, fused=False, scale=1024.0, steps=STEPS):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale)
    actions = {
        "unscale": lambda: scaler.unscale_(optimizer),
        "divide": lambda: divide(model, scaler.get_scale()),
        "halve": lambda: divide(model, 2),
        "clip": lambda: clip_grad_norm_(model.parameters(), 0.1),
        "clip_scaled": lambda: clip_grad_norm_(model.parameters(), 0.1 * scaler.get_scale()),
    }
    for _ in range(steps):
        optimizer.zero_grad()
        scaler.scale(loss_of(model)).backward()
        for action in order.split():
            actions[action]()
        scaler.step(optimizer)
        scaler.update()
    return model


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("order", "code"),
    [
        ("clip", "clip-misplaced"),
        ("clip unscale", "clip-misplaced"),
        ("divide", TWICE),
        ("divide clip", TWICE),
        ("unscale divide", TWICE),
        ("unscale clip divide", TWICE),
    ],
)
def test_wrong_unscaling_is_named(order, code, fused):
    assert_found(audit(scaled, order, fused), code, "Net", "test_precision.py")


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("order", ["", "unscale clip", "clip_scaled", "unscale halve"])
def test_right_unscaling_is_quiet(order, fused):
    run = audit(scaled, order, fused)
    assert_quiet(run)
    assert status(run, TWICE) == status(run, SKIPS) == "passed"


def scaled_by_hand(divisions):
    model = Net()
    optimizer = adam(model)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss_of(model) * 128).backward()
        divide(model, 128**divisions)
        optimizer.step()
    return model


def test_a_scale_that_is_applied_by_hand():
    assert_found(audit(scaled_by_hand, 2), TWICE, "128")
    assert_quiet(audit(scaled_by_hand, 1))
    assert_quiet(audit(scaled_by_hand, 0))


def overflowing(steps, bad_steps, new_scaler=False):
    model = Net()
    optimizer, scaler = adam(model), torch.amp.GradScaler("cpu")
    for step in range(steps):
        scaler = torch.amp.GradScaler("cpu") if new_scaler else scaler
        optimizer.zero_grad()
        weight = model.head.weight.sum()
        poison = (weight - weight.detach()).sqrt() if step in bad_steps else 0
        scaler.scale(loss_of(model) + poison).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


@pytest.mark.parametrize(
    "arguments", [(12, range(99)), (20, range(99)), (70, range(40, 99)), (12, range(99), True)]
)
def test_a_scaler_that_keeps_skipping_is_named(arguments):
    assert_found(audit(overflowing, *arguments), SKIPS, "head.weight")


@pytest.mark.parametrize("arguments", [(22, range(19)), (20, range(0, 20, 2)), (4, range(99))])
def test_a_scaler_may_settle(arguments):
    assert_quiet(audit(overflowing, *arguments))


def half_model(dtype=torch.bfloat16):
    return Net(nn.LayerNorm(8)).to(dtype)


class Kahan(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 1e-5})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            wanted = parameter.float() + state.get("rest", 0) - 1e-5 * parameter.grad.sign()
            parameter.copy_(wanted)
            state["rest"] = wanted - parameter


class StochasticRounding(Kahan):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter]["exp_avg"] = parameter.grad
            bits = (parameter.float() - 1e-5 * parameter.grad.sign()).view(torch.int32)
            parameter.copy_(((bits + torch.randint_like(bits, 1 << 16)) & -(1 << 16)).view(torch.float32))


def train_half(make_optimizer, factor=None, dtype=torch.bfloat16):
    model = half_model(dtype)
    optimizer = make_optimizer(model.parameters())
    schedule = factor and LambdaLR(optimizer, factor)
    return train(model, optimizer, after=schedule and (lambda step: schedule.step()))


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda parameters: adam(parameters, 1e-3),),
        (lambda parameters: adam(parameters, 1e-5), lambda step: min(1, step / 4)),
        (lambda parameters: torch.optim.SGD(parameters, 1e-3), None, torch.float16),
    ],
)
def test_updates_that_round_away_are_named(arguments):
    assert_found(audit(train_half, *arguments), ROUNDS, "between.weight")


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda parameters: adam(parameters, 2e-2),),
        (lambda parameters: adam(parameters, 2e-2), lambda step: step / 500),
        (Kahan,),
        (StochasticRounding,),
    ],
)
def test_sixteen_bits_can_be_enough(arguments):
    assert_quiet(audit(train_half, *arguments))
