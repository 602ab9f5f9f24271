"""A loss's arguments lie in its domain, and the prediction can reach its targets."""

import pytest
import torch
from data_runs import expect, train
from torch import nn
from torch.nn import functional as F

DOMAIN, LOGS, REACH = "target-out-of-domain", "not-log-probabilities", "target-out-of-reach"
bce = F.binary_cross_entropy_with_logits


def run(loss_of):
    """`loss_of(scores, values, bits)`: all three have 16 rows of 6."""
    torch.manual_seed(0)

    def step(model, _):
        x = torch.randn(16, 6)
        return loss_of(model(x), x, (x > 0).float())

    return train(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)), step)


def ctc(scores, targets, lengths, **options):
    return F.ctc_loss(scores.view(8, 2, 6), torch.tensor(targets), [8, 8], lengths, **options)


def cosines(scores, values):
    return F.normalize(scores, dim=1) @ F.normalize(values, dim=1).T


def dice(chances, mask):
    return 1 - 2 * (chances * mask).sum() / (chances.sum() + mask.sum())


FAULTS = {
    "dice on a mask of 255": (DOMAIN, "255", lambda s, x, b: dice(s.sigmoid(), (b * 255).byte())),
    "scores by hand": (
        LOGS,
        "linear in layer 2",
        lambda s, x, b: -(F.one_hot(x.argmax(1), 6) * s).sum(1).mean(),
    ),
    "mask of 255": (DOMAIN, "255", lambda s, x, b: bce(s, b * 255)),
    "mask divided twice": (DOMAIN, "0.003922", lambda s, x, b: bce(s, b / 255)),
    "signs for a binary loss": (DOMAIN, "-1", lambda s, x, b: bce(s, 2 * b - 1, reduction="none").mean()),
    "labels 1 and 2": (DOMAIN, "1 to 2", lambda s, x, b: bce(s, b + 1)),
    "bits for a margin": (DOMAIN, "-1 and 1", lambda s, x, b: F.soft_margin_loss(s, b)),
    "bits for a cosine": (DOMAIN, "-1 and 1", lambda s, x, b: F.cosine_embedding_loss(s, x, b[:, 0])),
    "logits as soft targets": (DOMAIN, "softmax", lambda s, x, b: F.cross_entropy(s, x)),
    "scores for nll": (LOGS, "linear in layer 2", lambda s, x, b: F.nll_loss(s, x.argmax(1))),
    "probabilities for kl": (
        LOGS,
        "softmax",
        lambda s, x, b: F.kl_div(s.softmax(1), x.softmax(1), reduction="batchmean"),
    ),
    "scores for ctc": (LOGS, "ctc_loss", lambda s, x, b: ctc(s, [[1, 2], [3, 4]], [2, 2])),
    "normalised over time": (
        LOGS,
        "another axis",
        lambda s, x, b: F.nll_loss(s.view(16, 2, 3).log_softmax(1).flatten(0, 1), b[:, :2].flatten().long()),
    ),
    "lengths that count the padding": (
        "blank-among-targets",
        "1 of 4",
        lambda s, x, b: ctc(s.log_softmax(1), [[1, 2], [3, 0]], [2, 2]),
    ),
    "relu before signed targets": (REACH, "relu", lambda s, x, b: F.l1_loss(s.relu(), x)),
    "a distance by hand": (REACH, "tanh", lambda s, x, b: ((5 * x - s.tanh()) ** 2).mean()),
    "relu before a binary loss": (REACH, "0.5", lambda s, x, b: bce(s.relu(), b)),
    "relu before a sigmoid": (REACH, "relu", lambda s, x, b: F.binary_cross_entropy(s.relu().sigmoid(), b)),
    "tanh before cross-entropy": (REACH, "6 classes", lambda s, x, b: F.cross_entropy(s.tanh(), x.argmax(1))),
    "no temperature": (
        REACH,
        "unit vectors",
        lambda s, x, b: F.cross_entropy(cosines(s, x), torch.arange(16)),
    ),
}
CORRECT = {
    "dice": lambda s, x, b: dice(s.sigmoid(), b),
    "a gate on raw pixels": lambda s, x, b: F.mse_loss(s.sigmoid() * (b * 255), b * 200),
    "an expected reward": lambda s, x, b: -(F.one_hot(x.argmax(1), 6) * s.softmax(1)).sum(1).mean(),
    "a given gradient": lambda s, x, b: ((s - x).detach() * s).sum(),
    "smoothed bits": lambda s, x, b: bce(s, 0.9 * b + 0.05),
    "255 marks what is ignored": lambda s, x, b: (bce(s, b * 255, reduction="none") * (b == 0)).mean(),
    "-1 marks what is missing": lambda s, x, b: bce(s, 2 * b - 1, weight=b),
    "log targets": lambda s, x, b: F.kl_div(
        s.log_softmax(1), x.log_softmax(1), reduction="batchmean", log_target=True
    ),
    "focal": lambda s, x, b: F.nll_loss((1 - s.softmax(1)) ** 2 * s.log_softmax(1), x.argmax(1)),
    "cross-entropy in two parts": lambda s, x, b: F.nll_loss(s, x.argmax(1)) + s.logsumexp(1).mean(),
    "some of the classes": lambda s, x, b: F.nll_loss(s.log_softmax(1)[:, :2], b[:, 0].long()),
    "blank as padding": lambda s, x, b: ctc(s.log_softmax(1), [[1, 2], [3, 0]], [2, 1]),
    "a scaled tanh": lambda s, x, b: F.mse_loss(4 * s.tanh(), x),
    "noise beyond the range": lambda s, x, b: F.mse_loss(s.sigmoid(), b + 0.05 * x),
    "a temperature": lambda s, x, b: F.cross_entropy(cosines(s, x) / 0.1, torch.arange(16)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_named(name):
    code, culprit, loss_of = FAULTS[name]
    expect(run(loss_of), code, culprit)


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_loss_is_quiet(name):
    expect(run(CORRECT[name]))


def test_a_blank_that_the_first_batch_lacks_is_found():
    batches = iter([[[1, 2], [3, 4]]] * 2 + [[[1, 0], [3, 4]]] * 20)
    expect(run(lambda s, x, b: ctc(s.log_softmax(1), next(batches), [2, 2])), "blank-among-targets", "1 of 4")
