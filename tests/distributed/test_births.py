"""The rank where a NaN was born is told from those that received it."""

import pytest
import torch
from distributed.models import Block, Net, mesh_of, shard_fully, spread, train, train_pipeline
from torch.distributed.fsdp import fully_shard

BAD_STEP = 2


class Fragile(Block):
    """With `floor` 0 the root's gradient is infinite, and with -1 the root is NaN."""

    def __init__(self):
        super().__init__()
        self.floor = torch.ones(())

    def forward(self, hidden):
        inner = self.act(self.up(self.norm(hidden)))
        return hidden + self.down(inner + (inner * 0 + self.floor).sqrt())


def spoiler(block, rank, bad_rank, direction):
    floor = block.floor
    return lambda step: (rank, step) == (bad_rank, BAD_STEP) and floor.fill_(-(direction == "forward"))


def with_nan(rank, strategy, direction, bad_rank=1):
    net = Net(Fragile)
    spoil = spoiler(net.blocks[1], rank, bad_rank, direction)
    train(*spread(net, strategy), before_step=spoil)


def assert_born(outcome, rank, direction):
    found = outcome.alarm
    assert (found.rank, found.step, found.facts["born_on"]) == (rank, BAD_STEP, [rank]), outcome.stderr
    assert f"born on rank {rank}" in found.message
    assert direction is None or found.code == f"nan-in-{direction}"
    return found


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("strategy", ["ddp", "ddp-views", "fsdp2"])
def test_data_parallel(two_ranks, strategy, direction):
    found = assert_born(two_ranks(with_nan, strategy=strategy, direction=direction), 1, direction)
    assert found.owner_fqn == "blocks.1"


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize("strategy", ["tp", "sp", "fsdp1"])
def test_tensor_parallel_and_fsdp1(two_ranks, strategy, direction):
    assert_born(two_ranks(with_nan, strategy=strategy, direction=direction), 1, None)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_two_dimensions(four_ranks, direction):
    assert_born(four_ranks(with_nan, strategy="2d", direction=direction, bad_rank=3), 3, None)


def in_pipeline(rank, direction):
    net, bad_rank = Net(Fragile), int(direction == "backward")
    spoil = spoiler(net.blocks[1 + bad_rank], rank, bad_rank, direction)
    train_pipeline(net, rank, before_step=spoil)


@pytest.mark.parametrize(("direction", "rank"), [("forward", 0), ("backward", 1)])
def test_a_pipeline_stage_is_not_blamed_for_what_it_was_sent(two_ranks, direction, rank):
    assert_born(two_ranks(in_pipeline, direction=direction), rank, None)


def with_compiled_blocks(rank, direction, style):
    torch._dynamo.reset()
    net, mesh = Net(Fragile), mesh_of(dp=2)
    spoil = spoiler(net.blocks[1], rank, 1, direction)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for index, block in enumerate(net.blocks):
        if style == "method":
            block.compile(backend="aot_eager")
        else:
            net.blocks[index] = torch.compile(block, backend="aot_eager", fullgraph=True)
    model = fully_shard(net, mesh=mesh) if style == "one-unit" else shard_fully(net, mesh)
    weights = train(model, rank, 2, before_step=spoil if direction else lambda step: None)
    return weights, torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs


@pytest.mark.parametrize("style", ["wrapper", "method", "one-unit"])
def test_fsdp2_with_compiled_blocks(two_ranks, style):
    for direction in ("forward", "backward"):
        found = assert_born(two_ranks(with_compiled_blocks, direction=direction, style=style), 1, direction)
        assert found.owner_fqn == "blocks.1"
    watched, bare = (
        two_ranks(with_compiled_blocks, config, direction=None, style=style) for config in ("1", None)
    )
    assert (watched.results, watched.alarms) == (bare.results, [])
