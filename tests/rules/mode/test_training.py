"""The modes of training passes."""

import copy

import pytest
import torch
from learning import Net, adam, assert_found, assert_quiet, audit, batch, loss_of, net, notes, train
from torch import nn
from torch.nn import functional as F

IN_EVAL, DRIFTS = "train-in-eval-mode", "frozen-batchnorm-updates"


def with_backbone(*layers):
    return Net(encoder=nn.Sequential(nn.Linear(6, 8), *layers, nn.Linear(8, 8)))


def validate(model, grad=False):
    with torch.set_grad_enabled(grad):
        loss_of(model.eval())


@pytest.mark.parametrize(
    ("make", "culprit"),
    [
        (lambda: Net(nn.Dropout(0.1)).eval(), "between (Dropout)"),
        (lambda: Net(nn.BatchNorm1d(8)).eval(), "between (BatchNorm1d)"),
        (lambda: Net(nn.TransformerEncoderLayer(8, 2, 8)).eval(), "self_attn"),
        (
            lambda: net(lambda self, x: F.dropout(Net.forward(self, x), 0.2, self.training)).eval(),
            "dropout at",
        ),
        (lambda: Net(encoder=with_backbone(nn.Dropout(0.1)).encoder.eval()), "encoder of Net"),
        (lambda: torch.compile(Net(nn.Dropout(0.1)), backend="eager").eval(), "between"),
    ],
)
def test_a_model_that_starts_in_eval_mode(make, culprit):
    assert_found(audit(lambda: train(make())), IN_EVAL, culprit)


@pytest.mark.parametrize("grad", [False, True])
def test_eval_mode_left_on_after_the_sixth_validation(grad):
    def script():
        model = Net(nn.Dropout(0.1))

        def after(step):
            if step % 5 == 4:
                validate(model, grad)
                model.train(step < 28)

        return train(model, steps=36, after=after)

    assert assert_found(audit(script), IN_EVAL, "after each validation").step > 29


def frozen_batch_norm():
    model = with_backbone(nn.BatchNorm1d(8))
    model.encoder[1].eval()
    return train(model)


def dropout_switched_off():
    model = Net(nn.Dropout(0.1))
    model.between.eval()
    return train(model)


def dropout_disabled():
    return train(Net(nn.Dropout(0.0)).eval())


def preference_against_a_reference():
    policy = Net(nn.Dropout(0.1)).eval()
    reference = copy.deepcopy(policy).requires_grad_(False)
    return train(policy, loss=lambda policy: (loss_of(policy) - loss_of(reference)).sigmoid())


def linear_probe():
    model = with_backbone(nn.BatchNorm1d(8), nn.Dropout(0.1))
    model.encoder.requires_grad_(False)
    return train(model.eval())


def linear_probe_in_one_sequence():
    model = nn.Sequential(nn.Linear(6, 8).requires_grad_(False), nn.Dropout(0.1), nn.Linear(8, 3))
    return train(model.eval())


def backbone_keeps_its_statistics():
    model = with_backbone(nn.BatchNorm1d(8))
    model.encoder.eval()
    return train(model)


def attack_in_eval_mode():
    def loss(model):
        x, y = batch()
        (slope,) = torch.autograd.grad(loss_of(model.eval(), (x.requires_grad_(), y)), x)
        return loss_of(model.train(), (x.detach() + 0.1 * slope.sign(), y))

    return train(Net(nn.Dropout(0.1)), loss=loss)


def only_norms_adapt():
    model = with_backbone(nn.BatchNorm1d(8), nn.Dropout(0.1)).eval().requires_grad_(False)
    model.encoder[1].train().requires_grad_(True)
    return train(model)


def momentum_encoder(momentum=0.1):
    model = with_backbone(nn.BatchNorm1d(8))
    model.keys = copy.deepcopy(model.encoder).requires_grad_(False)
    pairs = list(zip(model.keys.parameters(), model.encoder.parameters(), strict=True))

    def loss(model):
        return loss_of(model) * model.keys(batch()[0]).abs().mean()

    return train(model, loss=loss, after=lambda _: [slow.lerp_(fast.data, momentum) for slow, fast in pairs])


def target_network():
    return momentum_encoder(0)


def adapter_before_frozen_batch_norm():
    model = with_backbone(nn.BatchNorm1d(8))
    model.encoder[1:].requires_grad_(False)
    return train(model)


@pytest.mark.parametrize(
    "script",
    [
        frozen_batch_norm,
        dropout_switched_off,
        dropout_disabled,
        linear_probe,
        linear_probe_in_one_sequence,
        preference_against_a_reference,
        backbone_keeps_its_statistics,
        attack_in_eval_mode,
        only_norms_adapt,
        momentum_encoder,
        target_network,
        adapter_before_frozen_batch_norm,
    ],
)
def test_a_mode_that_is_chosen_is_quiet(script):
    assert_quiet(audit(script))


def test_what_may_be_meant_is_a_note():
    assert notes(audit(backbone_keeps_its_statistics)) == [IN_EVAL]
    assert notes(audit(adapter_before_frozen_batch_norm)) == [DRIFTS]


@pytest.mark.parametrize("from_step", [0, 8])
def test_a_frozen_backbone_whose_statistics_move(from_step):
    def script():
        model = with_backbone(nn.BatchNorm1d(8))
        model.encoder.requires_grad_(False).train(not from_step)

        def after(step):
            if step == from_step:
                validate(model)
                model.train()

        return train(model, adam(model.head), 16, after=after)

    assert_found(audit(script), DRIFTS, "encoder (Sequential)", "encoder.1")
