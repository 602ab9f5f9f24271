"""Trains a tiny Llama: `llama.py BACKEND [OPTION...]`. Prints a hash of the weights and the random state."""

import contextlib
import hashlib
import os
import sys

import torch
import torch.distributed as dist
import transformers
from torch._dynamo.utils import counters

backend, *options = sys.argv[1:]
torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
dropout = 0.1 if "dropout" in options else 0.0
config = transformers.LlamaConfig(vocab_size=32, use_cache=False, attention_dropout=dropout, **sizes)
called = model = transformers.LlamaForCausalLM(config)
rank = int(os.environ.get("RANK", 0))
batches = torch.randint(32, (2, 4, 8), generator=torch.Generator().manual_seed(rank))

if "checkpoints" in options:
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # or no layer is compiled
    model.gradient_checkpointing_enable({"use_reentrant": False})
if "blocks" in options and backend != "none":
    for layer in model.model.layers:
        layer.compile(backend=backend)
if "RANK" in os.environ:
    dist.init_process_group("gloo")
if "fsdp" in options:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh)
if "ddp" in options:
    dist._DEFAULT_FIRST_BUCKET_BYTES = 1024  # so that Dynamo splits the graph at the buckets
    called = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.005)

if "trainer" in options:
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=2,
        per_device_train_batch_size=4,
        report_to=[],
        save_strategy="no",
        use_cpu=True,
        torch_compile_backend=None if backend == "none" else backend,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in batches.flatten(0, 1)]
    transformers.Trainer(model, arguments, train_dataset=data).train()
else:
    if "blocks" not in options and backend != "none":
        called = torch.compile(called, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for ids in batches:
        with torch.autocast("cpu") if "bf16" in options else contextlib.nullcontext():
            loss = called(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

weights = [weight.full_tensor() if "fsdp" in options else weight for weight in model.parameters()]
state = b"".join(tensor.detach().numpy().tobytes() for tensor in (*weights, torch.get_rng_state()))
if not rank:
    print("cache misses:", counters["aot_autograd"]["autograd_cache_miss"])
    print(hashlib.sha256(state).hexdigest(), counters["stats"]["unique_graphs"])
if dist.is_initialized():
    dist.barrier()
    dist.destroy_process_group()
