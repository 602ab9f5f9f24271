"""Watches FSDP2 and DTensor just before they mix this rank's numbers with the other ranks'.

These functions run outside compiled graphs, so watching them changes no graph.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hyperhooks.events.ranks import BlockCall, BlockReturn, GroupEnd, LocalGradients, LocalShare
from hyperhooks.runtime.patching import in_backward, observe

if TYPE_CHECKING:
    from collections.abc import Callable

    from hyperhooks.runtime.core import Runtime


def install_group_end(runtime: Runtime, then: Callable[[], None]) -> None:
    """`destroy_process_group` is often imported by name, but it looks this function up each time."""

    def before(group: Any) -> None:
        if group is None:
            try:
                runtime.emit(GroupEnd(*runtime.steps.stamp()))
            finally:
                then()

    observe(runtime, sys.modules["torch.distributed.distributed_c10d"], "_update_default_pg", before)


def install_fsdp(runtime: Runtime) -> None:
    groups = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_param_group"]
    states = sys.modules["torch.distributed.fsdp._fully_shard._fsdp_state"]

    def place(module: Any) -> Any:
        training = runtime.steps.saw_call and not (runtime.steps.updated or in_backward())
        return runtime.models.node(module) if training else None

    def entering(group: Any, module: Any, args: tuple[Any, ...], kwargs: Any, *_: Any) -> None:
        if (node := place(module)) is not None:
            runtime.emit(BlockCall(*runtime.steps.stamp(), node.root, node.name, (*args, *kwargs.values())))

    def leaving(state: Any, output: Any) -> None:
        if (node := place(state._modules[-1])) is not None:
            runtime.emit(BlockReturn(*runtime.steps.stamp(), node.root, node.name, output))

    def reducing(parameters: Sequence[Any], gradients: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        places = [(runtime.models.node(p._module_info.module), p._module_info.param_name) for p in parameters]
        if places and (first := places[0][0]) is not None:
            names = [f"{node.name if node else ''}.{key}".lstrip(".") for node, key in places]
            runtime.emit(LocalGradients(*runtime.steps.stamp(), first.root, names, gradients))

    observe(runtime, groups.FSDPParamGroup, "pre_forward", entering)
    observe(runtime, states.FSDPState, "_register_pre_backward_hook", leaving)
    observe(runtime, groups, "foreach_reduce", reducing)


def install_redistribution(runtime: Runtime) -> None:
    def before(local_tensor: Tensor, current_spec: Any, target_spec: Any, *args: Any, **kwargs: Any) -> None:
        moves = zip(current_spec.placements, target_spec.placements, strict=False)
        in_pass = runtime.calls.in_backward or (runtime.calls.stack and not runtime.steps.updated)
        if in_pass and any(old != new and not old.is_replicate() for old, new in moves):
            runtime.emit(LocalShare(*runtime.steps.stamp(), local_tensor))

    for name in ("_redistribute", "_api"):  # the second has imported the function by name
        observe(runtime, sys.modules[f"torch.distributed.tensor.{name}"], "redistribute_local_tensor", before)


def install_flat_fsdp(runtime: Runtime) -> None:
    def before(state: Any, handle: Any) -> None:
        if (gradient := handle.flat_param.grad) is not None:
            runtime.emit(LocalShare(*runtime.steps.stamp(), gradient))

    for name in ("_reduce_grad", "_reduce_grad_no_shard"):
        observe(runtime, sys.modules["torch.distributed.fsdp._runtime_utils"], name, before)
