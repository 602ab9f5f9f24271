"""What hyperhooks and its peers add to a training step.

    python benchmarks/overhead.py                        # workloads A and B, all variants
    python benchmarks/overhead.py B --variants 1 stats

Each variant trains in a process of its own, and they take turns in a shuffled order, one at a time.
msprobe takes part if `mindstudio-probe` is installed.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib.util
import json
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

NO_RULES, AFTER_A_NAN, PADDED_STATS = "1, no rules", "1, after a NaN", "stats, padded"
OURS = ("1", NO_RULES, "stats", "ops", AFTER_A_NAN, PADDED_STATS)
PEERS = ("hand-written hooks", "DebugUnderflowOverflow", "detect_anomaly", "msprobe L0", "msprobe L1")


@dataclass(frozen=True)
class Workload:
    config: dict[str, int]
    batch: tuple[int, int]
    first_steps: int
    """The steps that count as the start, in which the audit runs."""
    rounds: int
    steps_per_turn: int

    def times_directly(self, variant: str) -> bool:
        """Reading the clock at every module would itself slow a short step."""
        return variant in ("1", NO_RULES) or (variant in OURS and self.steps_per_turn == 1)


WORKLOADS = {
    # distilgpt2's architecture. Its weights would change no timing.
    "A": Workload({"n_layer": 6}, (4, 128), first_steps=10, rounds=20, steps_per_turn=1),
    "B": Workload({"n_layer": 24, "n_embd": 64, "n_head": 4, "vocab_size": 1000}, (4, 32), 40, 40, 5),
}


def hand_written_hooks(model: Any) -> None:
    """The floor for recording every module: one sum for each output and its gradient."""
    import torch

    def measure(module: Any, args: Any, output: Any) -> None:
        tensor = output[0] if isinstance(output, tuple) else output
        if isinstance(tensor, torch.Tensor):
            tensor.detach().sum()
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: gradient.sum() is None or None)

    for module in model.modules():
        module.register_forward_hook(measure)


def peer_window(variant: str, model: Any, folder: str) -> Callable[[], Any]:
    """Start a peer, and give the context that it needs around forward and backward."""
    import torch

    if variant == "hand-written hooks":
        hand_written_hooks(model)
    elif variant == "DebugUnderflowOverflow":
        from transformers.debug_utils import DebugUnderflowOverflow

        DebugUnderflowOverflow(model)
    elif variant == "detect_anomaly":
        torch.autograd.set_detect_anomaly(True)
    elif variant.startswith("msprobe"):
        from msprobe.pytorch import PrecisionDebugger

        config = Path(folder, "config.json")
        config.write_text(
            json.dumps({"task": "statistics", "dump_path": folder, "level": variant.split()[1]})
        )
        debugger = PrecisionDebugger(config_path=str(config))

        @contextlib.contextmanager
        def window() -> Iterator[None]:
            debugger.start(model=model)
            yield
            debugger.stop()
            debugger.step()

        return window
    return contextlib.nullcontext


def time_own_code() -> list[float]:
    """Add up the time inside the runtime's shield, through which all our code on the training path runs."""
    from hyperhooks.runtime.core import Runtime

    shield, spent = Runtime.shield, [0.0]

    def timed(runtime: Runtime, *args: Any) -> Any:
        if runtime.busy or runtime.replaying:
            return shield(runtime, *args)
        start = time.thread_time()
        try:
            return shield(runtime, *args)
        finally:
            spent[0] += time.thread_time() - start

    Runtime.shield = timed  # type: ignore[method-assign,assignment]
    return spent


def survive_a_nan(model: Any, workload: Workload) -> None:
    """The loop skips a batch whose NaN was born inside the model, so the next 1,000 steps are taped."""
    import torch

    ids = torch.zeros(workload.batch, dtype=torch.long)
    with model.transformer.h[0].mlp.register_forward_hook(lambda module, args, output: (output - 9).sqrt()):
        loss = model(input_ids=ids, labels=ids).loss
    assert not loss.isfinite()


