"""Watches torchao cast to fp8, which happens inside its matmul where no module output shows it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import Tensor

from hyperhooks.events import Mode
from hyperhooks.events.casts import Cast
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.patching import observe
from hyperhooks.tensors.unwrap import local

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def install(runtime: Runtime) -> None:
    def cast(original: Tensor, result: Any) -> None:
        packed = result.to_local() if hasattr(result, "to_local") else result
        stack = runtime.calls.stack
        mode = stack[-1].mode if stack else Mode.TRAIN if runtime.calls.in_backward else Mode.EVAL
        operand = packed._gemm_input_role.name.lower()
        runtime.emit(Cast(*runtime.steps.stamp(mode), operand, local(original), packed._scale, packed._data))

    def patch(module: Any) -> None:
        observe(runtime, module, "hp_tensor_and_scale_to_float8", lambda hp_tensor, *_, **__: hp_tensor, cast)

    when_imported(runtime, {"torchao.float8.float8_scaling_utils": patch}, Cast)
