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

from hyperhooks._torch import Unavailable
from hyperhooks._torch.operators import CHECKED, DECOMPOSITIONS, TRUSTING, schema_of
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import dtype_name

MOST_ELEMENTS = 2**28
_NAME = re.compile(r"aten\.([A-Za-z0-9_]{1,80})\.([A-Za-z0-9_]{1,80})")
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

    def on_cpu(self) -> OperatorCall:
        """Where a kernel that refuses its input raises, and leaves the run's device as it was."""
        return OperatorCall(self.name, {key: _each(value, _on_cpu) for key, value in self.arguments.items()})

    def in_float64(self) -> OperatorCall:
        arguments = {key: _each(value, _widened) for key, value in self.arguments.items()}
        if "half_to_float" in arguments:
            arguments["half_to_float"] = False
        return OperatorCall(self.name, arguments)

    def run(self) -> list[Tensor]:
        """The results. The arguments stay as they are."""
        try:
            operator, function = _look_up(self.name)
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._check_size(operator)
                copies = {key: _each(value, _copied) for key, value in self.arguments.items()}
                return [tensor for _, tensor in flatten(_apply(function, operator, copies))]
        except (NotRunnable, Unavailable) as error:
            raise NotRunnable(str(error)) from None
        except Exception as error:
            raise NotRunnable(f"torch refuses the call: {str(error).partition(chr(10))[0][:200]}") from None

    def _check_size(self, operator: Any) -> None:
        shapes = {key: _each(value, _on_meta) for key, value in self.arguments.items()}
        if isinstance(shapes.get("device"), (str, int)) or shapes.get("pin_memory"):
            raise NotRunnable("the description of its call is damaged")
        if any(argument.name == "device" for argument in schema_of(operator).arguments):
            shapes["device"] = torch.device("meta")
        made = flatten(_apply(operator, operator, shapes))
        if sum(tensor.numel() for _, tensor in (*made, *flatten(shapes))) > MOST_ELEMENTS:
            raise NotRunnable(f"its tensors have more than {MOST_ELEMENTS:,} elements")


def _look_up(name: str) -> tuple[Any, Callable[..., Any]]:
    match = _NAME.fullmatch(name)
    packet: Any = getattr(torch.ops.aten, match[1], None) if match else None
    if match and hasattr(packet, "overloads") and match[2] in packet.overloads():
        operator, base = getattr(packet, match[2]), match[1].removesuffix("_")
        # These run as torch's own definitions in plain operators, which do check.
        if base in TRUSTING.split() and operator in DECOMPOSITIONS.get():
            return operator, DECOMPOSITIONS.get()[operator]
        pointwise = torch.Tag.pointwise in operator.tags and not _UNBOUNDED.search(base)
        if (pointwise or base in CHECKED.split()) and torch.Tag.nondeterministic_seeded not in operator.tags:
            return operator, operator
    raise NotRunnable(f"{name[:100]} is not among the pure operators that are run again")


def _apply(function: Callable[..., Any], operator: Any, arguments: Mapping[str, Any]) -> Any:
    names = [item.name for item in schema_of(operator).arguments if not item.kwarg_only]
    given = next((index for index, name in enumerate(names) if name not in arguments), len(names))
    rest = {key: value for key, value in arguments.items() if key not in names[:given]}
    return function(*(arguments[name] for name in names[:given]), **rest)


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    return [change(item) for item in value] if isinstance(value, (list, tuple)) else change(value)


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.cpu() if isinstance(value, Tensor) else value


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
