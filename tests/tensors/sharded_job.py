"""Four real ranks. For each case, the shards' statistics have to add up to the whole tensor's."""

import json
import os
import signal
import sys
import traceback

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from hyperhooks.records import Stats
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.measure import measure
from hyperhooks.tensors.norms import Norms
from hyperhooks.tensors.packed import merge
from hyperhooks.tensors.unwrap import local

RANKS = 4


def adds_up(tensor, whole):
    for per_sample in False, True:
        parts = [None] * RANKS
        dist.all_gather_object(parts, measure(tensor, per_sample)[1])
        info, packed = measure(whole, per_sample)
        found, expected = Stats.unpack(info, merge(parts)), Stats.unpack(info, packed)
        if (found.checksum, found.min, found.max) != (expected.checksum, expected.min, expected.max):
            return False
        if not np.allclose(found.sketch, expected.sketch, atol=1e-3):
            return False
    return True


def cases(line, square):
    torch.manual_seed(0)
    for shape in (8, 512), (5, 7, 301), (1, 6), (9,):
        whole, last = torch.randn(shape), len(shape) - 1
        for dims in (0,), (last,), (0, 0), (0, last), (last, 0):
            mesh = line if len(dims) == 1 else square
            yield f"{shape} on {dims}", distribute_tensor(whole, mesh, [Shard(dim) for dim in dims]), whole
    whole = torch.randn(6, 50, dtype=torch.complex64)
    yield "complex", distribute_tensor(whole, line, [Shard(1)], src_data_rank=None), whole
    model = torch.nn.Sequential(torch.nn.Linear(70, 12), torch.nn.Linear(12, 70, bias=False))
    wholes = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
    parallelize_module(model, square["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    for name, parameter in fully_shard(model, mesh=square["dp"]).named_parameters():
        yield f"fsdp {name}", parameter, wholes[name]


def observe(rank):
    line = init_device_mesh("cpu", (RANKS,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    pair = DeviceMesh("cpu", [2, 3])
    tensors = {name: (tensor, whole) for name, tensor, whole in cases(line, square)}
    facts = {"adds_up": {name: adds_up(*both) for name, both in tensors.items()}}
    summed = collectives.all_reduce(torch.full((1000,), rank + 1.0), "sum", line)
    facts["collective"] = [type(summed).__name__, tensor_stats(summed).mean, type(local(summed)).__name__]
    partial = DTensor.from_local(torch.full((4,), rank + 1.0), square, [Replicate(), Partial()])
    outside = DTensor.from_local(torch.ones(3), pair, [Shard(0)])
    if rank == 0:  # alone, so that a collective would hang
        facts["strided"] = tensor_stats(tensors["fsdp 0.weight"][0]).to_json()
        facts["partial"] = tensor_stats(partial).to_json()
        facts["outside"] = tensor_stats(outside).numel
        facts["norms"] = Norms([partial, outside]).result()[0].tolist()
    dist.barrier()
    return facts


def run_rank(rank):
    signal.alarm(200)
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=RANKS)
    facts = observe(rank)
    if rank == 0:
        print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    # Forked, so that torch is imported once.
    for rank in range(RANKS):
        if os.fork() == 0:
            try:
                run_rank(rank)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    sys.exit(max(os.wait()[1] != 0 for _ in range(RANKS)))
