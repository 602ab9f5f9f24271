"""Watches torchao cast to fp8, which happens inside its matmul where no module output shows it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hyperhooks.events import Mode
from hyperhooks.events.casts import Cast
from hyperhooks.runtime.patching import observe
from hyperhooks.tensors.unwrap import local

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_CASTING_MODULE = "torchao.float8.float8_scaling_utils"


def install(runtime: Runtime) -> None:
    patched = False

    def cast(original: Tensor, result: Any) -> None:
        packed = result.to_local() if hasattr(result, "to_local") else result
        stack = runtime.calls.stack
        mode = stack[-1].mode if stack else Mode.TRAIN if runtime.calls.in_backward else Mode.EVAL
        operand = packed._gemm_input_role.name.lower()
        runtime.emit(Cast(*runtime.steps.stamp(mode), operand, local(original), packed._scale, packed._data))

    def patch_once_imported() -> None:
        nonlocal patched
        module = sys.modules.get(_CASTING_MODULE)
        if not patched and hasattr(module, "hp_tensor_and_scale_to_float8"):
            patched = True
            observe(
                runtime, module, "hp_tensor_and_scale_to_float8", lambda hp_tensor, *_, **__: hp_tensor, cast
            )

    runtime.steps.before_first_step.append(patch_once_imported)
