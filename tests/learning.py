"""Tiny training loops for the audit of optimizers, gradient flow and modes."""

import json
import tempfile

import torch
from torch import nn
from torch.nn import functional as F

import hyperhooks
from hyperhooks.rules import rules_of

STEPS = 12


class Net(nn.Module):
    """`between` stands in the path from the encoder to the head."""

    def __init__(self, between=None, **parts):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8))
        self.between = nn.Identity() if between is None else between
        self.head = nn.Linear(8, 3)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.head(self.between(self.encoder(x)))


def net(forward, **parts):
    return type("Custom", (Net,), {"forward": forward})(**parts)


def batch(size=8):
    x = torch.randn(size, 6)
    return x, x[:, :3].argmax(1)


def loss_of(model, data=None):
    x, y = data or batch()
    dtype = next(model.parameters()).dtype
    return F.cross_entropy(model(x.to(dtype)).float(), y)


def adam(parameters, lr=1e-2):
    return torch.optim.Adam(
        parameters.parameters() if isinstance(parameters, nn.Module) else parameters, lr=lr
    )


def train(model, optimizer=None, steps=STEPS, loss=loss_of, after=None):
    optimizer = optimizer or adam(model)
    for step in range(steps):
        optimizer.zero_grad()
        loss(model).backward()
        optimizer.step()
        if after is not None:
            after(step)
    return model


def _weights(model):
    return [tensor.clone() for tensor in model.state_dict().values()]


def audit(script, *arguments, defaults=False):
    """Run `script` under these checks, or under all. A model that it returns must end as if unwatched."""
    rules = [rule for family in ("optimizer", "flow", "mode") for rule in rules_of(family)]
    chosen = {} if defaults else {"hooks": [], "config": {"plugins": rules}}
    torch.manual_seed(0)
    # Naming an optimizer spares the search for those of earlier tests.
    unused = torch.optim.SGD([torch.zeros(1)])
    with (
        tempfile.TemporaryDirectory() as folder,
        hyperhooks.attach(optimizer=unused, dir=folder, **chosen) as run,
    ):
        del unused
        model = script(*arguments)
    broken = [
        check for check in run.checks if " failed (" in check.reason or "hyperhooks uses" in check.reason
    ]
    assert not broken, broken
    if model is not None:
        torch.manual_seed(0)
        torch.testing.assert_close(
            _weights(model), _weights(script(*arguments)), rtol=0, atol=0, equal_nan=True
        )
    return run


def assert_found(run, code, *culprits):
    """One alarm, which names the culprits and fails its check."""
    alarms = [finding for finding in run.findings if finding.is_alarm]
    assert [finding.code for finding in alarms] == [code], "\n".join(map(str, run.findings))
    for culprit in culprits:
        assert culprit in json.dumps(alarms[0].to_json()), str(alarms[0])
    assert status(run, code) == "failed", run.checks
    return alarms[0]


def assert_quiet(run):
    alarms = [str(finding) for finding in run.findings if finding.is_alarm]
    assert not alarms, "\n".join(alarms)


def notes(run):
    return [finding.code for finding in run.findings if not finding.is_alarm]


def status(run, check):
    return next(str(found.status) for found in run.checks if found.name == check)
