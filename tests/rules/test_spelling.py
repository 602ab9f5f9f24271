"""A finding depends on what a script does, never on its names, comments or layout."""

import re

import pytest
import torch

import hyperhooks

SCRIPT = """
import torch
from torch import nn
from torch.nn import functional as F

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.1), nn.Linear(8, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, inputs):
        return self.head(self.body(inputs))

def main(folder):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for index in range(48):
        inputs = torch.randn(8, 6)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), inputs[:, :3].argmax(1))
        loss.backward()
        optimizer.step()
    torch.save(model.state_dict(), folder / "final.pt")
"""
FAULTS = {
    "no-gradient": ("self.body(inputs)", "self.body(inputs).detach()"),
    "zero-gradient": ("self.body(inputs)", "self.body(inputs).round()"),
    "softmax-before-cross-entropy": ("model(inputs)", "model(inputs).softmax(1)"),
    "param-not-in-optimizer": ("Adam(model.", "Adam(model.body."),
    "gradients-wiped": ("optimizer.step()", "if index % 4 == 3: optimizer.step()"),
    "missing-optimizer-step": ("optimizer.step()", "pass"),
    "train-in-eval-mode": ("model = Net()", "model = Net().eval()"),
    "trained-but-not-saved": ("save(model.", "save(model.body."),
}
RENAMINGS = [
    {"body": "teacher", "head": "discount_head", "Net": "TargetNetwork", "model": "ema_model"},
    {"body": "frozen_backbone", "head": "aux_pooler", "Net": "Discriminator", "inputs": "adv_noise"},
    {"body": "experts", "head": "probe", "optimizer": "critic_optimizer", "loss": "fisher_penalty"},
]


def findings_of(source, folder):
    path, names = folder / "train.py", {}
    folder.mkdir()
    path.write_text(source)
    exec(compile(source, str(path), "exec"), names)
    torch.manual_seed(0)
    with hyperhooks.attach(dir=folder / "runs") as run:
        names["main"](folder)
    return [(finding.code, finding.severity, finding.owner_fqn) for finding in run.findings]


def renamed(text, names):
    return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), text)


def reformatted(source):
    source = source.replace("loss.backward()", "loss.backward(\n        )\n        print(end='')")
    return re.sub(r"(?m)\)$", ")  # p.grad.norm(), w.data.zero_(), stop_gradient, on purpose\n\n", source)


@pytest.mark.parametrize("code", FAULTS)
def test_a_faulty_script_keeps_its_finding(code, tmp_path):
    source = SCRIPT.replace(*FAULTS[code])
    found = findings_of(source, tmp_path / "plain")
    assert [finding[0] for finding in found] == [code]
    assert findings_of(reformatted(source), tmp_path / "reformatted") == found
    for number, names in enumerate(RENAMINGS):
        expected = [(code, severity, renamed(owner, names)) for _, severity, owner in found]
        assert findings_of(renamed(source, names), tmp_path / str(number)) == expected


def test_a_logged_norm_excuses_no_wiped_gradients(tmp_path):
    source = SCRIPT.replace(*FAULTS["gradients-wiped"])
    logged = source.replace("loss.backward()", "loss.backward(); model.head.weight.grad.norm()")
    assert findings_of(logged, tmp_path / "logged") == [("gradients-wiped", "error", "Net")]
