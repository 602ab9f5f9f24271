"""What hyperhooks and its peers add to a training step, to a process's start and exit, and to its memory.

    python benchmarks/overhead.py                        # workloads A and B, all variants
    python benchmarks/overhead.py B --variants 1 stats

Each variant trains in a process of its own. They share one core and take turns step by step, so that
whatever slows the machine slows them all. A second bare process shows the noise that is left.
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
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

NO_RULES, AFTER_A_NAN, PADDED_STATS = "1, no rules", "1, after a NaN", "stats, padded"
OURS = ("1", NO_RULES, "stats", "ops", AFTER_A_NAN, PADDED_STATS)
PEERS = (
    "hand-written hooks",
    "an empty dispatch mode",
    "DebugUnderflowOverflow",
    "detect_anomaly",
    "msprobe L0",
    "msprobe L1",
)


@dataclass(frozen=True)
class Workload:
    config: dict[str, int]
    batch: tuple[int, int]
    first_steps: int
    """The steps that count as the start, in which the audit and the early spot checks run."""
    rounds: int
    long_steps: bool = False
    """The machine's speed changes within such a step, so all take it at once, in the scheduler's turns."""


WORKLOADS = {
    # distilgpt2's architecture. Its weights would change no timing.
    "A": Workload({"n_layer": 6}, (4, 128), first_steps=11, rounds=20, long_steps=True),
    # Its steady steps are the shortest gap between two spot audits, so that one of those counts.
    "B": Workload({"n_layer": 24, "n_embd": 64, "n_head": 4, "vocab_size": 1000}, (4, 32), 110, 256),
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


def empty_dispatch_mode() -> Callable[[], Any]:
    """The floor for recording every operator: torch hands each one to Python, which only runs it."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Empty(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **(kwargs or {}))

    return Empty


def peer_window(variant: str, model: Any, folder: str) -> Callable[[], Any]:
    """Start a peer, and give the context that it needs around forward and backward."""
    import torch

    if variant == "hand-written hooks":
        hand_written_hooks(model)
    elif variant == "an empty dispatch mode":
        return empty_dispatch_mode()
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


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int


class Record:
    """Is flushed by this process's CPU time, since the writer's own clock also runs in the others' turns."""

    def __init__(self) -> None:
        from hyperhooks.store import writer
        from hyperhooks.wiring.session import current

        self.session, self._due = current(), cpu_time()
        self._interval, writer.FLUSH_SECONDS = writer.FLUSH_SECONDS, 1e6

    def flush_if_due(self) -> None:
        if self.session is not None and cpu_time() >= self._due:
            self.session.collector.outlet.flush()
            self._due = max(self._due + self._interval, cpu_time())


def take_turns(step: Callable[[], None], pipe: Connection, start_seconds: float = 0.0) -> None:
    """Answer with the cost of the start, then of each step that the pipe asks for, then of the exit."""
    record = Record() if "HYPERHOOKS" in os.environ else None
    gc.collect()  # the imports have made a full collection due, which would fall on any step by chance
    last = cpu_time() - start_seconds

    def answer() -> None:
        # CPU time since the last answer, so that work in the background counts too.
        nonlocal last
        before, last = last, cpu_time()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        pipe.send(Cost(last - before, peak))

    answer()
    while pipe.recv():
        step()
        if record:
            record.flush_if_due()
        answer()
    if record and record.session:
        record.session.close()
    answer()


def train(variant: str, workload: Workload, folder: str, pipe: Connection) -> None:
    log_into(folder)
    import torch

    torch.set_num_threads(1)
    gc.collect()
    began = cpu_time()
    if variant in OURS:
        from hyperhooks.wiring.activation import activate

        os.environ.update(HYPERHOOKS=variant.partition(",")[0], HYPERHOOKS_DIR=folder, HYPERHOOKS_STEPS="0-")
        if variant == NO_RULES:
            from hyperhooks.wiring.features import audit

            vars(audit)["default_rules"] = list
        activate()
    start_seconds = cpu_time() - began
    from transformers import GPT2Config, GPT2LMHeadModel

    gc.collect()
    began = cpu_time()
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(**workload.config)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    start_seconds += cpu_time() - began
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

    take_turns(step, pipe, start_seconds)


