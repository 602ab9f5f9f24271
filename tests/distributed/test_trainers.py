"""Real trainers and models on two ranks."""

import os

import pytest
import torch
from distributed.models import fingerprint, mesh_of


def tiny_language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=50, **sizes))


def with_the_trainer(rank, folder, seed_by_rank=False):
    from transformers import Trainer, TrainingArguments

    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": 2,
        "LOCAL_WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
    }
    before = dict(os.environ)
    os.environ.update({name: str(value) for name, value in place.items()})
    try:
        model, rows = tiny_language_model(), torch.randint(3, 50, (150, 12))
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo",
            per_device_train_batch_size=8,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            eval_strategy="epoch",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            seed=rank * seed_by_rank,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        Trainer(model, arguments, train_dataset=data, eval_dataset=data[:8]).train()
    finally:
        os.environ.clear()
        os.environ.update(before)
    return fingerprint(model)


def test_the_trainer_is_quiet_and_unchanged(two_ranks, tmp_path):
    watched, bare = (two_ranks(with_the_trainer, config, folder=str(tmp_path)) for config in ("1", None))
    assert (watched.results, watched.alarms, watched.run.steps) == (bare.results, [], 10)
    assert {watched.check(name).status for name in ("replicas-drift", "rank-shards-overlap")} == {"passed"}


def test_a_seed_for_each_rank_makes_the_trainer_s_shards_overlap(two_ranks, tmp_path):
    outcome = two_ranks(with_the_trainer, folder=str(tmp_path), seed_by_rank=True)
    assert outcome.alarm.code == "rank-shards-overlap"


def sharded_llama(rank, strategy):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import parallel as tp

    model = tiny_language_model()
    if strategy == "fsdp2":
        model.gradient_checkpointing_enable()
        mesh, policy = mesh_of(dp=2), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    else:
        plan = {
            f"model.layers.*.*.{name}_proj": tp.ColwiseParallel() for name in ("q", "k", "v", "gate", "up")
        }
        plan |= {f"model.layers.*.*.{name}_proj": tp.RowwiseParallel() for name in ("o", "down")}
        tp.parallelize_module(model, mesh_of(tp=2), plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    torch.manual_seed(rank if strategy == "fsdp2" else 0)
    for _ in range(5):
        # An evaluation leaves FSDP2's root unsharded until the next backward.
        with torch.no_grad():
            model.eval()(input_ids=torch.randint(3, 50, (2, 12)))
        for _ in range(2):
            tokens = torch.randint(3, 50, (4, 12))
            model.train()(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return fingerprint(model)


@pytest.mark.parametrize("strategy", ["fsdp2", "tp"])
def test_a_sharded_language_model_is_quiet_and_unchanged(two_ranks, strategy):
    watched, bare = (two_ranks(sharded_llama, config, strategy=strategy) for config in ("1", None))
    assert (watched.results, watched.alarms, watched.run.steps) == (bare.results, [], 5)
