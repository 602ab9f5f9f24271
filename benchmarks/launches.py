"""Counts the operators and host syncs that the default mode adds to an ordinary step on an accelerator.

    python benchmarks/launches.py

No accelerator is needed: CPU tensors are made to say that they are not on the CPU, which sends them down
the path for devices without Triton. A foreach operator counts once.
"""

from __future__ import annotations

import re
import tempfile
from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.profiler import profile

import hyperhooks
from hyperhooks.tensors.transfer import HostCopy

SETTLING_STEPS, COUNTED_STEPS = 132, 30
"""Past step 128, which samples up to 24 matrices for the series `update_ratio`, as each 256th does later."""
NO_KERNEL = re.compile("as_strided|detach_?|view|reshape|empty|select|slice|alias|promote_types|resolve_.*")
READS = ("item", "tolist", "equal", "__bool__", "__float__", "__int__")

syncs: Counter[str] = Counter()


def count_calls(owner: Any, name: str) -> None:
    original: Callable[..., Any] = getattr(owner, name)

    def counted(*args: Any, **kwargs: Any) -> Any:
        syncs[name] += 1
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def count_waits() -> None:
    """Reading a copy is no wait if its owner has seen it arrive."""
    ready, tensor = HostCopy.ready, HostCopy.tensor
    arrived: WeakSet[HostCopy] = WeakSet()

    def asked(self: HostCopy) -> bool:
        arrived.add(self)
        return ready(self)

    def read(self: HostCopy) -> torch.Tensor:
        syncs["copy"] += self not in arrived
        return tensor(self)

    HostCopy.ready, HostCopy.tensor = asked, read  # type: ignore[method-assign]


def per_step(layers: int) -> Counter[str]:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=True)

    def train(steps: int) -> None:
        for _ in range(steps):
            nn.functional.mse_loss(model(torch.randn(16, 8)), torch.randn(16, 8)).backward()
            optimizer.step()
            optimizer.zero_grad()

    train(SETTLING_STEPS)
    syncs.clear()
    with profile() as recorded:
        train(COUNTED_STEPS)
    counts: Counter[str] = Counter({f"sync:{name}": count for name, count in syncs.items()})
    for event in recorded.events():
        name, parent = event.name.removeprefix("aten::"), event.cpu_parent
        is_outermost = parent is None or not parent.name.startswith("aten::")
        if event.name.startswith("aten::") and is_outermost and not NO_KERNEL.fullmatch(name):
            counts[name] += 1
    return counts


def main() -> None:
    torch.Tensor.is_cpu = property(lambda tensor: False)  # type: ignore[assignment,misc]
    torch.cpu.get_rng_state = lambda device: torch.get_rng_state()  # type: ignore[attr-defined]
    count_waits()
    for name in READS:
        count_calls(torch.Tensor, name)
    for layers in (4, 16, 64):
        bare = per_step(layers)
        with tempfile.TemporaryDirectory() as folder, hyperhooks.attach(dir=folder):
            added = per_step(layers) - bare
        waits = sum(count for name, count in added.items() if name.startswith("sync:"))
        listed = ", ".join(f"{name} {count / COUNTED_STEPS:g}" for name, count in added.most_common())
        launches = (added.total() - waits) / COUNTED_STEPS
        print(f"{4 * layers} parameter tensors: {launches:g} operators, {waits / COUNTED_STEPS:g} syncs")
        print(f"  {listed}")


if __name__ == "__main__":
    main()
