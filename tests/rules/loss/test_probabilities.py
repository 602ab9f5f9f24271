import pytest
import torch
import torch.nn.functional as F
from data_runs import compiled, expect, status_of, train
from torch import nn

CODE = "softmax-before-cross-entropy"


def on_classes(loss_of):
    return lambda model, _: loss_of(model(torch.randn(8, 4)), torch.randint(5, (8,)))


def hot(y):
    return F.one_hot(y, 5).float()


LOSSES = {
    "softmax": (CODE, lambda s, y: F.cross_entropy(s.softmax(1), y)),
    "softmax on the wrong axis": (CODE, lambda s, y: F.cross_entropy(s.softmax(0), y)),
    "softmax and soft targets": (CODE, lambda s, y: F.cross_entropy(s.softmax(1), hot(y) * 0.9 + 0.02)),
    "softmax by hand": (CODE, lambda s, y: F.cross_entropy(s.exp() / s.exp().sum(1, keepdim=True), y)),
    "an average of softmaxes": (
        CODE,
        lambda s, y: F.cross_entropy((s.softmax(1) + (2 * s).softmax(1)) / 2, y),
    ),
    "softmax, then log-softmax": (CODE, lambda s, y: F.nll_loss(s.softmax(1).log_softmax(1), y)),
    "softmax into nll": (CODE, lambda s, y: F.nll_loss(s.softmax(1), y)),
    "sigmoid twice": (CODE, lambda s, y: F.binary_cross_entropy_with_logits(s.sigmoid(), hot(y))),
    "logits": (None, F.cross_entropy),
    "log-softmax twice": (None, lambda s, y: F.cross_entropy(s.log_softmax(1), y)),
    "the log of a softmax": (None, lambda s, y: F.cross_entropy(s.softmax(1).log(), y)),
    "a scaled sigmoid": (None, lambda s, y: F.cross_entropy(30 * s.sigmoid(), y)),
    "distillation": (
        None,
        lambda s, y: F.kl_div((s / 2).log_softmax(1), (s.flip(0) / 2).softmax(1), reduction="sum"),
    ),
    "soft targets with a graph": (None, lambda s, y: F.cross_entropy(s, s.flip(0).softmax(1))),
    "a metric on probabilities": (
        None,
        lambda s, y: F.cross_entropy(s, y) + 0 * F.cross_entropy(s.softmax(1), y).item(),
    ),
    "a gate": (None, lambda s, y: F.cross_entropy(s.softmax(1) * s, y)),
    "sigmoid into bce": (None, lambda s, y: F.binary_cross_entropy(s.sigmoid(), hot(y))),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name):
    code, loss_of = LOSSES[name]
    expect(
        train(nn.Linear(4, 5), on_classes(loss_of), range(3)),
        code,
        *(["test_probabilities.py"] if code else []),
    )


@pytest.mark.parametrize("build", [compiled, lambda model: model])
def test_the_layer_is_named(build):
    model = nn.Sequential(nn.Linear(4, 5))
    model.add_module("activation", nn.Softmax(1))
    expect(train(build(model), on_classes(F.cross_entropy)), CODE, "activation (Softmax)")


def test_a_loss_inside_a_compiled_model_is_checked():
    class Whole(nn.Linear):
        def forward(self, x, y):
            return F.cross_entropy(super().forward(x), y)

    run = train(compiled(Whole(4, 5)), lambda model, _: model(torch.randn(8, 4), torch.randint(5, (8,))))
    assert status_of(run, "logits").status == "passed"
