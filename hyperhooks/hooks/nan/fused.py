"""A sandbox that can do as inductor's kernels do, where that decides which values go bad."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.tracing import never_compiled
from hyperhooks.events.operators import recorded_site
from hyperhooks.tensors import fused_random
from hyperhooks.tensors.sandbox import Sandbox

_HAVE_FUSED_DROPOUT = ("dropout", "scaled_dot_product_attention", "multi_head_attention_forward")
_MOST_IN_FLOAT16 = torch.finfo(torch.float16).max

State = tuple[bool, bool, dict[torch.device, Tensor]]


class FusingSandbox(Sandbox):
    def __init__(self, spares_overflows: bool) -> None:
        """A fused kernel keeps float16 values in float32 between its operators, and so may not overflow."""
        super().__init__()
        self.fuses = self.draws_as_inductor = False
        self.met_fusible_overflow = False
        self._spares_overflows = spares_overflows

    def state(self) -> State:
        numbers = {device: item.get_state() for device, item in self._generators.items()}
        return self.fuses, self.draws_as_inductor, numbers

    @contextlib.contextmanager
    def back_at(self, state: State) -> Iterator[None]:
        now = self.state()
        self._set_state(state)
        try:
            yield
        finally:
            self._set_state(now)

    def _set_state(self, state: State) -> None:
        self.fuses, self.draws_as_inductor, numbers = state
        for device in numbers:
            self.generator(device).set_state(numbers[device])

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        is_half = self.fuses and isinstance(result, Tensor) and result.dtype is torch.float16
        may_be_fused = (
            is_half and torch.Tag.pointwise in func.tags and all(result is not item for item in args)
        )
        if may_be_fused and bool(result.isinf().any()):
            self._see_overflow(func, args, kwargs or {}, result)
        return result

    def _see_overflow(self, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        wide = func(*(item.float() if _is_half(item) else item for item in args), **kwargs)
        only_in_float16 = result.isinf() & wide.isfinite()
        self.met_fusible_overflow |= bool(only_in_float16.any())
        if self._spares_overflows:
            result.copy_(
                torch.where(only_in_float16, wide.clamp(-_MOST_IN_FLOAT16, _MOST_IN_FLOAT16), result)
            )

    def _draw(self, operator: Any, name: str, arguments: dict[str, Any]) -> Any:
        site = recorded_site()
        is_dropout = name == "bernoulli_" and site is not None and site.operator in _HAVE_FUSED_DROPOUT
        kind = name.removesuffix("_like")
        is_fused = is_dropout or kind in ("rand", "randn", "randint")
        if not (self.draws_as_inductor and is_fused) or arguments.get("generator") is not None:
            return super()._draw(operator, name, arguments)
        generator = self.generator(torch.device("cpu"))
        with self.back_at(self.state()):  # only for its shape, strides and dtype
            result = super()._draw(operator, name, arguments)
        if not result.is_cpu:
            return super()._draw(operator, name, arguments)  # Triton's kernels draw in another way
        if is_dropout:
            return result.copy_(fused_random.uniform(result, generator) > 1 - arguments.get("p", 0.5))
        if kind == "randint":
            low, high = arguments.get("low", 0), arguments["high"]
            return result.copy_(fused_random.integers(result, low, high, generator))
        draw = fused_random.uniform if kind == "rand" else fused_random.normal
        return result.copy_(draw(result, generator))


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.float16
