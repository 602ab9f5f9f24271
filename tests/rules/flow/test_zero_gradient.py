import pytest
import torch
from learning import Net, assert_found, assert_quiet, audit, loss_of, net, notes, train
from torch import nn

ZERO = "zero-gradient"


def adapted(zeroed):
    model = net(
        lambda self, x: self.head(self.encoder(x) + self.gate * self.up(self.down(x))),
        down=nn.Linear(6, 2, bias=False),
        up=nn.Linear(2, 8, bias=False),
        gate=nn.Parameter(torch.ones(())),
    )
    for name, parameter in model.named_parameters():
        if name.partition(".")[0] in zeroed:
            nn.init.zeros_(parameter)
    return train(model)


@pytest.mark.parametrize(
    ("between", "operator"), [(torch.round, "Round"), (lambda x: (x - 9).relu(), "Relu")]
)
def test_the_operator_that_stops_the_gradient_is_named(between, operator):
    assert_found(audit(lambda: train(Net(between))), ZERO, "encoder", operator, ".py:")


def test_two_factors_that_both_start_at_zero():
    assert_found(audit(adapted, ("down", "up")), ZERO, "down")


def test_a_loss_that_is_multiplied_by_zero():
    assert_found(audit(lambda: train(Net(), loss=lambda model: 0 * loss_of(model))), ZERO, "Net", "Mul")


@pytest.mark.parametrize("zeroed", [("up",), ("gate",), ("gate", "head")])
def test_a_layer_may_start_at_zero(zeroed):
    assert not audit(adapted, zeroed).findings


@pytest.mark.parametrize(
    "extra",
    [
        lambda layer, x: 0 * layer(x).sum(),
        lambda layer, x: layer(x[:0]).sum(),
        lambda layer, x: layer(0 * x).mean(),
    ],
    ids=["dummy", "idle", "blank input"],
)
def test_a_part_that_is_switched_off_is_a_note(extra):
    def forward(self, x):
        return Net.forward(self, x) + extra(self.extra, x)

    run = audit(lambda: train(net(forward, extra=nn.Linear(6, 64))))
    assert_quiet(run)
    assert notes(run) == [ZERO]
