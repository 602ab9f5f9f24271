"""Small models and loops for the tests of saves, loads and resumes."""

import ctypes
from collections import OrderedDict

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import hyperhooks


def net(seed=0, **parts):
    torch.manual_seed(seed)
    backbone = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16))
    return nn.Sequential(OrderedDict(backbone=backbone, **(parts or {"head": nn.Linear(16, 4)})))


def adam(*parts, lr=1e-2):
    return torch.optim.Adam([p for part in parts for p in part.parameters() if p.requires_grad], lr=lr)


def fit(forward, optimizer=None, steps=3, after=lambda: None):
    optimizer = optimizer or adam(forward)
    for _ in range(steps):
        optimizer.zero_grad()
        (forward(torch.randn(6, 8)).float() - 1).square().mean().backward()
        optimizer.step()
        after()
    return optimizer


def watch(script, folder, **config):
    """Run `script(folder)` with the default hooks, which have to find its models by themselves."""
    with hyperhooks.attach(dir=folder / "runs", config=config) as run:
        script(folder)
    assert not [check for check in run.checks if " failed (" in check.reason]
    return run


def alarms(run):
    codes = ("trained-but-not-saved", "checkpoint-not-loaded", "resume-mismatch", "uninitialized-tensor")
    return [f for f in run.findings if f.is_alarm and f.code in (*codes, "ema-stalled")]


def assert_named(run, code, culprit):
    assert [finding.code for finding in alarms(run)] == [code]
    assert culprit in str(alarms(run)[0].to_json())


def status(run, name):
    return next(check.status for check in run.checks if check.name == name)


class Leftovers(TorchFunctionMode):
    """Makes new memory hold one byte throughout, by a write that torch cannot see."""

    def __init__(self, byte):
        self.byte = byte

    def __torch_function__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func.__name__ in ("empty", "empty_like") and not out.is_meta:
            shard = getattr(out, "_local_tensor", out)
            ctypes.memset(shard.data_ptr(), self.byte, shard.nbytes)
        return out


class Scripts(dict):
    """Collects scripts for `parametrize`, each with what its finding has to name."""

    def __call__(self, culprit):
        def add(script):
            self[script] = culprit
            return script

        return add if isinstance(culprit, str) else self.setdefault(culprit, None) or culprit
