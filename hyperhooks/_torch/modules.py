"""What a module holds, and what wraps it. Nothing here imports torch.

The public `parameters()` and `modules()` may be overridden, and so be the user's code. They also cost too
much to call for every parameter on every step.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hyperhooks._torch.lookup import Name, attribute

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def _base() -> Any:
    return sys.modules["torch"].nn.Module


parameter_table = attribute(
    "torch.nn.Module._parameters",
    lambda module: dict(_base().named_parameters(module, recurse=False, remove_duplicate=False)),
)
buffer_table = attribute(
    "torch.nn.Module._buffers",
    lambda module: dict(_base().named_buffers(module, recurse=False, remove_duplicate=False)),
)
child_table = attribute("torch.nn.Module._modules", lambda module: dict(_base().named_children(module)))
# These two are for writing, for which a copy would not do.
live_parameter_table = attribute("torch.nn.Module._parameters")
live_buffer_table = attribute("torch.nn.Module._buffers")
non_persistent_buffers = attribute("torch.nn.Module._non_persistent_buffers_set")
compiled_call = attribute("torch.nn.Module._compiled_call_impl", lambda module: None)
APPLY = Name("torch.nn.Module._apply")
REPLICATE = Name("torch.nn.Module._replicate_for_data_parallel")

# Wrappers are known by class name, so that none of their packages has to be imported.
WRAPPED_CHILD = {
    "OptimizedModule": "_orig_mod",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}


def is_compiled_function(function: Any) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not hasattr(function, "_torchdynamo_disable")


def is_built(value: Any) -> bool:
    """Whether it is a module on which `Module.__init__` has run."""
    if not issubclass(type(value), _base()):
        return False
    return not {"_modules", "training"}.isdisjoint(object.__getattribute__(value, "__dict__"))


def own_tensors(module: Module) -> dict[str, Tensor]:
    """Its parameters and buffers, without those of its children."""
    members = (*parameter_table(module).items(), *buffer_table(module).items())
    return {key: tensor for key, tensor in members if tensor is not None}


def named_parts(model: Module) -> Iterator[tuple[str, Module]]:
    """As `named_modules`."""
    waiting, seen = [("", model)], set()
    while waiting:
        name, module = waiting.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = reversed(list(child_table(module).items()))
            waiting += [(f"{name}.{key}" if name else key, child) for key, child in children]


def parts_in(model: Module) -> Iterator[Module]:
    """As `modules`."""
    return (module for _, module in named_parts(model))


def parameters_in(model: Module) -> Iterator[Tensor]:
    """As `parameters`, but a tied one comes for each of its owners."""
    return (item for part in parts_in(model) for item in parameter_table(part).values() if item is not None)


def has_parameters(model: Module) -> bool:
    return next(parameters_in(model), None) is not None


def named_tensors(model: Module) -> list[tuple[str, Tensor]]:
    """As `named_parameters` followed by `named_buffers`."""
    parts, found = list(named_parts(model)), dict[int, tuple[str, "Tensor"]]()
    for table in (parameter_table, buffer_table):
        for name, part in parts:
            for key, tensor in table(part).items():
                if tensor is not None:
                    found.setdefault(id(tensor), (f"{name}.{key}" if name else key, tensor))
    return list(found.values())
