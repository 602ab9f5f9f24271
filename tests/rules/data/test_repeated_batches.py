import itertools

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from data_runs import expect, status_of, train
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, get_worker_info

REPEATED = "repeated-batches"
POINTS = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))


class Stream(IterableDataset):
    def __init__(self, splits=False, endless=False):
        self.splits, self.endless = splits, endless

    def __iter__(self):
        worker = get_worker_info()
        rows = POINTS[worker.id :: worker.num_workers] if self.splits else POINTS
        return itertools.cycle(rows[:16]) if self.endless else iter(rows)


class Sampled(Dataset):
    def __init__(self, draw):
        self.draw, self.random = draw, np.random.default_rng(0)

    def __len__(self):
        return 96

    def __getitem__(self, index):
        return POINTS[self.draw(self.random, index)]


def restarted(loader):
    return lambda _: next(iter(loader))


def never_renewed():
    loader = DataLoader(POINTS, 6)
    batches = iter(loader)
    return lambda _: batch if (batch := next(batches, None)) is not None else next(iter(loader))


def fit(batches, fetch=lambda batch: batch):
    return train(nn.Linear(4, 1), lambda model, batch: model(fetch(batch)).square().mean(), batches)


LOADERS = {
    "workers share a stream": (REPEATED, lambda: DataLoader(Stream(), 8, num_workers=2)),
    "workers split a stream": (None, lambda: DataLoader(Stream(splits=True), 8, num_workers=2)),
    "workers share a generator": (
        REPEATED,
        lambda: DataLoader(Sampled(lambda r, _: r.integers(96)), 8, num_workers=3),
    ),
    "the index is ignored": (REPEATED, lambda: DataLoader(Sampled(lambda _, index: 0), 8, shuffle=True)),
    "a small stream goes round": (None, lambda: itertools.islice(DataLoader(Stream(endless=True), 8), 20)),
    "one batch is listed many times": (None, lambda: DataLoader([POINTS[:8]] * 20, None)),
    "few distinct rows": (
        None,
        lambda: DataLoader(torch.eye(4)[:2], 1, sampler=RandomSampler(range(2), True, 30)),
    ),
    "each batch is used four times": (None, lambda: (b for b in DataLoader(POINTS, 8) for _ in range(4))),
    "a sampler repeats": (None, lambda: DataLoader(Sampled(lambda _, i: i), 8, sampler=list(range(8)) * 12)),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader(name):
    code, build = LOADERS[name]
    expect(fit(build()), code)


@pytest.mark.parametrize(
    "code, build",
    [
        (REPEATED, lambda: restarted(DataLoader(POINTS, 8))),
        (REPEATED, lambda: restarted(DataLoader(Stream(), 8))),
        (REPEATED, lambda: restarted(Accelerator(cpu=True).prepare(DataLoader(POINTS, 8)))),
        (REPEATED, never_renewed),
        (REPEATED, lambda: lambda _: next(iter(DataLoader(POINTS, 8)))),
        (None, lambda: lambda _: next(iter(DataLoader(POINTS, 8, shuffle=True)))),
        (None, lambda: lambda step: next(iter(DataLoader(POINTS[step:], 8)))),
        (None, lambda: restarted(DataLoader(POINTS, 8, shuffle=True))),
        (None, lambda: restarted(DataLoader(POINTS, 96))),
    ],
)
def test_an_iterator_that_is_started_again(code, build):
    fetch = build()
    expect(
        fit(range(24), lambda step: fetch(step) / 2), code, *(["test_repeated_batches.py"] if code else [])
    )


def test_a_generator_that_restarts_the_loader():
    loader = DataLoader(POINTS, 6)
    expect(fit(next(iter(loader)) for _ in range(12)), "repeated-batches")


def test_one_batch_may_be_overfitted():
    def epochs():
        batch = next(iter(DataLoader(POINTS, 8)))
        yield from [batch] * 12

    expect(fit(epochs()))


def test_a_fixed_validation_batch():
    held_out = DataLoader(POINTS, 8)

    def loss_of(model, batch):
        with torch.no_grad():
            model(next(iter(held_out)))
        return model(batch).square().mean()

    run = train(nn.Linear(4, 1), loss_of, DataLoader(torch.randn(96, 4), 8))
    expect(run)
    assert status_of(run, "distinct-batches").status == "passed"


def test_an_old_variable_in_place_of_the_batch():
    seen = []
    expect(fit(DataLoader(POINTS, 8), lambda batch: seen.append(batch) or seen[0]), REPEATED, "old batch")


def test_a_whole_graph_with_batches_of_edges():
    edges = DataLoader(torch.randperm(96), 8)
    expect(train(nn.Linear(4, 1), lambda model, chosen: model(POINTS)[chosen].square().mean(), edges))
