"""Small models and loops for tests that attach in their own process."""

import torch
from torch import nn

from hyperhooks import Hook
from hyperhooks.events import Mode


def mlp(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def loss_of(model):
    return model(torch.randn(3, 5, 4)).square().mean()


def train(model, optimizer, steps=3, loss=loss_of):
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()


def rows(attachment, **wanted):
    import hyperhooks

    table = hyperhooks.load(attachment.path).stats().to_pylist()
    return [row for row in table if all(row[column] == value for column, value in wanted.items())]


def codes(attachment):
    return [finding.code for finding in attachment.findings if finding.is_alarm]


def check(attachment, name):
    return next(item for item in attachment.checks if item.name == name)


class Towers(nn.Module):
    """Images and text. `cut` gets what the vision tower has made."""

    def __init__(self, cut=lambda seen: seen):
        super().__init__()
        torch.manual_seed(0)
        self.vision = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.text = nn.Embedding(10, 8)
        self.head = nn.Linear(8, 10)
        self.cut = cut

    def forward(self, input_ids, labels=None, pixel_values=None):
        hidden = self.text(input_ids).mean(1)
        if pixel_values is not None:
            hidden = hidden + self.cut(self.vision(pixel_values))
        return nn.functional.cross_entropy(self.head(hidden), labels)


def batch(images=True):
    fields = {"input_ids": torch.randint(10, (4, 3)), "labels": torch.randint(10, (4,))}
    return {**fields, "pixel_values": torch.randn(4, 6)} if images else fields


class Log(Hook):
    """Notes the name, step and micro-batch of the events that it is told to hear."""

    def __init__(self, *names, modes=(Mode.TRAIN,)):
        self.modes = modes
        self.entries = []
        for name in names:
            setattr(
                self,
                f"on_{name}",
                lambda event, _, name=name: self.entries.append((name, event.step, event.micro)),
            )

    def steps(self, name):
        return [step for heard, step, _ in self.entries if heard == name]
