"""Keeps a recomputation within the memory that the compiled run takes anyway.

A recomputation keeps no activations, so it mostly takes far less. But it fuses nothing: the logits of a large
vocabulary, their cast and their softmax can together be more than the compiled code ever holds.
"""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.dynamo import owner_of_memory, usual_numel
from hyperhooks.runtime.compiled.pieces import can_split
from hyperhooks.runtime.compiled.program import Program, Value, in_order, leaves, name_of

_NEVER_FUSED = (
    *("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "scaled_dot_product_attention"),
)
_SHARE_OF_PEAK = 0.03
_ALWAYS_ALLOWED = 16 << 20


def _bytes(example: Tensor) -> int:
    return usual_numel(example) * example.element_size()


def plan(program: Program, input_examples: Sequence[Any]) -> None:
    """Work out the memory of each step from the fake results, and let go of these."""
    outside = {id(owner_of_memory(example)) for example in leaves(list(input_examples), Tensor)}
    examples = dict(zip(program.inputs, input_examples, strict=True))
    users: Counter[int] = Counter()
    largest = kept = 0
    live = sum(_bytes(example) for value, example in examples.items() if value.is_written)

    def owners(value: Any) -> list[Tensor]:
        found = map(owner_of_memory, leaves(examples.get(value), Tensor))
        return [owner for owner in found if id(owner) not in outside]

    for step in in_order(program.steps):
        examples[step.result], step.example = step.example, None  # type: ignore[index]
        for owner in owners(step.result):
            live += 0 if users[id(owner)] else _bytes(owner)
            users[id(owner)] += 1
            if name_of(step.target) in _NEVER_FUSED:
                largest = max(largest, _bytes(owner))
                kept += _bytes(owner) if owner.requires_grad and not step.is_checkpointed else 0
        step.peak_bytes = live
        if name_of(step.target).endswith(("cross_entropy", "loss", "kl_div", "with_logits")):
            # A loss is several operators, with its input in float32 in between; under autocast, twice.
            given = leaves([examples.get(value) for value in leaves((step.args, step.kwargs), Value)], Tensor)
            sizes = (
                usual_numel(item) * (8 if item.element_size() < 4 else item.element_size()) for item in given
            )
            step.peak_bytes += max(sizes, default=0)
            step.bytes_in_pieces = live if given and can_split(step.target, given[0]) else None
        for owner in (owner for value in step.frees for owner in owners(value)):
            users[id(owner)] -= 1
            live -= 0 if users[id(owner)] else _bytes(owner)
    # Backward keeps about the result of each product. Its gradient may then reuse that memory.
    program.real_bytes = max(kept, largest)


def allowance(program: Program, inputs: Sequence[Any], before_real_call: bool) -> float:
    """The most that a step's `peak_bytes` may be in this call."""
    given = [(value, item) for value, item in zip(program.inputs, inputs, strict=True) if value.usual_numel]
    growth = max((item.numel() / value.usual_numel for value, item in given), default=1) or 1
    devices = (item.device for _, item in given if item.device.type != "cpu")
    now, peak = _usage(next(devices, None))
    slack = max(_SHARE_OF_PEAK * peak, _ALWAYS_ALLOWED)
    return max(program.real_bytes if before_real_call else 0, (peak - now) / growth) + slack / growth


def spare_bytes(device: torch.device | None) -> float:
    """What may be held on top of the run's own peak."""
    return max(_SHARE_OF_PEAK * _usage(device)[1], _ALWAYS_ALLOWED)


def _usage(device: torch.device | None) -> tuple[int, int]:
    """The bytes in use now, and at most so far. Zeros where that cannot be told."""
    if device is not None:
        backend = torch.get_device_module(device)
        if not hasattr(backend, "max_memory_allocated"):
            return 0, 0
        return backend.memory_allocated(device), backend.max_memory_allocated(device)
    if sys.platform != "linux" or not os.path.exists("/proc/self/status"):
        return 0, 0
    with open("/proc/self/status") as status:
        sizes = {
            line[:5]: int(line.split()[1]) << 10 for line in status if line.startswith(("VmRSS", "VmHWM"))
        }
    return sizes.get("VmRSS", 0), sizes.get("VmHWM", 0)
