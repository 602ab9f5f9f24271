"""A model with one of everything that a recomputation could get wrong, and the ways to compile it."""

from collections import namedtuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

Mixed = namedtuple("Mixed", ["hidden", "gate"])


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


class Block(nn.Module):
    def __init__(self, dropout, breaks):
        super().__init__()
        self.linear, self.norm, self.act = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True)
        self.drop, self.skip, self.breaks = nn.Dropout(dropout), nn.Identity(), breaks

    def forward(self, x):
        hidden = self.act(self.norm(self.linear(x)))
        if self.breaks:
            torch._dynamo.graph_break()
        gate = 1 - self.drop(hidden).sigmoid()
        return Mixed(self.skip(x) + Doubled.apply(gate), gate)


class Net(nn.Module):
    def __init__(self, dropout=0.0, breaks=False, checkpoints=False):
        super().__init__()
        self.embed = nn.Embedding(16, 8)
        self.blocks = nn.ModuleList(Block(dropout, breaks) for _ in range(2))
        self.mlp = nn.Sequential(nn.Linear(8, 8), nn.GELU())
        self.head = nn.Linear(8, 16)
        self.checkpoints = checkpoints

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x).hidden
        x = checkpoint(self.mlp, x, use_reentrant=False) if self.checkpoints else self.mlp(x)
        return {"logits": self.head(x)}


def loss_of(output, targets):
    return F.cross_entropy(output["logits"], targets)


WAYS = ("model", "blocks", "loss", "forward", "step", "breaks", "step with breaks", "dynamic", "checkpoints")


def build(way="model", dropout=0.0):
    torch.manual_seed(0)
    return Net(dropout, breaks="breaks" in way, checkpoints=way == "checkpoints")


def train(model, way="model", backend="aot_eager", steps=2):
    """With no `backend`, the same loop runs eagerly."""

    def compiled(target, *ways):
        return (
            torch.compile(target, backend=backend, dynamic=way == "dynamic")
            if backend and way in ways
            else target
        )

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    called = compiled(model, "model", "breaks", "dynamic", "checkpoints")
    forward, criterion = compiled(lambda ids: called(ids), "forward"), compiled(loss_of, "loss")
    for block in model.blocks if backend and way == "blocks" else ():
        block.compile(backend=backend)

    def step(ids, targets):
        criterion(forward(ids), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    step = compiled(step, "step", "step with breaks")
    data = torch.Generator().manual_seed(1)
    for index in range(steps):
        step(*torch.randint(16, (2, 6 + index * (way == "dynamic")), generator=data))
    return model
