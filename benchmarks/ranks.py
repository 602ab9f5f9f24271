"""What the checks across ranks cost on each step, on two gloo ranks over loopback.

Their handlers and probes are timed directly, since a step's own time varies by more than they take.
"""

from __future__ import annotations

import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import GPT2Config, GPT2LMHeadModel

import hyperhooks
from hyperhooks.hooks.ranks.births import BirthHook
from hyperhooks.hooks.ranks.epochs import EpochHook
from hyperhooks.hooks.ranks.marks import Marks
from hyperhooks.hooks.ranks.replicas import ReplicaHook

FIRST_STEPS, STEPS = 33, 46


class Stopwatch:
    """Adds up the training thread's CPU time inside the functions that it wraps."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._running = False

    def wrap(self, owner: type, name: str) -> None:
        function: Callable[..., Any] = getattr(owner, name)

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._running:
                return function(*args, **kwargs)
            self._running, began = True, time.thread_time()
            try:
                return function(*args, **kwargs)
            finally:
                self._running = False
                self.seconds += time.thread_time() - began

        setattr(owner, name, timed)


def build(strategy: str) -> torch.nn.Module:
    torch.manual_seed(0)
    model = GPT2LMHeadModel(
        GPT2Config(n_layer=24, n_embd=64, n_head=4, vocab_size=1000, bos_token_id=0, eos_token_id=0)
    )
    if strategy == "DDP":
        return DistributedDataParallel(model)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.transformer.h, model):
        fully_shard(module, mesh=mesh)
    return model


def measure(strategy: str, stopwatch: Stopwatch, folder: str) -> str:
    model = build(strategy)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(dist.get_rank())
    ours, whole = [], []
    with hyperhooks.attach(model, optimizer, dir=folder):
        for _ in range(STEPS):
            tokens = torch.randint(1000, (4, 32))
            stopwatch.seconds, began = 0.0, time.thread_time()
            optimizer.zero_grad()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            ours.append(stopwatch.seconds)
            whole.append(time.thread_time() - began)
    later = sorted(ours[FIRST_STEPS:])[(STEPS - FIRST_STEPS) // 2]
    step = sorted(whole)[STEPS // 2]
    first = sum(ours[:FIRST_STEPS]) / step
    return (
        f"{strategy}: {later * 1e3:.2f} ms of a {step * 1e3:.0f} ms step ({later / step:.1%}); "
        f"the first {FIRST_STEPS} steps take {first:.2f} steps more in all"
    )


def work(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    stopwatch = Stopwatch()
    stopwatch.wrap(Marks, "add")
    for hook in (BirthHook, EpochHook, ReplicaHook):
        for name in [name for name in vars(hook) if name.startswith("on_") or name == "wants"]:
            stopwatch.wrap(hook, name)
    for strategy in ("DDP", "FSDP2"):
        line = measure(strategy, stopwatch, folder)
        if rank == 0:
            print(line)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(work, (scratch,), nprocs=2, start_method="fork")
