"""Watches `torch.nn.utils` clip gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.utils import clip_grad

from hyperhooks.runtime.patching import observe, replace, transparent

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def _inner_function(decorated: Any) -> Any:
    """The cell in which torch's no-grad decorator keeps the real function.

    Patching there also reaches scripts that imported the function by name before we came.
    """
    return decorated.__closure__[decorated.__code__.co_freevars.index("func")]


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

    for function, before in (
        (clip_grad._clip_grads_with_norm_, by_norm),
        (clip_grad.clip_grad_value_, by_value),
    ):
        cell = _inner_function(function)
        observe(runtime, cell, "cell_contents", before)
        replace(runtime, cell, "cell_contents", _with_list(cell.cell_contents))
