"""Watches parameters and buffers get memory that nothing has written."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_parameter_registration_hook

from hyperhooks._torch.distributed import BROADCAST_WEIGHTS
from hyperhooks._torch.modules import APPLY, named_parts, non_persistent_buffers, own_tensors, parts_in
from hyperhooks._torch.tracing import is_compiling, transparent
from hyperhooks.events.source import source_line
from hyperhooks.events.state import TensorsAllocated, TensorsCopied
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.patching import observe
from hyperhooks.tensors.samples import sample
from hyperhooks.tensors.unwrap import unobserved

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_SAMPLED = 256
_SMALLEST, _LARGEST = np.finfo(np.float32).tiny, 1e12


def _holds_leftovers(tensor: Tensor) -> bool:
    """Whether a new parameter holds old pointers and counters, which read as subnormal and absurd floats.

    Only its values tell `torch.empty` from `torch.zeros` or `torch.randn`. Wrapping `torch.empty` would
    break TorchScript and `with torch.device(...)`, which know it by identity.
    """
    if type(tensor) is not Parameter:
        return False
    with unobserved():
        values = sample(tensor, _SAMPLED) if tensor.is_cpu and tensor.dtype is torch.float32 else None
        sizes = np.abs(values.numpy()) if values is not None else np.empty(0)
    subnormal = sizes < _SMALLEST
    return bool(sizes[subnormal].any() and (subnormal.all() or not (sizes < _LARGEST).all()))


def _members(modules: Iterable[Module]) -> list[tuple[Module, str, Tensor]]:
    return [(module, key, tensor) for module in modules for key, tensor in own_tensors(module).items()]


class _Probe:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._has_allocated = False

    def allocated(self, tensors: list[tuple[Module, str, Tensor]], means: str) -> None:
        self._has_allocated = True
        stamp = self._runtime.steps.upcoming()
        self._runtime.emit(TensorsAllocated(*stamp, tensors, means, source_line(own_code=True)))

    def emptied(self, call: tuple[Module, bool], _: Module) -> None:
        module, recurse = call
        self.allocated(_members(parts_in(module) if recurse else [module]), "to_empty")

    def materialized(self, call: tuple[Module, Any], _: None) -> None:
        """transformers gives empty memory to all that its checkpoint does not hold."""
        model, missing = call
        with self._runtime.needed_for(TensorsAllocated):
            unloaded = [
                (module, key, tensor)
                for name, module in named_parts(model)
                for key, tensor in own_tensors(module).items()
                if key in non_persistent_buffers(module) or f"{name}.{key}".lstrip(".") in missing
            ]
            self.allocated(unloaded, "from_pretrained")

    def registered(self, module: Module, key: str, tensor: Tensor) -> None:
        if _holds_leftovers(tensor):
            self.allocated([(module, key, tensor)], "torch.empty")

    def copying(self, module: Module | None) -> list[Module | None] | None:
        if not self._has_allocated:
            return None
        self._runtime.emit(TensorsCopied(*self._runtime.steps.upcoming(), module, False))
        return [module]

    def copied(self, owner: list[Module | None], _: Any) -> None:
        self._runtime.emit(TensorsCopied(*self._runtime.steps.upcoming(), owner[0], True))

    def broadcasting(self, group: Any, tensors: Any, size: int, src: int = 0) -> list[Module | None] | None:
        # The other ranks do get their values from it.
        return self.copying(None) if self._has_allocated and group.rank() == src else None


def install(runtime: Runtime) -> None:
    probe = _Probe(runtime)

    @transparent
    def registering(module: Module, key: str, tensor: Tensor | None) -> None:
        if not is_compiling() and tensor is not None and not runtime.replaying and runtime.listens():
            runtime.shield(probe.registered, module, key, tensor)

    def patch_transformers(module: Any) -> None:
        model, method = module.PreTrainedModel, "_move_missing_keys_from_meta_to_device"
        if hasattr(model, method):  # from version 5 on
            observe(
                runtime,
                model,
                method,
                lambda self, missing_keys, *_, **__: (self, missing_keys),
                probe.materialized,
            )

    observe(runtime, Module, "to_empty", lambda self, *, recurse=True, **_: (self, recurse), probe.emptied)
    with runtime.needed_for(TensorsCopied):
        observe(runtime, *APPLY.place(), lambda self, *_, **__: probe.copying(self), probe.copied)
        if dist.is_available():
            observe(runtime, *BROADCAST_WEIGHTS.place(), probe.broadcasting, probe.copied)
    runtime.on_stop(register_module_parameter_registration_hook(registering).remove)
    when_imported(runtime, {"transformers.modeling_utils": patch_transformers}, TensorsAllocated)