class Runner:
    """A process that trains when it is told to."""

    def __init__(self, variant: str, workload: Workload, folder: str, target: Callable[..., None]) -> None:
        context = multiprocessing.get_context("spawn")
        self.variant = variant
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(
            target=target, args=(variant, workload, tempfile.mkdtemp(dir=folder), theirs), daemon=True
        )
        self.process.start()
        theirs.close()
        self.costs: list[Cost] = []
        """Of the start, of each step and of the exit."""
        self._first_steps = workload.first_steps

    @property
    def first(self) -> list[float]:
        return [cost.seconds for cost in self.costs[1 : 1 + self._first_steps]]

    @property
    def later(self) -> list[float]:
        return [cost.seconds for cost in self.costs[1 + self._first_steps : -1]]


def race(variants: list[str], workload: Workload, folder: str, target: Callable[..., None]) -> list[Runner]:
    runners = [Runner(variant, workload, folder, target) for variant in ["bare", "bare again", *variants]]
    for runner in runners:
        runner.costs.append(runner.pipe.recv())
        if sys.platform == "linux":
            os.sched_setaffinity(runner.process.pid or 0, {max(os.sched_getaffinity(0))})
    shuffler = random.Random(0)
    for goes_on in [True] * (workload.first_steps + workload.rounds) + [False]:
        order = shuffler.sample(runners, len(runners))
        for turn in [order] if workload.long_steps else [[runner] for runner in order]:
            for runner in turn:
                runner.pipe.send(goes_on)
            for runner in turn:
                runner.costs.append(runner.pipe.recv())
    for runner in runners:
        runner.process.join()
    return runners


def steady_ratio(runner: Runner, bare: Runner) -> tuple[float, float]:
    """Total time over the bare run's, so that rare work counts too; and twice its standard error."""
    ratio = sum(runner.later) / sum(bare.later)
    gaps = [own - ratio * other for own, other in zip(runner.later, bare.later, strict=True)]
    return ratio, 2 * statistics.stdev(gaps) * len(gaps) ** 0.5 / sum(bare.later)


def paid_once(runner: Runner, bare: Runner) -> tuple[float, float, float]:
    """Seconds beyond a bare run's: to start, in the first steps beyond what any step costs, and to exit."""
    start, end = (runner.costs[at].seconds - bare.costs[at].seconds for at in (0, -1))
    return start, sum(runner.first) - steady_ratio(runner, bare)[0] * sum(bare.first), end


def report(bare: Runner, others: list[Runner]) -> None:
    step, peak = statistics.mean(bare.later), bare.costs[-1].peak_bytes
    print(f"  A bare step takes {step * 1000:.0f} ms of CPU time, and a bare run {peak / 2**20:.0f} MiB.")
    print(
        f"{'steady step':>45}{'peak memory':>14}{'with exit':>11}{'start':>9}{'first steps':>13}{'exit':>8}"
    )
    for runner in others:
        name = f"HYPERHOOKS={runner.variant}" if runner.variant in OURS else runner.variant
        print(
            "  {:28}{:7.3f} ± {:.3f}{:14.3f}{:11.3f}{:7.2f} s{:11.2f} s{:6.2f} s".format(
                name,
                *steady_ratio(runner, bare),
                *(cost.peak_bytes / peak for cost in runner.costs[-2:]),
                *paid_once(runner, bare),
            ),
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--variants", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--first-steps", type=int, help="steps that count as the start")
    parser.add_argument("--rounds", type=int, help="steady steps, at least 2")
    options = parser.parse_args()
    variants = options.variants
    if importlib.util.find_spec("msprobe") is None and any("msprobe" in variant for variant in variants):
        print("msprobe is left out: `pip install mindstudio-probe` adds it.", file=sys.stderr)
        variants = [variant for variant in variants if "msprobe" not in variant]
    for name in options.workloads:
        given = {key: value for key in ("first_steps", "rounds") if (value := getattr(options, key))}
        workload = replace(WORKLOADS[name], **given)
        # Each process of workload A takes over 2 GB.
        size = 4 if name == "A" else len(variants)
        for first in range(0, len(variants), size):
            print(f"Workload {name}, over a bare run", flush=True)
            with tempfile.TemporaryDirectory() as folder:
                bare, *others = race(variants[first : first + size], workload, folder, train)
            report(bare, others)


if __name__ == "__main__":
    main()
