"""Watches parameters and buffers get memory that nothing has written."""

from __future__ import annotations

import ast
import functools
import linecache
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

from hyperhooks._torch.distributed import BROADCAST_WEIGHTS
from hyperhooks._torch.modules import APPLY, named_parts, non_persistent_buffers, own_tensors, parts_in
from hyperhooks._torch.tracing import is_compiling, transparent
from hyperhooks.events.source import frames, is_library, source_line
from hyperhooks.events.state import TensorsAllocated, TensorsCopied
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_LONGEST_STATEMENT = 6


def _called_name(node: ast.AST) -> str | None:
    return getattr(node.func, "attr", getattr(node.func, "id", None)) if isinstance(node, ast.Call) else None


def _is_bare_allocation(node: Any) -> bool:
    name = _called_name(node)
    if name in ("Parameter", "Buffer", "register_parameter", "register_buffer"):
        return any(map(_is_bare_allocation, node.args))
    # With one argument, these may be given values and not a size.
    return name in ("empty", "empty_like") or (name in ("Tensor", "FloatTensor") and len(node.args) > 1)


@functools.lru_cache(maxsize=4096)
def _allocates(file: str, line: int) -> bool:
    """Whether this statement registers `torch.empty(...)` as it is. Wrapping that would break TorchScript."""
    text = ""
    for number in range(line, line + _LONGEST_STATEMENT):
        text += linecache.getline(file, number)
        if "empty" in text or "Tensor(" in text:
            try:
                return _is_bare_allocation(getattr(ast.parse(text.strip()).body[0], "value", None))
            except (SyntaxError, ValueError, IndexError):
                continue
    return False


def _members(modules: Iterable[Module]) -> list[tuple[Module, str, Tensor]]:
    return [(module, key, tensor) for module in modules for key, tensor in own_tensors(module).items()]


class _Probe:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._has_allocated = False

    def allocated(self, tensors: list[tuple[Module, str, Tensor]], means: str) -> None:
        self._has_allocated = True
        file = next((f.f_code.co_filename for f in frames() if not is_library(f.f_code.co_filename)), None)
        stamp = self._runtime.steps.upcoming()
        self._runtime.emit(TensorsAllocated(*stamp, tensors, means, source_line(own_code=True), file))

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
        caller = next(frames(), None)
        file = caller.f_code.co_filename if caller else ""
        if caller and not is_library(file) and _allocates(file, caller.f_lineno):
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
    runtime.on_stop(register_module_buffer_registration_hook(registering).remove)
    when_imported(runtime, {"transformers.modeling_utils": patch_transformers}, TensorsAllocated)
