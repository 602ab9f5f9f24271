"""Watches `torch.nn.utils` clip gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.utils import clip_grad

from hyperhooks._torch.tracing import transparent
from hyperhooks._torch.training import CLIP_BY_NORM, undecorated_cell
from hyperhooks.events import Clip
from hyperhooks.runtime.patching import observe, replace

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def _with_list(function: Callable[..., None]) -> Callable[..., None]:
    """`function`, handed a list, since looking into a generator would leave it nothing to clip."""

    @transparent
    def listed(parameters: Any, *args: Any, **kwargs: Any) -> None:
        function([parameters] if isinstance(parameters, Tensor) else list(parameters), *args, **kwargs)

    return listed


def install(runtime: Runtime) -> None:
    def by_norm(
        parameters: list[Tensor], max_norm: float, total_norm: Tensor | None, foreach: Any = None
    ) -> None:
        if not runtime.steps.repeating:
            runtime.updates.clip(parameters, float(max_norm), total_norm)

    def by_value(parameters: list[Tensor], clip_value: float, foreach: Any = None) -> None:
        by_norm(parameters, clip_value, None)

    with runtime.needed_for(Clip):
        for function, before in ((CLIP_BY_NORM.get(), by_norm), (clip_grad.clip_grad_value_, by_value)):
            # Patching there also reaches scripts that imported the function by name before we came.
            cell = undecorated_cell(function)
            observe(runtime, cell, "cell_contents", before)
            replace(runtime, cell, "cell_contents", _with_list(cell.cell_contents))
