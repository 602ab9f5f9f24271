"""Weights and buffers that differ between ranks, and the correct runs that look like that."""

import contextlib
import gc
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
from distributed.models import Net, global_batch, mesh_of, mse, shard_fully, split_tensors, spread, train
from torch import nn
from torch.distributed.nn.functional import all_to_all_single
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import hyperhooks


def loop(rank, model, forward=None, steps=12, optimizer=None, reduce=None, after=None, around=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=1e-3)
    for step in range(steps):
        tokens, target = (tensor.chunk(dist.get_world_size())[rank] for tensor in global_batch(step))
        optimizer.zero_grad()
        with around(step) if around else contextlib.nullcontext():
            mse((forward or model)(tokens), target).backward()
        if reduce:
            reduce()
        optimizer.step()
        if after:
            after(step)


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= dist.get_world_size()


def bypassed(rank):
    model = DDP(Net())
    loop(rank, model, forward=model.module)


def always_no_sync(rank):
    model = DDP(Net())
    loop(rank, model, around=lambda step: model.no_sync())


def no_sync_once(rank):
    model = DDP(Net())
    loop(rank, model, around=lambda step: model.no_sync() if step == 5 else contextlib.nullcontext())


def unfrozen_after_wrapping(rank):
    net = Net()
    net.blocks[1].requires_grad_(False)
    model = DDP(net)
    net.blocks[1].requires_grad_(True)
    loop(rank, model)


def head_outside_the_wrapper(rank):
    net = Net()
    head, net.head = net.head, None
    model = nn.Sequential(DDP(net), head)
    loop(rank, model)


def scheduler_on_rank_zero(rank):
    model = DDP(Net())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 7)
    loop(rank, model, optimizer=optimizer, after=lambda step: rank or schedule.step())


def weights_edited_on_one_rank(rank):
    model = DDP(Net())
    bias = model.module.head.bias.data
    loop(rank, model, after=lambda step: rank == 0 and step == 9 and bias.zero_())


def loaded_on_rank_zero_after_wrapping(rank):
    model = DDP(Net())
    if rank == 0:
        model.module.load_state_dict(Net().state_dict())
    loop(rank, model)


def update_skipped_on_one_rank(rank):
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(12):
        tokens, target = (tensor.chunk(2)[rank] for tensor in global_batch(step))
        optimizer.zero_grad()
        mse(model(tokens), target).backward()
        if (rank, step) != (1, 3):
            optimizer.step()


def reduced_into_a_copy(rank):
    model = Net()
    loop(rank, model, reduce=lambda: average(p.grad.clone() for p in model.parameters()))


def reduced_without_a_broadcast(rank):
    torch.manual_seed(rank)
    model = Net()
    loop(rank, model, reduce=lambda: average(p.grad for p in model.parameters()))


