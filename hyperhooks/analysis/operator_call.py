"""One operator's call as data, and the only way in which such data is run.

A saved call may come from a stranger. So only operators on a list run: ones that compute on their
arguments alone, check their shapes, and take no unchecked index.
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import dtype_name

MOST_ELEMENTS = 2**28
_NAME = re.compile(r"aten\.([A-Za-z0-9_]{1,80})\.([A-Za-z0-9_]{1,80})")
_CHECKED = """
    _to_copy copy fill full full_like new_full scalar_tensor masked_fill where cat stack constant_pad_nd
    mm addmm bmm baddbmm mv addmv dot embedding index_select gather
    sum nansum mean prod cumsum cumprod var std var_mean std_mean amax amin max min
    logsumexp logcumsumexp linalg_vector_norm _softmax _log_softmax _safe_softmax
    native_layer_norm native_group_norm convolution gelu silu softplus elu leaky_relu
    nll_loss_forward nll_loss2d_forward mse_loss smooth_l1_loss huber_loss
    binary_cross_entropy binary_cross_entropy_with_logits
"""
# Their kernels trust their caller about shapes, so they run as torch's own definitions in plain operators.
_DECOMPOSED = """
    native_batch_norm native_batch_norm_backward native_layer_norm_backward native_group_norm_backward
    _softmax_backward_data _log_softmax_backward_data nll_loss_backward mse_loss_backward
    binary_cross_entropy_backward _fused_rms_norm
"""
# Their time grows with an argument's value.
_UNBOUNDED = re.compile("polynomial|polygamma|mvlgamma|zeta")
_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class NotRunnable(ValueError):
    """Says why a call is not run."""


@dataclass(frozen=True)
class OperatorCall:
    name: str
    """Such as `aten.div.Tensor`."""
    arguments: dict[str, Any]
    """By their names in the operator's schema."""

    def encode(self) -> tuple[str, dict[str, Tensor]]:
        """JSON, and the tensors that it names."""
        tensors: dict[str, Tensor] = {}
        arguments = {key: _encode(value, f"input.{key}", tensors) for key, value in self.arguments.items()}
        return json.dumps({"name": self.name, "arguments": arguments}), tensors

    @classmethod
    def decode(cls, text: str, tensor: Callable[[str], Tensor]) -> OperatorCall:
        try:
            data = json.loads(text)
            arguments = {key: _decode(value, tensor) for key, value in data["arguments"].items()}
            return cls(str(data["name"]), arguments)
        except (AttributeError, LookupError, TypeError, RecursionError, ValueError) as error:
            raise NotRunnable(f"the description of its call is damaged ({str(error)[:100]})") from None

    def in_float64(self) -> OperatorCall:
        arguments = {key: _each(value, _widened) for key, value in self.arguments.items()}
        if "half_to_float" in arguments:
            arguments["half_to_float"] = False
        return OperatorCall(self.name, arguments)

    def run(self) -> list[Tensor]:
        """The results. The arguments stay as they are."""
        operator, function = _look_up(self.name)
        try:
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._check_size(operator)
                copies = {key: _each(value, _copied) for key, value in self.arguments.items()}
                return [tensor for _, tensor in flatten(_apply(function, operator, copies))]
        except NotRunnable:
            raise
        except Exception as error:
            raise NotRunnable(f"torch refuses the call: {str(error).partition(chr(10))[0][:200]}") from None

    def _check_size(self, operator: Any) -> None:
        shapes = {key: _each(value, _on_meta) for key, value in self.arguments.items()}
        if isinstance(shapes.get("device"), (str, int)) or shapes.get("pin_memory"):
            raise NotRunnable("the description of its call is damaged")
        if any(argument.name == "device" for argument in operator._schema.arguments):
            shapes["device"] = torch.device("meta")
        made = flatten(_apply(operator, operator, shapes))
        if sum(tensor.numel() for _, tensor in (*made, *flatten(shapes))) > MOST_ELEMENTS:
            raise NotRunnable(f"its tensors have more than {MOST_ELEMENTS:,} elements")


def _look_up(name: str) -> tuple[Any, Callable[..., Any]]:
    match = _NAME.fullmatch(name)
    packet = getattr(torch.ops.aten, match[1], None) if match else None
    if match and isinstance(packet, torch._ops.OpOverloadPacket) and match[2] in packet.overloads():
        operator, base = getattr(packet, match[2]), match[1].removesuffix("_")
        if base in _DECOMPOSED.split():
            from torch._decomp import decomposition_table

            if operator in decomposition_table:
                return operator, decomposition_table[operator]
        pointwise = torch.Tag.pointwise in operator.tags and not _UNBOUNDED.search(base)
        if (pointwise or base in _CHECKED.split()) and torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator, operator
    raise NotRunnable(f"{name[:100]} is not among the pure operators that are run again")


def _apply(function: Callable[..., Any], operator: Any, arguments: Mapping[str, Any]) -> Any:
    names = [item.name for item in operator._schema.arguments if not item.kwarg_only]
    given = next((index for index, name in enumerate(names) if name not in arguments), len(names))
    rest = {key: value for key, value in arguments.items() if key not in names[:given]}
    return function(*(arguments[name] for name in names[:given]), **rest)


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    return [change(item) for item in value] if isinstance(value, (list, tuple)) else change(value)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _on_meta(value: Any) -> Any:
    return torch.empty(value.shape, dtype=value.dtype, device="meta") if isinstance(value, Tensor) else value


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_widened(value.dtype))
    if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
        return torch.complex128 if value.is_complex else torch.float64
    return value


def _encode(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, (list, tuple)):
        return [_encode(item, f"{key}.{index}", tensors) for index, item in enumerate(value)]
    if isinstance(value, _TORCH_CONSTANTS):
        return {"torch": dtype_name(value)}  # type: ignore[arg-type]
    if isinstance(value, float):
        return {"float": repr(value)}  # JSON has no infinity
    # A device or a generator is left to its default.
    return value if isinstance(value, (bool, int, str)) else None


def _decode(value: Any, tensor: Callable[[str], Tensor], in_list: bool = False) -> Any:
    if isinstance(value, list) and not in_list and len(value) <= 256:
        return [_decode(item, tensor, in_list=True) for item in value]
    if not isinstance(value, (dict, list)):
        return value
    ((kind, text),) = value.items()  # type: ignore[union-attr]
    if kind == "tensor":
        return tensor(text)
    if kind == "torch" and isinstance(vars(torch)[text], _TORCH_CONSTANTS):
        return vars(torch)[text]
    return {"float": float}[kind](text)
