"""What a call of a torch function is named in a trace, and why it may have no gradient."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from hyperhooks._torch.autograd import in_function_forward, is_checkpointing

LEAVES_TORCH = frozenset({"numpy", "tolist", "array"})
_OPERATORS = {"truediv": "div", "divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub"}
_OPERATORS |= {"rdiv": "div", "rtruediv": "div", "rsub": "sub", "rpow": "pow", "ipow": "pow"}


@lru_cache(maxsize=4096)
def name_of(function: Any) -> str:
    """`add` for `add_` and `__radd__` too, and a property's own name."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return str(getattr(function.__self__, "__name__", name))
    if name.startswith("__") and name[3:-2] in ("add", "sub", "mul", "div", "truediv", "matmul"):
        name = name[3:]
    name = "item" if name == "__float__" else name.strip("_")
    return _OPERATORS.get(name, name)


def why_grad_is_off() -> str:
    if not in_function_forward():
        return "no_grad"
    return "reentrant checkpointing" if is_checkpointing() else "an autograd.Function"
