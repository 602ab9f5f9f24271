"""Records what a run is made of: versions, optimizers, the module tree and what is trained."""

from __future__ import annotations

import platform
import sys
from collections.abc import Mapping
from typing import Any

import torch

import hyperhooks
from hyperhooks.collector.context import Context
from hyperhooks.events import Event, Hook, Root, RunState, Wake
from hyperhooks.events.keepers import shape_of_weight
from hyperhooks.events.optimizers import trained_groups
from hyperhooks.events.run import OptimizerFacts
from hyperhooks.events.source import script_name
from hyperhooks.hooks.settings import config_settings, group_settings, module_settings
from hyperhooks.hooks.trained import Trained, element_count
from hyperhooks.tensors import kernel_name
from hyperhooks.tensors.unwrap import dtype_name

_MOST_TREES = 64
"""A meta-learner makes a new model for every task."""
_PACKAGES = ("torch", "numpy", "accelerate", "transformers", "lightning", "peft", "trl", "deepspeed")


def _tree(root: Root) -> dict[str, Any]:
    modules = [
        {"name": name, "class": type(module).__name__, "settings": module_settings(module)}
        for name, module in root.named_modules()
    ]
    parameters = [
        {
            "name": param.name,
            "names": param.names,
            "shape": list(shape_of_weight(tensor)) if element_count(tensor) else [],
            "dtype": dtype_name(tensor.dtype),
            "trainable": tensor.requires_grad,
        }
        for param in root.parameters
        if (tensor := param.tensor) is not None
    ]
    return {
        "root": root.name,
        "wrappers": sorted(root.wrappers),
        "compiled": sorted(root.compiled),
        "config": config_settings(root.module),
        "modules": modules,
        "parameters": parameters,
    }


def _optimizer(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    groups = [
        {**group_settings(group), "tensors": len(tensors)}
        for group, tensors in zip(optimizer.param_groups[:64], trained_groups(optimizer), strict=False)
    ]
    return {"class": type(optimizer).__name__, "groups": groups}


def _uses_tf32(run: RunState) -> bool:
    """Whether float32 matmuls or convolutions keep only ten bits of their operands."""
    if not torch.cuda.is_initialized():
        return False
    by_cudnn = (torch.nn.RNNBase, *(getattr(torch.nn, name) for name in torch.nn.modules.conv.__all__))
    convolves = any(isinstance(module, by_cudnn) for root in run.roots for _, module in root.named_modules())
    try:
        return torch.get_float32_matmul_precision() != "highest" or (
            convolves and torch.backends.cudnn.allow_tf32
        )
    except RuntimeError:  # these getters refuse once the newer `fp32_precision` switches have been used
        return torch.backends.cuda.matmul.fp32_precision == "tf32" or convolves


class SetupHook(Hook):
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._trees: dict[str, dict[str, Any]] = {}
        self._trained = Trained()
        self._described = False
        self._optimizers: dict[OptimizerFacts, dict[str, Any]] = {}

    def on_wake(self, event: Wake, context: Context) -> None:
        if event.reasons == {"evaluation"}:
            context.sleep()

    def on_backward_end(self, event: Event, context: Context) -> None:
        if not context.run.in_schedule:  # in one, FSDP leaves the modules their gathered weights
            self._describe(context)

    def on_final_gradients(self, event: Event, context: Context) -> None:
        self._describe(context)

    def on_step_end(self, event: Event, context: Context) -> None:
        if self._optimizers:
            self._note_setup(context)
            self._optimizers.clear()
            context.sleep()

    def on_run_end(self, event: Event, context: Context) -> None:
        if not self._described:
            self._describe(context)

    def _describe(self, context: Context) -> None:
        run = context.run
        # A model whose forward cannot be seen is known to train only by its gradients.
        roots = [r for r in run.roots if r.has_name or any(p.gradient is not None for p in r.parameters)]
        roots = [root for root in roots or run.roots if root.module is not None]
        new = [root for root in roots if root.name not in self._trees][: _MOST_TREES - len(self._trees)]
        self._trees.update({root.name: _tree(root) for root in new})
        if not self._described:
            self._optimizers = {facts: _optimizer(found) for found, facts in list(run.optimizers.items())}
            self._note_setup(context)
        if new or not self._described:
            context.note("modules", list(self._trees.values()))
        context.note("trained", self._trained.count(roots, run))
        self._described = True
        # Only the first step shows whether an optimizer from an earlier run is still in use.
        if not any(facts.left_over for facts in self._optimizers):
            self._optimizers.clear()
            context.sleep()

    def _note_setup(self, context: Context) -> None:
        used = [found for facts, found in self._optimizers.items() if facts.updates or not facts.left_over]
        context.note("setup", self._setup(context.run, used[:16]))

    def _setup(self, run: RunState, optimizers: list[dict[str, Any]]) -> dict[str, Any]:
        versions = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in _PACKAGES}
        return {
            "versions": {
                "python": platform.python_version(),
                "hyperhooks": hyperhooks.__version__,
                **{name: version for name, version in versions.items() if version},
            },
            "kernel": kernel_name(),
            "script": script_name(),
            "trainer": run.trainer.name if run.trainer else None,
            "world_size": run.world_size,
            "first_step": run.first_step,
            "torch": {
                "seed": torch.initial_seed(),
                "threads": torch.get_num_threads(),
                "default_dtype": dtype_name(torch.get_default_dtype()),
                "tf32": _uses_tf32(run),
                "deterministic": torch.are_deterministic_algorithms_enabled(),
            },
            "optimizers": optimizers,
            "config": self._config,
        }
