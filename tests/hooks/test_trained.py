"""The account of what a run trains."""

import pytest
import torch
from torch import nn
from toys import loss_of, mlp, sgd, train

import hyperhooks

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")


def trained(attachment):
    return {part["part"]: part["trainable"] for part in hyperhooks.load(attachment.path).note("trained")}


def test_a_target_network_is_not_trained():
    agent = nn.ModuleDict({"online": mlp(), "target": mlp()})
    optimizer = sgd(agent.online)
    with hyperhooks.attach(agent, optimizer) as run:
        train(agent.online, optimizer)
    assert trained(run) == {"online": 58, "target": 0}


def test_a_part_whose_optimizer_steps_later_is_trained():
    pair = nn.ModuleDict({"first": mlp(), "second": mlp()})
    with hyperhooks.attach(pair) as run:
        for part in pair.values():
            train(part, sgd(part))
    assert trained(run) == {"first": 58, "second": 58}


def test_weights_that_are_trained_through_copies_count():
    model = mlp()
    masters = [weight.detach().clone().requires_grad_() for weight in model.parameters()]
    with hyperhooks.attach(model, torch.optim.SGD(masters, 0.1)) as run:
        loss_of(model).backward()
    assert trained(run) == {"0": 40, "2": 18}
