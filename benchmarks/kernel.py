"""The kernel's time as a ratio to `torch.sum` on as many float32 elements.

python benchmarks/kernel.py [--threads 1 2] [--path avx2] [--rounds 41]
"""

from __future__ import annotations

import argparse
import math
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from hyperhooks.tensors import kernel, kernel_name
from hyperhooks.tensors.measure import measure
from hyperhooks.tensors.norms import Norms

Call = Callable[[], object]
WIDTH = 1024


def race(calls: Mapping[str, Call], rounds: int, repeats: int) -> dict[str, list[float]]:
    """Seconds per call in each round. The calls take turns, so a busy machine slows them all alike."""
    # With several threads, CPU time would count those that only wait.
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            start = clock()
            for _ in range(repeats):
                call()
            times[name].append((clock() - start) / repeats)
    return times


def show(title: str, times: dict[str, list[float]]) -> None:
    baseline = next(iter(times.values()))
    print(f"\n{title:<44}{'best, us':>10}{'ratio':>7}   median (quartiles)")
    for name, seconds in times.items():
        low, middle, high = statistics.quantiles([a / b for a, b in zip(seconds, baseline, strict=True)])
        best = f"{min(seconds) * 1e6:>10.1f}{min(seconds) / min(baseline):>7.2f}"
        print(f"  {name:<42}{best}   {middle:.2f} ({low:.2f} to {high:.2f})")


def kinds_of_tensor(count: int) -> dict[str, Call]:
    values = torch.randn(count // WIDTH, WIDTH)
    hidden = torch.rand(values.shape) < 0.5
    tensors = {
        "float32": values,
        "bfloat16": values.bfloat16(),
        "float16": values.half(),
        "float8_e4m3fn": values.to(torch.float8_e4m3fn),
        "float8_e5m2": values.to(torch.float8_e5m2),
        "mask of 0 and -inf": torch.zeros_like(values).masked_fill(hidden, -math.inf),
        "scores, half of them -inf": values.masked_fill(hidden, -math.inf),
        "float32, transposed": values.T,
        "float64": values.double(),
    }
    measures = {name: partial(measure, item) for name, item in tensors.items()}
    return {"torch.sum": values.sum, **measures, "torch.sum of the float64": tensors["float64"].sum}


def guard(gradients: list[torch.Tensor]) -> dict[str, Call]:
    return {
        "torch.sum of each": lambda: [gradient.sum() for gradient in gradients],
        "torch._foreach_norm": lambda: torch._foreach_norm(gradients),
        "Norms": lambda: Norms(gradients).result(),
    }


def small_tensors() -> dict[str, Call]:
    activation, single = torch.randn(4, 32, 64), torch.randn(1)
    return {
        "torch.sum, 8,192 elements": activation.sum,
        "measure, 8,192 elements": partial(measure, activation, True),
        "measure, 1 element": partial(measure, single),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--sizes", type=int, nargs="+", default=[1 << 18, 1 << 20, 1 << 25])
    parser.add_argument("--path", choices=["avx512", "avx2", "portable"])
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if options.path and not (kernel.native and kernel.native.use(options.path)):
        parser.error(f"this machine cannot run the {options.path} path")
    print(f"kernel: {kernel_name()}; torch {torch.__version__}")
    torch.manual_seed(0)
    layer = [(64,)] * 6 + [(192,), (256,), (64, 192), (64, 64), (64, 256), (256, 64)]
    narrow = [torch.randn(shape) for shape in layer * 24 + [(1000, 64), (32, 64), (64,), (64,)]]
    wide = [torch.randn(50257, 768), *(torch.randn(768, 2304) for _ in range(24))]
    for threads in options.threads:
        torch.set_num_threads(threads)
        for count in options.sizes:
            times = race(kinds_of_tensor(count), options.rounds, repeats=max(1, (1 << 21) // count))
            show(f"{count:,} elements, {threads} thread(s)", times)
        show(f"small tensors, {threads} thread(s)", race(small_tensors(), options.rounds, repeats=200))
        for gradients in narrow, wide:
            title = f"{len(gradients)} gradients, {sum(map(torch.numel, gradients)) / 1e6:.1f} M"
            show(f"{title}, {threads} thread(s)", race(guard(gradients), options.rounds, repeats=1))


if __name__ == "__main__":
    main()
