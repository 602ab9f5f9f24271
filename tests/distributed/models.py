"""One small model, each way of spreading it over ranks, and a loop that trains it."""

import hashlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WIDTH, LENGTH, VOCABULARY, BATCH = 8, 4, 11, 8
UNCOMPILED_CALLS = []


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.act = nn.GELU()
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.down(self.act(self.up(self.norm(hidden))))


class Fragile(Block):
    """With `floor` 0 the root's gradient is infinite, and with -1 the root is NaN."""

    def __init__(self):
        super().__init__()
        self.floor = torch.ones(())

    def forward(self, hidden):
        if not torch.compiler.is_compiling():
            UNCOMPILED_CALLS.append(1)
        inner = self.act(self.up(self.norm(hidden)))
        return hidden + self.down(inner + (inner - inner.detach() + self.floor).sqrt())


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(3))
        self.head = nn.Linear(WIDTH, 1)  # one row, so that a rank's shard is empty

    def forward(self, hidden):
        if self.embed is not None:
            hidden = self.embed(hidden)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden if self.head is None else self.head(hidden)


def global_batch(step):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(step))
    return tokens, tokens.float().unsqueeze(-1).sin()


def fingerprint(model):
    shards = (getattr(tensor, "_local_tensor", tensor).detach() for tensor in model.parameters())
    return hashlib.sha256(b"".join(shard.contiguous().numpy().tobytes() for shard in shards)).hexdigest()


def mesh_of(**sizes):
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def shard_fully(model, mesh):
    from torch.distributed.fsdp import fully_shard

    for block in model.blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def split_tensors(model, mesh, sequence=False):
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor import parallel as tp

    between = Shard(1) if sequence else Replicate()
    plan = {
        "blocks.*.up": tp.ColwiseParallel(input_layouts=between),
        "blocks.*.down": tp.RowwiseParallel(output_layouts=between),
    }
    if sequence:
        plan["embed"] = tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=between)
        plan["blocks.*.norm"] = tp.SequenceParallel(use_local_output=True)
        plan["head"] = tp.ColwiseParallel(input_layouts=between, output_layouts=Replicate())
        model.head = nn.Linear(WIDTH, 2)
    return tp.parallelize_module(model, mesh, plan)


def spread(model, strategy):
    """The model to call, and this rank's place among those that split the batch, and their number."""
    rank, size = (dist.get_rank(), dist.get_world_size()) if strategy != "single" else (0, 1)
    if strategy == "ddp":
        return DistributedDataParallel(model), rank, size
    if strategy == "ddp-views":
        return DistributedDataParallel(model, gradient_as_bucket_view=True, static_graph=True), rank, size
    if strategy == "fsdp2":
        return shard_fully(model, mesh_of(dp=size)), rank, size
    if strategy == "hsdp":
        return shard_fully(model, mesh_of(copies=2, shards=size // 2)), rank, size
    if strategy == "fsdp1":
        from torch.distributed.fsdp import FullyShardedDataParallel
        from torch.distributed.fsdp.wrap import ModuleWrapPolicy

        policy = ModuleWrapPolicy({type(model.blocks[0])})
        return (
            FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu")),
            rank,
            size,
        )
    if strategy == "fsdp1-original":
        from torch.distributed.fsdp import FullyShardedDataParallel

        return (
            FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu")),
            rank,
            size,
        )
    if strategy in ("tp", "sp"):
        return split_tensors(model, mesh_of(tp=size), sequence=strategy == "sp"), 0, 1
    if strategy == "2d":
        mesh = mesh_of(dp=size // 2, tp=2)
        return shard_fully(split_tensors(model, mesh["tp"]), mesh["dp"]), rank // 2, size // 2
    return model, 0, 1


def mse(output, target):
    return F.mse_loss(output[..., :1], target)


def train(model, place=0, places=1, steps=4, before_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        before_step(step)
        tokens, target = (tensor.chunk(places)[place] for tensor in global_batch(step))
        optimizer.zero_grad()
        mse(model(tokens), target).backward()
        optimizer.step()
    return fingerprint(model)


def train_pipeline(model, rank, schedule="Schedule1F1B", steps=4, before_step=lambda step: None):
    from torch.distributed import pipelining

    if rank == 0:
        model.blocks, model.head = model.blocks[:2], None
    else:
        model.embed, model.blocks = None, nn.ModuleList(model.blocks[2:])
    stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
    kind = getattr(pipelining, schedule)
    runner = kind([stage] if "Interleaved" in schedule else stage, n_microbatches=2, loss_fn=mse)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(steps):
        before_step(step)
        tokens, target = global_batch(step)
        optimizer.zero_grad()
        runner.step(tokens) if rank == 0 else runner.step(target=target)
        optimizer.step()
    return fingerprint(model)
