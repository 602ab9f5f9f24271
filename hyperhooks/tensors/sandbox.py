"""A dispatch mode under which operators leave the run's tensors and global generators alone."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.modes import PassiveMode
from hyperhooks._torch.operators import named_arguments, schema_of, written_arguments
from hyperhooks._torch.tracing import never_compiled
from hyperhooks.tensors.origins import ByStorage
from hyperhooks.tensors.unwrap import storage_of

_FILLS = {"rand_like": "uniform_", "randn_like": "normal_"}
_NO_DROPOUT = {"dropout_p": 0.0, "dropout": 0.0, "train": False}
_PROBABILITIES = ("binary_cross_entropy", "bernoulli", "poisson")
"""On a GPU these assert on their inputs, and a failed assertion ends the process's use of the device."""


def _names(operator: Any) -> list[str]:
    return [argument.name for argument in schema_of(operator).arguments]


@cache
def _changed_by(operator: Any) -> list[str]:
    # Batch norm's schema does not own up to its running statistics.
    running = [name for name in _names(operator) if name.startswith("running_")]
    return [name for _, name in written_arguments(operator)] + running


@cache
def _with_generator(operator: Any) -> Any:
    """The overload that does the same with a generator of one's own, if there is one."""
    packet, wanted = operator.overloadpacket, {*_names(operator), "generator"}
    others = (getattr(packet, overload) for overload in packet.overloads())
    return next((other for other in (operator, *others) if set(_names(other)) == wanted), None)


class Sandbox(PassiveMode):
    def __init__(self) -> None:
        super().__init__()
        self._shared: ByStorage[bool] = ByStorage()
        self._generators: dict[torch.device, torch.Generator] = {}

    def share(self, tensor: Tensor) -> None:
        """Its memory is the run's. A write to it has happened in the real pass, and is left out here."""
        if storage_of(tensor) is None:
            raise TypeError("a tensor cannot be guarded against writes")
        self._shared.set(tensor, True)

    def is_shared(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and bool(self._shared.get(tensor))

    def generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device)
        return self._generators[device]

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) not in ("aten", "prim"):
            raise RuntimeError(f"{func} is not one of torch's plain operators")
        name, is_random = func.overloadpacket.__name__, torch.Tag.nondeterministic_seeded in func.tags
        if not (is_random or _changed_by(func) or name in _PROBABILITIES):
            return func(*args, **(kwargs or {}))
        arguments = named_arguments(func, args, kwargs or {})
        if name in _PROBABILITIES and not bool(args[0].isfinite().all()):
            raise RuntimeError(f"{name} would refuse its input")
        for key in arguments.keys() & _changed_by(func):
            arguments[key] = self._unshared(arguments[key], key)
        return self._draw(func, name, arguments) if is_random else _call(func, arguments)

    def _unshared(self, value: Any, name: str) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._unshared(item, name) for item in value]
        return value.clone() if self.is_shared(value) else value

    def _draw(self, operator: Any, name: str, arguments: dict[str, Any]) -> Any:
        tensors = (item for item in arguments.values() if isinstance(item, Tensor))
        device = arguments.get("device") or next((tensor.device for tensor in tensors), torch.device("cpu"))
        if (overload := _with_generator(operator)) is not None:
            return _call(
                overload, {**arguments, "generator": arguments.get("generator") or self.generator(device)}
            )
        if name in _FILLS:
            empty = _call(torch.ops.aten.empty_like.default, arguments)
            return getattr(empty, _FILLS[name])(generator=self.generator(device))
        # Fused dropout, attention and recurrent kernels can draw only from the global generator.
        switch = next((key for key in _NO_DROPOUT if key in _names(operator)), None)
        if switch is None:
            raise RuntimeError(f"{name} can draw only from the global generator")
        return _call(operator, {**arguments, switch: _NO_DROPOUT[switch]})


def _call(operator: Any, arguments: dict[str, Any]) -> Any:
    leading = [arguments["self"]] if _names(operator)[:1] == ["self"] else []
    return operator(
        *leading, **{key: item for key, item in arguments.items() if not (leading and key == "self")}
    )
