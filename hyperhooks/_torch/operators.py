"""The operators that a dispatch mode is handed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hyperhooks._torch.lookup import Name, attribute

COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "c10d_functional", "_dtensor", "symm_mem")
VALUELESS = (
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_local_scalar_dense", "record_stream"),
)
"""They compute nothing, though their schemas do not call them views."""

CHECKED = """
    _to_copy copy fill full full_like new_full scalar_tensor masked_fill where cat stack constant_pad_nd
    mm addmm bmm baddbmm mv addmv dot embedding index_select gather
    sum nansum mean prod cumsum cumprod var std var_mean std_mean amax amin max min
    logsumexp logcumsumexp linalg_vector_norm _softmax _log_softmax _safe_softmax
    native_layer_norm native_group_norm convolution gelu silu softplus elu leaky_relu
    nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy binary_cross_entropy_with_logits
"""
"""Pure operators, beside the pointwise ones, whose kernels check their arguments."""
TRUSTING = """
    native_batch_norm native_batch_norm_backward native_layer_norm_backward native_group_norm_backward
    _softmax_backward_data _log_softmax_backward_data nll_loss_backward mse_loss_backward
    binary_cross_entropy_backward _fused_rms_norm
"""
"""Pure operators whose kernels trust their caller about shapes."""

_schema = attribute("torch._ops.OpOverload._schema")
bare_call: Callable[[Any], Callable[..., Any]] = attribute("torch._ops.OpOverload._op", lambda item: item)
"""Calling this saves a Python frame for each operator."""
DECOMPOSITIONS = Name("torch._decomp.decomposition_table")


def schema_of(operator: Any) -> Any:
    """None for a higher-order operator, such as flex_attention."""
    return _schema(operator) if hasattr(operator, "overloadpacket") else None


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    schema = schema_of(operator)
    names = [item.name for item in schema.arguments] if schema else map(str, range(len(args)))
    return {**dict(zip(names, args, strict=False)), **kwargs}


def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The position and name of each argument that it changes."""
    schema = schema_of(operator)
    return tuple(
        (index, argument.name)
        for index, argument in enumerate(schema.arguments if schema else ())
        if argument.alias_info is not None and argument.alias_info.is_write
    )


def is_torch_builtin(function: Any) -> bool:
    """Whether a function that a function mode was handed is torch's own, and talks to no other rank."""
    # A custom operator's kernel is the user's code.
    if (namespace := namespace_of(function)) is not None:
        return bool(namespace == "aten")
    descriptor = getattr(function, "__self__", None) if function.__name__ == "__get__" else function
    home = str(getattr(getattr(descriptor, "__objclass__", descriptor), "__module__", ""))
    return home.partition(".")[0] == "torch" and not home.startswith(("torch.distributed", "torch._ops"))


def namespace_of(function: Any) -> str | None:
    """None for a function that is not one of `torch.ops`."""
    if namespace := getattr(function, "namespace", None):
        return str(namespace)
    home = str(getattr(function, "__module__", ""))
    return home.removeprefix("torch._ops.") if home.startswith("torch._ops.") else None
