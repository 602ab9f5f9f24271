"""Ranks that train on the same or overlapping data, and samplers whose epoch is never set."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from distributed.models import Net, spread, train
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
)

SIZE = 96


def examples(size=SIZE, seed=0):
    features = torch.randn(size, 6, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(features, features[:, :3].argmax(1))


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Augmented(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.randn(6) + index % 3, index % 3


class Stream(IterableDataset):
    def __init__(self, start=0, every=1):
        self.indices = range(start, SIZE, every)

    def __iter__(self):
        data = examples()
        return (data[index] for index in self.indices)


def fit(batches, epochs=1, before_epoch=lambda epoch: None, prepare=lambda *batch: batch, after_step=None):
    model = DDP(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(epochs):
        before_epoch(epoch)
        for batch in batches():
            features, labels = prepare(*batch)
            optimizer.zero_grad()
            F.cross_entropy(model(features), labels).backward()
            optimizer.step()
            if after_step:
                after_step(model)


def fit_sampled(data=None, epochs=1, set_epoch=True, **settings):
    data = data or examples()
    sampler = DistributedSampler(data, **settings)
    loader = DataLoader(data, 8, sampler=sampler)
    fit(lambda: loader, epochs, lambda epoch: set_epoch and sampler.set_epoch(epoch))


def no_sampler_and_own_dropout(rank):
    torch.manual_seed(rank)
    fit(lambda: DataLoader(examples(), 8))


def no_sampler_and_own_noise(rank):
    torch.manual_seed(rank)
    fit(lambda: DataLoader(examples(), 8), prepare=lambda x, y: (x + torch.randn_like(x), y))


def unsplit_stream(rank):
    fit(lambda: DataLoader(Stream(), 8))


def drawn_by_hand(rank, own_seed=False):
    data, generator = examples(), seeded(rank * own_seed)
    fit(lambda: (data[torch.randint(SIZE, (8,), generator=generator)] for _ in range(20)))


def few_steps(rank):
    fit(lambda: DataLoader(examples(24), 8))


def full_batch_everywhere(rank):
    fit(lambda: [examples().tensors], epochs=20)


def sampler_with_rank_zero(rank):
    torch.manual_seed(rank)
    fit_sampled(Augmented(), rank=0, num_replicas=2)


def sharded_model_with_one_batch(rank, strategy):
    train(spread(Net(), strategy)[0], steps=10)


def sampler_with_own_seed(rank):
    fit_sampled(Augmented(), seed=rank)


def epoch_set_on_rank_zero(rank):
    fit_sampled(epochs=3, set_epoch=rank == 0)


def shuffled_before_splitting(rank, own_seed=True):
    part = torch.randperm(SIZE * 2, generator=seeded(rank * own_seed))[rank::2].tolist()
    fit(lambda: DataLoader(Subset(examples(SIZE * 2), part), 8, shuffle=True))


def ranges_that_overlap(rank):
    fit(lambda: DataLoader(Subset(examples(), range(rank * 32, rank * 32 + 64)), 8))


def epoch_never_set(rank):
    fit_sampled(Augmented(), epochs=3, set_epoch=False)


def new_sampler_every_epoch(rank):
    data = examples()
    fit(lambda: DataLoader(data, 8, sampler=DistributedSampler(data)), epochs=2)


class OwnSampler:
    epoch, seed = 0, 3

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        order = torch.randperm(SIZE, generator=seeded(self.seed + self.epoch))
        return iter(order[dist.get_rank() :: 2].view(-1, 8).tolist())

    def __len__(self):
        raise AssertionError("counting a sampler's batches may draw random numbers")


def own_batch_sampler(rank, set_epoch=False, epochs=3):
    sampler = OwnSampler()
    loader = DataLoader(examples(), batch_sampler=sampler)
    fit(lambda: loader, epochs, lambda epoch: set_epoch and sampler.set_epoch(epoch))


@pytest.mark.parametrize(
    ("scenario", "options", "code"),
    [
        (no_sampler_and_own_dropout, {}, "ranks-same-data"),
        (no_sampler_and_own_noise, {}, "ranks-same-data"),
        (unsplit_stream, {}, "ranks-same-data"),
        (drawn_by_hand, {}, "ranks-same-data"),
        (few_steps, {}, "ranks-same-data"),
        (full_batch_everywhere, {}, "ranks-same-data"),
        (sampler_with_rank_zero, {}, "ranks-same-data"),
        (sharded_model_with_one_batch, {"strategy": "fsdp2"}, "ranks-same-data"),
        (sharded_model_with_one_batch, {"strategy": "fsdp1"}, "ranks-same-data"),
        (sampler_with_own_seed, {}, "rank-shards-overlap"),
        (shuffled_before_splitting, {}, "rank-shards-overlap"),
        (ranges_that_overlap, {}, "rank-shards-overlap"),
        (epoch_never_set, {}, "same-order-every-epoch"),
        (new_sampler_every_epoch, {}, "same-order-every-epoch"),
        (own_batch_sampler, {}, "same-order-every-epoch"),
        (own_batch_sampler, {"epochs": 2}, "same-order-every-epoch"),
    ],
)
def test_the_fault_is_named_once(two_ranks, scenario, options, code):
    outcome = two_ranks(scenario, **options)
    assert outcome.alarm.code == code
    assert outcome.check(code).status == "failed"


def test_an_epoch_that_one_rank_sets_gives_overlap(two_ranks):
    found = {finding.code: finding for finding in two_ranks(epoch_set_on_rank_zero).alarms}
    assert "epoch is 1 on one and 0 on the other" in found["rank-shards-overlap"].message


def data_split_by_local_rank(rank):
    train(DDP(Net()), rank % 2, 2, steps=10)


def test_equal_ranks_need_not_be_neighbours(four_ranks):
    assert four_ranks(data_split_by_local_rank).alarm.code == "ranks-same-data"


def two_dimensions_with_one_batch(rank):
    train(spread(Net(), "2d")[0], steps=10)


def test_in_a_mesh_only_the_data_parallel_ranks_are_blamed(four_ranks):
    assert four_ranks(two_dimensions_with_one_batch).alarm.facts["compared"] == [0, 2]


def padded_by_the_sampler(rank):
    fit_sampled(examples(35), epochs=3)


def unshuffled(rank):
    fit_sampled(epochs=3, set_epoch=False, shuffle=False)


def own_files_in_the_same_order(rank):
    fit(lambda: DataLoader(examples(seed=rank), 8, shuffle=True, generator=seeded(0)))


def global_batch_sliced_in_the_loop(rank):
    fit(lambda: DataLoader(examples(), 8), prepare=lambda x, y: (x[rank::2], y[rank::2]))


def split_stream(rank):
    fit(lambda: DataLoader(Stream(rank, 2), 4))


def all_data_in_an_order_of_its_own(rank):
    fit(lambda: DataLoader(examples(), 8, shuffle=True, generator=seeded(rank)))


def drawn_with_replacement(rank):
    data = examples()
    fit(lambda: DataLoader(data, 8, sampler=RandomSampler(data, True, 96, seeded(rank))))


def few_distinct_examples(rank):
    features = torch.randint(2, (SIZE * 2, 6), generator=seeded(0)).float()
    fit_sampled(TensorDataset(features, features[:, 0].long()))


def validated_on_one_stream_after_every_step(rank):
    held_out = iter(DataLoader(examples(200, seed=5), 8))
    data, generator = examples(), seeded(rank)

    def validate(model):
        model.eval()
        with torch.no_grad():
            model(next(held_out)[0])
        model.train()

    fit(
        lambda: (data[torch.randint(SIZE, (8,), generator=generator)] for _ in range(20)), after_step=validate
    )


def peeked_and_counted_before_training(rank):
    data = examples()
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 8, sampler=sampler)
    next(iter(loader))
    sum(len(labels) for _, labels in loader)
    fit(lambda: loader, 2, sampler.set_epoch)


def sequence_split_inside_the_model(rank):
    class Sliced(Net):
        def forward(self, tokens):
            return super().forward(tokens.chunk(2, 1)[rank]).repeat(1, 2, 1)

    train(DDP(Sliced()), steps=10)


@pytest.mark.parametrize(
    ("scenario", "options"),
    [
        (drawn_by_hand, {"own_seed": True}),
        (shuffled_before_splitting, {"own_seed": False}),
        (own_batch_sampler, {"set_epoch": True}),
        (padded_by_the_sampler, {}),
        (unshuffled, {}),
        (own_files_in_the_same_order, {}),
        (global_batch_sliced_in_the_loop, {}),
        (split_stream, {}),
        (all_data_in_an_order_of_its_own, {}),
        (drawn_with_replacement, {}),
        (few_distinct_examples, {}),
        (validated_on_one_stream_after_every_step, {}),
        (peeked_and_counted_before_training, {}),
    ],
)
def test_a_correct_run_is_quiet(two_ranks, scenario, options):
    outcome = two_ranks(scenario, **options)
    assert outcome.alarms == [], outcome.stderr
    assert outcome.check("ranks-same-data").status == "passed"


def test_equal_inputs_with_unequal_losses_may_be_a_split_sequence(two_ranks):
    findings = two_ranks(sequence_split_inside_the_model).run.findings
    assert [(f.code, f.severity) for f in findings if f.code.startswith("rank")] == [
        ("ranks-same-data", "info")
    ]