def never_wrapped(rank):
    model = Net()
    data = TensorDataset(*(torch.cat(parts) for parts in zip(*map(global_batch, range(8)), strict=True)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for tokens, target in DataLoader(data, 4, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        mse(model(tokens), target).backward()
        optimizer.step()


def tensor_parallel_with_own_seeds(rank):
    torch.manual_seed(rank)
    train(split_tensors(Net(), mesh_of(tp=2)))


def tensor_parallel_with_own_batches(rank):
    train(split_tensors(Net(), mesh_of(tp=2)), rank, 2)


def fsdp_loaded_into_one_copy(rank):
    model, place, places = spread(Net(), "hsdp")
    if rank >= 2:
        model.blocks[2].up.weight.data.to_local().mul_(2)
    train(model, place, places)


@pytest.mark.parametrize(
    ("scenario", "cause", "step", "first"),
    [
        (bypassed, "bypassed", 0, "embed.weight"),
        (always_no_sync, "no_sync", 0, "embed.weight"),
        (no_sync_once, "no_sync", 5, "embed.weight"),
        (unfrozen_after_wrapping, "unregistered", 0, "blocks.1.norm.weight"),
        (head_outside_the_wrapper, "unsynchronised", 0, "1.weight"),
        (scheduler_on_rank_zero, "settings", 7, "embed.weight"),
        (weights_edited_on_one_rank, "update", 9, "head.bias"),
        (loaded_on_rank_zero_after_wrapping, "start", 0, "embed.weight"),
        (update_skipped_on_one_rank, None, 3, "embed.weight"),
        (reduced_into_a_copy, "unsynchronised", 0, "embed.weight"),
        (reduced_without_a_broadcast, "start", 0, "embed.weight"),
        (never_wrapped, "unsynchronised", 0, "embed.weight"),
        (tensor_parallel_with_own_seeds, "start", 0, "embed.weight"),
        (tensor_parallel_with_own_batches, "tensor-gradients", 0, "embed.weight"),
    ],
)
def test_drift_is_named_with_its_cause_first_step_and_parameter(two_ranks, scenario, cause, step, first):
    outcome = two_ranks(scenario)
    found = [finding for finding in outcome.alarms if finding.code == "replicas-drift"]
    assert len(found) == outcome.stderr.count("[replicas-drift]") == 1, outcome.stderr
    assert (found[0].step, found[0].owner_fqn) == (step, first), outcome.stderr
    assert cause is None or (found[0].facts["cause"], outcome.alarms) == (cause, found)
    assert outcome.check("replicas-drift").status == "failed"


def long_run(rank, periodic):
    model = DDP(nn.Sequential(nn.Embedding(11, 4), nn.Linear(4, 1)))
    weights = [tensor.data for tensor in model.parameters()]

    def around(step):
        return model.no_sync() if periodic or step == 270 else contextlib.nullcontext()

    loop(
        rank,
        model,
        steps=280,
        around=around,
        after=lambda step: periodic and step % 50 == 49 and average(weights),
    )


def test_late_drift_has_its_exact_step_and_rare_averaging_is_no_fault(two_ranks):
    found = two_ranks(long_run, periodic=False).alarm
    assert (found.step, found.facts["cause"]) == (270, "no_sync")
    assert two_ranks(long_run, periodic=True).alarms == []


def test_the_copies_of_a_hybrid_sharded_model_are_compared(four_ranks):
    found = four_ranks(fsdp_loaded_into_one_copy).alarm
    assert (found.code, found.owner_fqn) == ("replicas-drift", "blocks.2.up.weight")


def local_sgd_by_hand(rank, wrapped, period=4):
    model = DDP(Net()) if wrapped else Net()
    weights = [tensor.data for tensor in model.parameters()]
    around = (lambda step: model.no_sync()) if wrapped else None
    loop(rank, model, steps=22, around=around, after=lambda step: step % period == 2 and average(weights))


def local_sgd_of_torch(rank):
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hooks
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = DDP(Net())
    alone, _ = dist.new_subgroups(1)
    model.register_comm_hook(hooks.PostLocalSGDState(None, alone, 2), hooks.post_localSGD_hook)
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    loop(rank, model, optimizer=PostLocalSGDOptimizer(inner, PeriodicModelAverager(100, 2)))


def reduced_by_hand(rank):
    model = Net()
    loop(rank, model, reduce=lambda: average(p.grad for p in model.parameters()))


def own_heads_that_ddp_ignores(rank):
    net = Net()
    DDP._set_params_and_buffers_to_ignore_for_model(net, ["head.weight", "head.bias"])
    loop(rank, DDP(net))


class Routed(nn.Linear):
    """Each rank's copy serves a half of every rank's examples."""

    def forward(self, hidden):
        def exchange(tensor):
            return all_to_all_single(torch.empty_like(tensor), tensor.contiguous())

        return exchange(super().forward(exchange(hidden)))


class SummedOverRanks(nn.Linear):
    """Each tensor-parallel rank's copy adds its share to one result."""

    def forward(self, hidden):
        share = super().forward(hidden.detach())
        total = share.detach().clone()
        dist.all_reduce(total)
        return hidden + total + (share - share.detach())


def own_layer_on_each_rank(rank, name, among):
    model, own = Net(), {"ddp": nn.Linear, "tensor-parallel": SummedOverRanks}.get(among, Routed)(8, 8)
    shared = list(model.parameters())
    if among == "nothing":
        model.requires_grad_(False)
    if among == "ddp":
        model.embed, model.head = DDP(model.embed), DDP(model.head)
        model.blocks = nn.ModuleList(map(DDP, model.blocks))
    if among == "tensor-parallel":
        split_tensors(model, mesh_of(tp=2))
        own.weight.data += 0.01 * rank
    model.blocks.insert(1, nn.Sequential(OrderedDict({name: own})))
    if among == "tensor-parallel":
        return train(model)
    return loop(rank, model, reduce=lambda: among == "hand" and average(tensor.grad for tensor in shared))


@pytest.mark.parametrize("name", ["experts", "ffn"])
@pytest.mark.parametrize("among", ["nothing", "hand", "ddp", "tensor-parallel"])
def test_what_may_be_a_ranks_own_experts_is_a_note_under_any_name(two_ranks, among, name):
    outcome = two_ranks(own_layer_on_each_rank, name=name, among=among)
    (note,) = [finding for finding in outcome.run.findings if finding.code == "replicas-drift"]
    assert (outcome.alarms, note.owner_fqn.split(".")[2], note.facts["root"]) == ([], name, "Net")


def named_head_outside_the_wrapper(rank, name):
    net = Net()
    head, net.head = net.head, None
    loop(rank, nn.Sequential(OrderedDict({"body": DDP(net), name: head})))


def test_a_name_does_not_excuse_a_part_outside_the_wrapper(two_ranks):
    found = two_ranks(named_head_outside_the_wrapper, name="expert_head").alarm
    assert (found.code, found.owner_fqn) == ("replicas-drift", "expert_head.weight")


def independent_runs(rank, differ_in):
    torch.manual_seed(rank if differ_in == "seed" else 0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / (1 + rank * (differ_in == "rate")))
    loop(rank if differ_in == "fold" else 0, model, steps=10, optimizer=optimizer)
    dist.all_gather_object([None, None], "the result")


def sharded_optimizer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DDP(Net())
    loop(rank, model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=1e-2))


def best_weights_loaded_on_rank_zero_at_the_end(rank):
    model = DDP(Net())
    loop(rank, model)
    if rank == 0:
        model.module.load_state_dict(Net().state_dict())


def probe_trained_on_rank_zero(rank):
    model = DDP(Net())
    loop(rank, model, after=lambda step: rank == 0 and step == 2 and loop(0, Net(), steps=3))


def samples_held_after_a_long_join(rank):
    from hyperhooks.tensors.samples import Samples

    model = DDP(Net())
    with model.join():
        loop(rank, model, steps=33)
    gc.collect()
    return sum(type(item) is Samples for item in gc.get_objects())


def test_under_join_samples_do_not_pile_up(two_ranks):
    assert max(two_ranks(samples_held_after_a_long_join).results) < 20


def uneven_inputs(rank):
    model = DDP(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        with model.join():
            loop(rank, model, steps=3 + rank, optimizer=optimizer)


@pytest.mark.parametrize(
    ("scenario", "options", "status"),
    [
        (local_sgd_by_hand, {"wrapped": True}, "skipped"),
        (local_sgd_by_hand, {"wrapped": False, "period": 10}, "skipped"),
        (local_sgd_of_torch, {}, "passed"),
        (reduced_by_hand, {}, "passed"),
        (own_heads_that_ddp_ignores, {}, "passed"),
        (independent_runs, {"differ_in": "seed"}, "skipped"),
        (independent_runs, {"differ_in": "rate"}, "skipped"),
        (independent_runs, {"differ_in": "fold"}, "skipped"),
        (sharded_optimizer, {}, "passed"),
        (best_weights_loaded_on_rank_zero_at_the_end, {}, "passed"),
        (probe_trained_on_rank_zero, {}, "passed"),
        (uneven_inputs, {}, "skipped"),
    ],
)
def test_a_correct_run_is_quiet(two_ranks, scenario, options, status):
    outcome = two_ranks(scenario, **options)
    assert outcome.alarms == [], outcome.stderr
    assert outcome.check("replicas-drift").status == status


class Projected(Net):
    def __init__(self, seed):
        super().__init__()
        self.register_buffer("projection", torch.randn(8, 8, generator=torch.Generator().manual_seed(seed)))
        self.register_buffer("rank", torch.tensor(dist.get_rank()))
        self.statistics = nn.BatchNorm1d(4)

    def forward(self, tokens):
        hidden = self.statistics(self.embed(tokens) @ self.projection)
        for block in self.blocks:
            hidden = block(hidden)
        return self.head(hidden)


def with_projection(rank, wrapper, shared):
    model = Projected(0 if shared else rank)
    loop(rank, DDP(model, broadcast_buffers=False) if wrapper == "ddp" else shard_fully(model, mesh_of(dp=2)))


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_constant_buffer_that_differs_is_named_and_running_statistics_are_not(two_ranks, wrapper):
    found = two_ranks(with_projection, wrapper=wrapper, shared=False).alarm
    assert (found.code, found.facts["buffers"]) == ("buffers-differ", ["projection"])
    twin = two_ranks(with_projection, wrapper=wrapper, shared=True)
    assert (twin.alarms, twin.check("buffers-differ").status) == ([], "passed")


def with_table(rank, name, kind):
    model = Net()
    tables = {"ids": torch.arange(4) + 4 * rank, "order": torch.arange(4).roll(rank)}
    model.register_buffer(name, tables.get(kind, torch.full((4,), 1.0 + rank)))
    if kind == "beside own weights":
        DDP._set_params_and_buffers_to_ignore_for_model(model, ["head.weight", "head.bias"])
    loop(rank, DDP(model, broadcast_buffers=False, init_sync=False), steps=6)


@pytest.mark.parametrize("name", ["expert_table", "table"])
@pytest.mark.parametrize(
    ("kind", "severity"),
    [("floats", "warning"), ("order", "warning"), ("ids", "info"), ("beside own weights", "info")],
)
def test_a_buffer_is_graded_by_what_it_holds_and_not_by_its_name(two_ranks, kind, severity, name):
    findings = two_ranks(with_table, name=name, kind=kind).run.findings
    assert [(f.severity, f.owner_fqn) for f in findings if f.code == "buffers-differ"] == [(severity, name)]


def bypassed_before_attach(rank, folder):
    parts = {"wrapper": DDP(Net())}
    with hyperhooks.attach(parts["wrapper"].module, dir=folder) as run:
        loop(rank, parts["wrapper"].module)
    return [finding.facts.get("cause") for finding in run.findings]


def test_a_wrapper_that_was_made_before_attach_is_found(two_ranks, tmp_path):
    # No rank waits for another, so the quicker one may end before it has heard.
    assert ["bypassed"] in two_ranks(bypassed_before_attach, config=None, folder=tmp_path).results


def test_an_unwatched_rank_costs_a_skipped_check(two_ranks):
    outcome = two_ranks(bypassed, unwatched=[1])
    assert outcome.alarms == []
    assert "rank 1 sent nothing" in outcome.check("replicas-drift").reason
