"""Trains the model on a pipeline of processes, split as a plan says.

    python train_pipelined.py split.json [other_split.json ...]

A split is the output of `hyperhooks plan pipeline --format torch`. The first step's gradients are checked
against one process's. Several splits take turns, so that their step times can be compared.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from model import accumulate_gradients, batch, build_model, loss_of
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.utils.checkpoint import checkpoint


class Chunk(nn.Module):
    """Some consecutive modules of a Llama."""

    def __init__(self, model: Any, names: list[str], recomputed: dict[str, str]) -> None:
        super().__init__()
        self.rotary = model.model.rotary_emb  # it has no weights, and every chunk needs it
        self.names = [name for name in names if name != "model.rotary_emb"]
        self.parts = nn.ModuleList(model.get_submodule(name) for name in self.names)
        self.recomputed = recomputed

    def forward(self, hidden: Tensor) -> Tensor:
        angles = None
        for name, part in zip(self.names, self.parts, strict=True):
            if not name.startswith("model.layers."):
                hidden = part(hidden)
                continue
            angles = angles or self.rotary(hidden, torch.arange(hidden.shape[1])[None])
            if name in self.recomputed:
                hidden = checkpoint(part, hidden, position_embeddings=angles, use_reentrant=False)
            else:
                hidden = part(hidden, position_embeddings=angles)
        return hidden


class Pipeline:
    """This process's share of one split."""

    def __init__(self, split: dict[str, Any], rank: int) -> None:
        self.micro_batches, model = split["micro_batches"], build_model()
        own = [index for index, home in enumerate(split["ranks"]) if home == rank]
        self.chunks = [Chunk(model, split["modules"][index], split["recompute"]) for index in own]
        self.stages = [
            pipelining.PipelineStage(chunk, index, len(split["ranks"]), torch.device("cpu"))
            for index, chunk in zip(own, self.chunks, strict=True)
        ]
        stages = self.stages if len(own) > 1 else self.stages[0]
        self.schedule = getattr(pipelining, split["schedule"])(stages, self.micro_batches, loss_fn=loss_of)
        self.optimizer = torch.optim.AdamW(nn.ModuleList(self.chunks).parameters(), lr=1e-4)

    def forward_and_backward(self, step: int) -> float:
        """The milliseconds until every stage is through. As in the plan, the update is left out."""
        tokens, targets = batch(step, self.micro_batches)
        inputs = [tokens] if self.stages[0].is_first else []
        self.optimizer.zero_grad(set_to_none=False)
        dist.barrier()
        start = time.perf_counter()
        self.schedule.step(*inputs, target=targets if self.stages[-1].is_last else None, return_outputs=False)
        dist.barrier()
        return (time.perf_counter() - start) * 1000

    def gradient_error(self) -> float:
        """Against the whole model in one process, relative to each parameter's largest gradient."""
        whole, errors = build_model(), [0.0]
        accumulate_gradients(whole, 0, self.micro_batches)
        for chunk in self.chunks:
            for name, part in zip(chunk.names, chunk.parts, strict=True):
                for ours, theirs in zip(
                    part.parameters(), whole.get_submodule(name).parameters(), strict=True
                ):
                    errors.append(((ours.grad - theirs.grad).abs().max() / theirs.grad.abs().max()).item())
        worst = torch.tensor(errors).nan_to_num(nan=1.0).max()
        dist.all_reduce(worst, dist.ReduceOp.MAX)
        return worst.item()


def work(rank: int, processes: int, splits: dict[str, Any], steps: int, meeting_place: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{meeting_place}", rank=rank, world_size=processes)
    pipelines = {name: Pipeline(split, rank) for name, split in splits.items()}
    errors, times = {}, {name: list[float]() for name in splits}
    for step in range(1 + steps):
        for name, pipeline in pipelines.items():
            times[name].append(pipeline.forward_and_backward(step))
            if step == 0:
                errors[name] = pipeline.gradient_error()
            pipeline.optimizer.step()
    dist.destroy_process_group()
    if rank == 0:
        for name in splits:
            step_time = round(statistics.median(times[name][1:]), 1)
            print(
                json.dumps({"split": name, "step_ms": step_time, "gradient_error": errors[name]}), flush=True
            )
    assert max(errors.values()) < 1e-4, "the gradients differ from one process's"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("splits", nargs="+", type=Path)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after the one that is checked")
    arguments = parser.parse_args()
    splits = {str(path): json.loads(path.read_text()) for path in arguments.splits}
    [processes] = {len(set(split["ranks"])) for split in splits.values()}
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    with tempfile.TemporaryDirectory() as folder:
        shared = (processes, splits, arguments.steps, f"{folder}/meeting")
        method = "fork" if sys.platform == "linux" else "spawn"
        torch.multiprocessing.start_processes(work, shared, processes, start_method=method)


if __name__ == "__main__":
    main()
