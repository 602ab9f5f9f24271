"""A single process against real ranks."""

import pytest
import torch
from distributed.jobs import Job
from support import needs_torch_2_9
from torch import nn

import hyperhooks
from hyperhooks.analysis.compare import compare
from hyperhooks.analysis.compare.text import describe

WIDTH, LENGTH, WORDS = 16, 6, 23


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU()
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, mask):
        x = self.words(tokens) * mask[..., None] + self.places(torch.arange(LENGTH)[None])
        return nn.functional.cross_entropy(
            self.head(self.blocks(x)).flatten(0, 1), tokens.roll(1, 1).flatten()
        )


def scenario(rank, data=None, tensor=1, parts=1, fault=None):
    torch.manual_seed(0)
    net = model = Net()
    if fault == "forward":
        net.blocks[1].act.approximate = "tanh"
    if fault == "one rank" and rank == 1:
        net.blocks[1].norm.eps = 0.01
    groups = torch.distributed.get_world_size() // tensor if data else 1
    if data or tensor > 1:
        model = parallel(net, data, groups, tensor)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, foreach=False)
    for step in range(3):
        tokens = torch.randint(WORDS, (8, LENGTH), generator=torch.Generator().manual_seed(step))
        for part in tokens[rank // tensor :: groups].chunk(parts):
            loss = (net if fault == "unsynchronised" else model)(part, torch.ones(part.shape))
            (loss / parts).backward()
        optimizer.step()
        optimizer.zero_grad()


def parallel(net, data, groups, tensor):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if data == "ddp":
        return nn.parallel.DistributedDataParallel(net)
    mesh = init_device_mesh("cpu", (groups, tensor), mesh_dim_names=("data", "tensor"))
    for block in net.blocks:
        if tensor > 1:
            parallelize_module(block, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        if data:
            fully_shard(block, mesh=mesh["data"])
    return fully_shard(net, mesh=mesh["data"]) if data else net


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    with hyperhooks.attach(config="stats", dir=tmp_path_factory.mktemp("single")) as attached:
        scenario(0)
    return attached.path


@pytest.fixture(scope="module")
def jobs():
    started = {2: Job(2), 4: Job(4)}
    yield started
    for job in started.values():
        job.stop()


@pytest.fixture
def launch(jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda ranks=2, **options: jobs[ranks](scenario, config="stats", **options).run


LAYOUTS = {
    "ddp": {"data": "ddp"},
    "ddp-accumulated": {"data": "ddp", "parts": 2},
    "fsdp": {"data": "fsdp"},
    "tensor": {"tensor": 2},
    "fsdp-and-tensor": {"data": "fsdp", "tensor": 2, "ranks": 4},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@needs_torch_2_9
def test_a_correct_run_is_equal_and_a_wrong_module_is_named(layout, single, launch):
    correct = launch(**LAYOUTS[layout])
    for a, b in ((single, correct), (correct, single)):
        found = compare(a, b)
        assert found.verdict == "drift" and not found.only_a and not found.only_b, describe(found)
        assert {entry.kind for entry in found.depth} == {"param", "input", "output", "grad_output", "grad"}
        assert found.sensitivity[-1].distance < 1e-3
    first = compare(single, launch(**LAYOUTS[layout], fault="forward")).first_divergence
    assert (first.step, first.name, first.kind) == (0, "blocks.1.act", "output")


@needs_torch_2_9
def test_two_parallel_layouts_are_equal(launch):
    ddp, fsdp, tensor = (launch(**LAYOUTS[name]) for name in ("ddp", "fsdp", "tensor"))
    assert compare(ddp, fsdp).equal and compare(fsdp, tensor).equal


def test_a_fault_of_one_rank(single, launch):
    faulty = launch(data="fsdp", fault="one rank")
    assert compare(single, faulty).first_divergence.name == "blocks.1.norm"
    first = compare(launch(data="fsdp"), faulty).first_divergence
    assert (first.rank, first.name) == (1, "blocks.1.norm")


def test_gradients_that_were_never_reduced(single, launch):
    first = compare(single, launch(data="ddp", fault="unsynchronised")).first_divergence
    assert (first.step, first.kind) == (0, "grad")
