"""Saves, loads and resumes under DDP and FSDP2."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checkpointing import Leftovers, adam, fit, net
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor
from torch.nn.parallel import DistributedDataParallel


def spread(model, strategy):
    if strategy == "ddp":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    fully_shard(model.backbone, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def train(rank, model, optimizer=None, **options):
    torch.manual_seed(rank)
    return fit(model, optimizer, **options)


def gathered_save(rank, strategy, fault, folder):
    model = spread(net(), strategy)
    train(rank, model)
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    if rank == 0:
        kept = {key: value for key, value in state.items() if not (fault and "backbone.2" in key)}
        torch.save(kept, os.path.join(folder, "model.pt"))


def sharded_resume(rank, strategy, fault, folder):
    model = spread(net(), strategy)
    optimizer = train(rank, model)
    dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    model = spread(net(1), strategy)
    optimizer = adam(model)
    state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    train(rank, model, adam(model) if fault else optimizer)


def lenient_load(rank, strategy, fault, folder):
    model = net()
    model.load_state_dict(
        {"model." * fault + key: value for key, value in net(1).state_dict().items()}, False
    )
    train(rank, spread(model, strategy))


def meta_start(rank, strategy, fault, folder):
    with torch.device("meta"):
        model = net()
    model = spread(model, strategy) if strategy == "fsdp" else model
    with Leftovers(0):
        model.to_empty(device="cpu")
    for layer in [model.backbone[0], model.backbone[2], model.backbone[3], model.head][: 4 - fault]:
        if strategy == "fsdp" or rank == 0:  # DDP broadcasts rank 0's
            for tensor in layer.parameters():
                torch.nn.init.uniform_(tensor, -0.3, 0.3)
    train(rank, spread(model, strategy) if strategy == "ddp" else model)


def averaged(rank, strategy, fault, folder):
    model = spread(net(), strategy)
    slow = [
        copy.deepcopy(p.detach()).to(torch.bfloat16 if fault else torch.float32) for p in model.parameters()
    ]

    @torch.no_grad()
    def follow():
        for own, fast in zip(slow, model.parameters(), strict=True):
            own.lerp_(fast.to(own.dtype), 0.001)

    train(rank, model, steps=15, after=follow)


CASES = [
    (gathered_save, "trained-but-not-saved", "backbone.2"),
    (sharded_resume, "resume-mismatch", "backbone"),
    (lenient_load, "checkpoint-not-loaded", "backbone"),
    (meta_start, "uninitialized-tensor", "head"),
    (averaged, "ema-stalled", "backbone"),
]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(("scenario", "code", "culprit"), CASES)
def test_each_kind_is_named_and_its_twin_is_quiet(scenario, code, culprit, strategy, two_ranks, tmp_path):
    def alarms(fault):
        return two_ranks(scenario, strategy=strategy, fault=fault, folder=str(tmp_path)).alarms

    assert alarms(False) == []
    found = alarms(True)
    assert [finding.code for finding in found] == [code]
    assert culprit in str(found[0].to_json())


def shards_copied_by_hand(rank, copies, folder):
    model, path = spread(net(), "fsdp"), os.path.join(folder, f"{rank}.pt")
    optimizer = train(rank, model, steps=20)
    weights = {key: value.full_tensor().bfloat16() for key, value in model.state_dict().items()}
    torch.save({"model": weights, "optimizer": optimizer.state_dict()}, path)
    model, state = spread(net(1), "fsdp"), torch.load(path, weights_only=False)
    for key, weight in model.named_parameters() if copies else ():
        weight.data.copy_(
            distribute_tensor(state["model"][key].float(), weight.device_mesh, weight.placements)
        )
    optimizer = adam(model)
    optimizer.load_state_dict(state["optimizer"])
    train(rank, model, optimizer)


@pytest.mark.parametrize(("copies", "codes"), [(True, []), (False, ["resume-mismatch"])])
def test_sharded_weights_may_be_copied_in_by_hand(copies, codes, two_ranks, tmp_path):
    outcome = two_ranks(shards_copied_by_hand, copies=copies, folder=str(tmp_path))
    assert [finding.code for finding in outcome.alarms] == codes


def slice_of_each_rank(rank, writers, name, folder):
    model = spread(net(), "ddp")
    train(rank, model)
    if rank < writers:
        torch.save(dict(list(model.state_dict().items())[rank::2]), os.path.join(folder, name.format(rank)))
    dist.barrier()


@pytest.mark.parametrize("name", ["rank{}.pt", "w{}.pt"])
@pytest.mark.parametrize(("writers", "codes"), [(2, []), (1, ["trained-but-not-saved"])])
def test_a_save_may_lack_what_another_rank_has_written(writers, codes, name, two_ranks, tmp_path):
    outcome = two_ranks(slice_of_each_rank, writers=writers, name=name, folder=str(tmp_path))
    assert [finding.code for finding in outcome.alarms] == codes