def log_into(folder: str) -> None:
    os.dup2(os.open(Path(folder, "log"), os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)


def cpu_time() -> float:
    """Of all threads, and of the child processes that have ended, such as a C++ compiler."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def take_turns(step: Callable[[], None], pipe: Connection, own: list[float]) -> None:
    """Run as many steps as the pipe asks for, and answer with their cost."""
    gc.collect()  # the imports have made a full collection due, which would fall on any step by chance
    pipe.send(None)
    last, own[0] = cpu_time(), 0.0
    elsewhere = last - time.thread_time()
    while steps := pipe.recv():
        for _ in range(steps):
            step()
        # CPU time since the last turn, so that work in the background counts too.
        now = cpu_time()
        before, elsewhere = elsewhere, now - time.thread_time()
        own[0] += elsewhere - before
        pipe.send(((now - last) / steps, own[0] / steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        last, own[0] = now, 0.0


def train(variant: str, workload: Workload, folder: str, pipe: Connection) -> None:
    log_into(folder)
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.set_num_threads(1)
    own = time_own_code() if workload.times_directly(variant) else [0.0]
    if variant in OURS:
        from hyperhooks.wiring.activation import activate

        os.environ.update(HYPERHOOKS=variant.partition(",")[0], HYPERHOOKS_DIR=folder, HYPERHOOKS_STEPS="0-")
        if variant == NO_RULES:
            from hyperhooks.wiring.features import audit

            vars(audit)["default_rules"] = list
        activate()
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**workload.config)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    window = peer_window(variant, model, folder)
    if variant == AFTER_A_NAN:
        survive_a_nan(model, workload)
    # With right padding a causal model needs no mask, so it stays with hyperhooks and the step is a bare one.
    mask = (
        torch.arange(workload.batch[1])
        < torch.linspace(1, 0.5, workload.batch[0])[:, None] * workload.batch[1]
    )
    more = {"padding_mask": mask} if variant == PADDED_STATS else {}

    def step() -> None:
        ids = torch.randint(model.config.vocab_size, workload.batch)
        with window():
            model(input_ids=ids, labels=ids, **more).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    take_turns(step, pipe, own)


@dataclass
class Runner:
    variant: str
    pipe: Connection
    process: Any
    first: list[float] = field(default_factory=list)
    later: list[float] = field(default_factory=list)
    own: list[float] = field(default_factory=list)
    peak: int = 0

    @property
    def own_later(self) -> float:
        return statistics.mean(self.own[len(self.first) :])

    @property
    def own_at_start(self) -> float:
        """Our time in the first steps, less what any step costs."""
        return sum(self.own[: len(self.first)]) - self.own_later * len(self.first)

    def turn(self, steps: int, into: list[float]) -> None:
        self.pipe.send(steps)
        seconds, own, self.peak = self.pipe.recv()
        into.append(seconds)
        self.own.append(own)


def start(variant: str, workload: Workload, folder: str, target: Callable[..., None] = train) -> Runner:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=target, args=(variant, workload, tempfile.mkdtemp(dir=folder), theirs))
    process.start()
    theirs.close()
    ours.recv()
    return Runner(variant, ours, process)


def race(variants: list[str], workload: Workload, rounds: int) -> list[Runner]:
    shuffler = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        runners = [start(variant, workload, folder) for variant in ["bare", "bare again", *variants]]
        for step in range(workload.first_steps):
            for runner in shuffler.sample(runners, len(runners)):
                if step < 2 or ("1" in variants and runner.variant in ("bare", "1", NO_RULES)):
                    runner.turn(1, runner.first)
        for _ in range(rounds):
            for runner in shuffler.sample(runners, len(runners)):
                # The slow peers' ratios are clear from fewer steps.
                runner.turn(1 if runner.variant in PEERS[1:] else workload.steps_per_turn, runner.later)
        for runner in runners:
            runner.pipe.send(0)
            runner.process.join()
    return runners


def report(runners: list[Runner], workload: Workload) -> None:
    bare = runners[0]
    step = statistics.mean(bare.later)
    print(f"  a bare step takes {step * 1000:.0f} ms of CPU time")
    for runner in runners[1:]:
        low, _, high = statistics.quantiles([a / b for a, b in zip(runner.later, bare.later, strict=True)])
        name = f"HYPERHOOKS={runner.variant}" if runner.variant in OURS else runner.variant
        ratio = statistics.mean(runner.later) / step
        memory = runner.peak / bare.peak
        print(f"  {name:28}{ratio:7.3f}  (quartiles {low:.3f} to {high:.3f})  peak memory {memory:.3f}")
        later = runner.own_later
        if workload.times_directly(runner.variant):
            print(f"    timed directly: {later * 1000:.2f} ms a step, or {later / step:.1%}")
        if runner.variant == "1":
            extra = (sum(runner.first) - sum(bare.first)) / step
            print(
                f"    the first {len(runner.first)} steps cost {extra:.1f} steps extra; timed directly, and"
            )
            print(f"    less what any step costs, {runner.own_at_start / step:.1f} steps")
            for other in [other for other in runners if other.variant == NO_RULES]:
                print(f"    of which the audit takes {(runner.own_at_start - other.own_at_start) / step:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--rounds", type=int)
    options = parser.parse_args()
    variants = options.variants
    if importlib.util.find_spec("msprobe") is None and any("msprobe" in variant for variant in variants):
        print("msprobe is left out: `pip install mindstudio-probe` adds it.", file=sys.stderr)
        variants = [variant for variant in variants if "msprobe" not in variant]
    for name in options.workloads:
        workload = WORKLOADS[name]
        # Each process of workload A takes over 2 GB.
        size = 4 if name == "A" else len(variants)
        for first in range(0, len(variants), size):
            print(f"Workload {name}: mean step time over a bare step", flush=True)
            report(
                race(variants[first : first + size], workload, options.rounds or workload.rounds), workload
            )


if __name__ == "__main__":
    main()
