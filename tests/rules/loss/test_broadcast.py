import pytest
import torch
import torch.nn.functional as F
from data_runs import compiled, expect, train
from torch import nn

CODE = "loss-broadcast"
pytestmark = pytest.mark.filterwarnings("ignore:Using a target size")


def quantile(p, y):
    errors = y[None] - p
    return (
        F.smooth_l1_loss(p.expand(-1, 8), y.expand(8, -1), reduction="none")
        * (0.3 - (errors < 0).float()).abs()
    ).mean()


# `p` is a column of predictions, and `y` a vector of targets.
LOSSES = {
    "mse": (CODE, F.mse_loss),
    "l1": (CODE, F.l1_loss),
    "huber": (CODE, F.huber_loss),
    "a column of targets": (CODE, lambda p, y: F.smooth_l1_loss(p[:, 0], y[:, None])),
    "a row of targets": (CODE, lambda p, y: F.mse_loss(p, y[None])),
    "by hand": (CODE, lambda p, y: ((p - y) ** 2).mean()),
    "by hand, the other way": (CODE, lambda p, y: (y - p).abs().sum() / 8 + 0.1 * p.square().mean()),
    "a root": (CODE, lambda p, y: (y[:, None] - p[:, 0]).square().mean().sqrt()),
    "weighted": (CODE, lambda p, y: (F.mse_loss(p, y, reduction="none") * y.abs()).mean()),
    "log-cosh": (CODE, lambda p, y: (p - y).cosh().log().mean()),
    "advantages": (CODE, lambda p, y: -(F.logsigmoid(p) * y).mean()),
    "a target with a graph": (CODE, lambda p, y: F.mse_loss(p, y + p.flip(0)[:, 0])),
    "a target that is a matrix by mistake": (CODE, lambda p, y: F.mse_loss(p, y + 0.9 * p.detach())),
    "maps": (CODE, lambda p, y: F.mse_loss(p.view(2, 1, 2, 2), y.view(2, 2, 2))),
    "equal shapes": (None, lambda p, y: F.mse_loss(p[:, 0], y)),
    "one target for all": (None, lambda p, y: (p - y[:1]).square().mean()),
    "several annotators": (None, lambda p, y: (p - torch.randn(8, 8)).square().mean()),
    "ranking": (None, lambda p, y: (F.relu(1 - (p - p[:, 0])) * (y[:, None] > y)).mean()),
    "differences": (None, lambda p, y: F.mse_loss(p - p[:, 0], y[:, None] - y)),
    "chamfer": (None, lambda p, y: (p - y).abs().min(1).values.mean()),
    "a kernel": (None, lambda p, y: -(-(p - y).square()).exp().mean()),
    "an energy distance": (None, lambda p, y: 2 * (p - y).abs().mean() - (p - p[:, 0]).abs().mean()),
    "all pairs, spelt out": (None, lambda p, y: (p[:, :1] - y[None, :]).abs().mean()),
    "expanded by hand": (None, lambda p, y: F.mse_loss(p.expand(-1, 8), torch.randn(8, 8))),
    "squared ranking": (None, lambda p, y: (1 - (p - p.tanh()[:, 0])).square().mean()),
    "quantiles": (None, quantile),
    "contrastive": (None, lambda p, y: F.cross_entropy(p * y, torch.arange(8))),
}


def on_numbers(loss_of):
    return lambda model, _: loss_of(model(torch.randn(8, 4)), torch.randn(8))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss(name):
    code, loss_of = LOSSES[name]
    expect(train(nn.Linear(4, 1), on_numbers(loss_of)), code, *([".py:"] if code else []))


@pytest.mark.parametrize("name", ["mse", "l1", "by hand", "several annotators"])
def test_after_a_compiled_model(name):
    expect(train(compiled(nn.Linear(4, 1)), on_numbers(LOSSES[name][1])), LOSSES[name][0])
