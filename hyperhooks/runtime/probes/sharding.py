"""Watches FSDP2 and DTensor just before they mix this rank's numbers with the other ranks'.

These functions run outside compiled graphs, so watching them changes no graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hyperhooks._torch import distributed as insides
from hyperhooks._torch.autograd import in_backward
from hyperhooks.events.ranks import BlockCall, BlockReturn, GroupEnd, LocalGradients, LocalShare
from hyperhooks.runtime.patching import observe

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

    with runtime.needed_for(GroupEnd):
        observe(runtime, *insides.SET_DEFAULT_GROUP.place(), before)


def install_fsdp(runtime: Runtime) -> None:
    def place(module: Any) -> Any:
        training = runtime.steps.saw_call and not (runtime.steps.updated or in_backward())
        return runtime.models.node(module) if training else None

    def entering(group: Any, module: Any, args: tuple[Any, ...], kwargs: Any, *_: Any) -> None:
        if (node := place(module)) is not None:
            runtime.emit(BlockCall(*runtime.steps.stamp(), node.root, node.name, (*args, *kwargs.values())))

    def leaving(state: Any, output: Any) -> None:
        with runtime.needed_for(BlockReturn):
            if (node := place(insides.block_modules(state)[-1])) is not None:
                runtime.emit(BlockReturn(*runtime.steps.stamp(), node.root, node.name, output))

    def reducing(parameters: Sequence[Any], gradients: Sequence[Tensor], *args: Any, **kwargs: Any) -> None:
        places = []
        with runtime.needed_for(LocalGradients):
            homes = map(insides.parameter_home, parameters)
            places = [(runtime.models.node(home.module), home.param_name) for home in homes]
        if places and (first := places[0][0]) is not None:
            names = [f"{node.name if node else ''}.{key}".lstrip(".") for node, key in places]
            runtime.emit(LocalGradients(*runtime.steps.stamp(), first.root, names, gradients))

    with runtime.needed_for(BlockCall, BlockReturn, LocalGradients):
        observe(runtime, *insides.ENTER_BLOCK.place(), entering)
        observe(runtime, *insides.LEAVE_BLOCK.place(), leaving)
        observe(runtime, *insides.REDUCE_BLOCK.place(), reducing)


def install_redistribution(runtime: Runtime) -> None:
    def before(local_tensor: Tensor, current_spec: Any, target_spec: Any, *args: Any, **kwargs: Any) -> None:
        moves = zip(current_spec.placements, target_spec.placements, strict=False)
        in_pass = runtime.calls.in_backward or (runtime.calls.stack and not runtime.steps.updated)
        if in_pass and any(old != new and not old.is_replicate() for old, new in moves):
            runtime.emit(LocalShare(*runtime.steps.stamp(), local_tensor))

    with runtime.needed_for(LocalShare):
        for name in insides.REDISTRIBUTE:
            observe(runtime, *name.place(), before)


def install_flat_fsdp(runtime: Runtime) -> None:
    def before(state: Any, handle: Any) -> None:
        if (gradient := handle.flat_param.grad) is not None:
            runtime.emit(LocalShare(*runtime.steps.stamp(), gradient))

    with runtime.needed_for(LocalShare):
        for name in insides.REDUCE_FLAT:
            observe(runtime, *name.place(), before)
