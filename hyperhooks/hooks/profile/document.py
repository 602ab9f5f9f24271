"""Turns measured passes into the planner's `layers_description`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from statistics import fmean, median
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.events import Root
from hyperhooks.hooks.profile.blocks import Outline
from hyperhooks.hooks.profile.graph import bytes_of
from hyperhooks.hooks.profile.passes import Costs, Owner, Part
from hyperhooks.names import is_under

MB = 2**20
RESIDENT_KEYS = ("memory_weights", "memory_gradients", "memory_optimizer")


@dataclass
class Measurements:
    root: Root
    outline: Outline
    passes: list[dict[Owner, Costs]] = field(default_factory=list)
    input_bytes: dict[str, int] = field(default_factory=dict)
    recomputed: set[str] = field(default_factory=set)
    """The modules that ran again in backward."""
    resident: dict[Owner, Counter[str]] = field(default_factory=dict)
    """Taken during the steps: by the end of the run, the model and its optimizer may be gone."""

    def layers(self) -> list[str]:
        """In running order. Under LayerDrop no single pass has them all."""
        order: list[str] = []
        for each in dict.fromkeys(tuple(o for o in costs if isinstance(o, str)) for costs in self.passes):
            for before, layer in pairwise([None, *each]):
                if layer is not None and layer not in order:
                    order.insert(0 if before is None else order.index(before) + 1, layer)
        return order

    def costs(self, owner: Owner) -> list[Costs]:
        """From the later half of its passes. The first warm up caches and kernels, and carry the audit."""
        found = [costs[owner] for costs in self.passes if owner in costs] or [Costs()]
        return found[len(found) // 2 :]

    def is_checkpointed(self, layer: str) -> bool:
        """As a whole: from outside, or by a `forward` that then saves little but its input."""
        if layer in self.recomputed:
            return True
        lean = self.costs(layer)[-1].saved <= 2 * self.input_bytes[layer]
        return lean and any(is_under(name, layer) for name in self.recomputed)


def describe(measured: Measurements) -> dict[str, Any]:
    resident = measured.resident
    layers = measured.layers()
    groups = [list(run) for _, run in groupby(layers, key=lambda layer: _likeness(measured, layer))]

    def entry(name: str, kind: str, owners: Sequence[Owner]) -> dict[str, Any]:
        costs = [measured.costs(owner) for owner in owners]
        memory = {key: fmean(resident[owner][key] for owner in owners) / MB for key in RESIDENT_KEYS}
        return {
            "name": name,
            "type": kind,
            "nb_layer": len(owners),
            "time": fmean(median(cost.forward for cost in own) for own in costs),
            # The format reads a time of 0 as not given.
            "backward_time": max(fmean(median(cost.backward for cost in own) for own in costs), 1e-6),
            "memory_parameter": sum(memory.values()),
            **memory,
            "memory_activation": fmean(max(cost.saved for cost in own) for own in costs) / MB,
            "modules": list(owners if kind == "BODY" else costs[0][-1].modules),
        }

    ends = [entry("head", "HEAD", [Part.HEAD]), entry("tail", "TAIL", [Part.TAIL])]
    for end in ends:
        end["memory_parameter"] += end["memory_activation"]  # the format has one figure for a head or tail
    body = [entry(name, "BODY", group) for name, group in zip(_names(groups), groups, strict=True)]
    for each in body:
        _add_recompute(each, measured)
    return {
        "name": measured.root.name,
        "use_backward_time": True,
        "measured_passes": len(measured.passes),
        "layers_description": [_tidy(each) for each in (ends[0], *body, ends[1])],
    }


def _likeness(measured: Measurements, layer: str) -> Hashable:
    build = measured.outline.blocks.get(layer, layer)
    return layer.rpartition(".")[0], build, measured.input_bytes.get(layer), measured.is_checkpointed(layer)


def _names(groups: Sequence[Sequence[str]]) -> list[str]:
    """A group is named for its container if it is the only one there, and else for its first layer."""
    containers = [group[0].rpartition(".")[0] for group in groups]
    uses = Counter(containers)
    return [
        container if container and uses[container] == 1 and group[0][-1].isdigit() else group[0]
        for container, group in zip(containers, groups, strict=True)
    ]


def _add_recompute(entry: dict[str, Any], measured: Measurements) -> None:
    """Full recompute keeps a layer's input alone, and runs its forward again in backward."""
    inputs = fmean(measured.input_bytes.get(layer, 0) for layer in entry["modules"]) / MB
    if measured.is_checkpointed(entry["modules"][0]):
        # That is what was measured. What the layer would save without it was never in memory.
        entry["memory_recompute"] = max(inputs, entry.pop("memory_activation"))
        entry["recompute_time"] = entry["backward_time"]
        entry["backward_time"] = max(entry["backward_time"] - entry["time"], 1e-6)
    else:
        entry["memory_recompute"] = inputs
        entry["recompute_time"] = entry["backward_time"] + entry["time"]


def _tidy(entry: Mapping[str, Any]) -> dict[str, Any]:
    figures = {
        key: float(f"{value:.6g}") if isinstance(value, float) else value for key, value in entry.items()
    }
    return dict(sorted(figures.items(), key=lambda item: item[0] == "modules"))


def resident_bytes(measured: Measurements, optimizers: Sequence[Optimizer]) -> dict[Owner, Counter[str]]:
    """A parameter that is tied across parts counts in each, since every stage needs its own copy."""
    totals: defaultdict[Owner, Counter[str]] = defaultdict(Counter)
    homes = _homes(measured)
    for param in measured.root.parameters:
        if (tensor := param.tensor) is None:
            continue
        gradient = tensor if param.gradient is None else param.gradient
        states = [value for optimizer in optimizers for value in optimizer.state.get(tensor, {}).values()]
        sizes = {
            "memory_weights": bytes_of(tensor),
            "memory_gradients": bytes_of(gradient) * param.trainable,
            "memory_optimizer": sum(bytes_of(value) for value in states if isinstance(value, Tensor)),
        }
        for owner in {_owner(name, homes) for name in param.names}:
            totals[owner].update(sizes)
    for name, module in measured.root.named_modules():
        buffers = sum(map(bytes_of, module.buffers(recurse=False)))
        totals[_owner(name, homes)]["memory_weights"] += buffers
    return totals


def _homes(measured: Measurements) -> dict[str, Owner]:
    """Modules belong where they ran. One that never ran belongs to the end at which it was defined."""
    homes: dict[str, Owner] = {}
    end = Part.HEAD
    for name, _ in measured.root.named_modules():
        end = Part.TAIL if name in measured.outline.blocks else end
        if name in measured.outline.others or name in measured.outline.blocks:
            homes[name] = end
    owners: list[Owner] = [Part.TAIL, *measured.layers(), Part.HEAD]
    for owner in owners:
        homes.update(dict.fromkeys(measured.costs(owner)[-1].modules, owner))
    return homes


def _owner(name: str, homes: Mapping[str, Owner]) -> Owner:
    while name and name not in homes:
        name = name.rpartition(".")[0]
    return homes.get(name, Part.HEAD)
