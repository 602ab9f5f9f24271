"""The modes of evaluation passes."""

import pytest
import torch
from learning import Net, adam, assert_found, assert_quiet, audit, batch, loss_of, net, notes, status, train
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

DROPOUT, STATISTICS = "dropout-in-evaluation", "evaluation-updates-batchnorm"


def attend(x, rate):
    return F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=rate)[0]


def evaluated(model, grad=False, times=1):
    train(model, steps=3)
    with torch.set_grad_enabled(grad):
        for _ in range(times):
            loss_of(model.eval())
    return model


@pytest.mark.parametrize(
    ("between", "culprit"),
    [
        (lambda x: attend(x, 0.1), "scaled_dot_product_attention"),
        (lambda x: F.dropout(x, 0.1), "training=self.training"),
        (lambda x: nn.Dropout(0.1)(x), "dropout"),
    ],
)
def test_an_operator_that_ignores_eval_mode(between, culprit):
    assert_found(audit(lambda: evaluated(Net(between))), DROPOUT, culprit, "test_evaluation.py")


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(
            lambda: evaluated(torch.compile(Net(lambda x: F.dropout(x, 0.1)), backend="aot_eager")),
        ),
        lambda: evaluated(Net(lambda x: F.dropout(x, 0.1), attention=nn.MultiheadAttention(8, 2))),
        lambda: evaluated(Net(lambda x: F.dropout(x, 0.1)), grad=True, times=2),
    ],
    ids=["compiled", "fused attention", "grad on"],
)
def test_where_the_first_evaluation_cannot_be_watched(script):
    assert_found(audit(script), DROPOUT, "test_evaluation.py")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Net(nn.Dropout(0.1)),
        lambda: Net(lambda x: x + torch.randn_like(x)),
        lambda: Net(nn.TransformerEncoderLayer(8, 2, 8)),
        lambda: net(lambda self, x: attend(Net.forward(self, x), 0.1 if self.training else 0.0)),
    ],
)
def test_a_sound_evaluation_passes(make):
    run = audit(lambda: evaluated(make()))
    assert not run.findings
    assert status(run, DROPOUT) == "passed"


def test_monte_carlo_dropout_is_a_note():
    def script():
        model = train(Net(nn.Dropout(0.1))).eval()
        model.between.train()
        with torch.no_grad():
            loss_of(model)

    run = audit(script)
    assert_quiet(run)
    assert notes(run) == [DROPOUT]


def loader():
    return DataLoader(TensorDataset(*batch(32)), batch_size=8, shuffle=True)


def with_loaders(between, evaluate):
    model, training, held_out = Net(between), loader(), loader()
    optimizer = adam(model)
    for _ in range(2):
        for data in training:
            train(model, optimizer, 1, lambda model, data=data: loss_of(model, data))
        with torch.no_grad():
            evaluate(model, training, held_out)


def score(model, training, held_out):
    for data in held_out:
        loss_of(model, data)


@pytest.mark.parametrize(("between", "code"), [(nn.BatchNorm1d(8), STATISTICS), (nn.Dropout(0.1), DROPOUT)])
def test_a_forgotten_eval(between, code):
    assert_found(audit(with_loaders, between, score), code, "between")


@pytest.mark.parametrize(
    "evaluate",
    [
        lambda model, training, held_out: score(model, None, training),
        lambda model, training, held_out: torch.optim.swa_utils.update_bn(held_out, model),
        lambda model, training, held_out: [score(model, None, held_out) for _ in range(3)],
        lambda model, training, held_out: [loss_of(model, data) for data in held_out for _ in range(3)],
        lambda model, training, held_out: model(torch.randn(8, 6)),
    ],
    ids=["recalibration", "weight averaging", "many passes", "many samples", "pseudo-labels"],
)
def test_train_mode_without_grad_has_its_uses(evaluate):
    assert_quiet(audit(with_loaders, nn.BatchNorm1d(8), evaluate))
