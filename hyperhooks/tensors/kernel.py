"""The kernel that reads host memory: the C extension, or NumPy where that was not built."""

from __future__ import annotations

from importlib import import_module
from types import ModuleType

try:
    native: ModuleType | None = import_module("hyperhooks.tensors._kernel")
except ImportError:
    native = None


def load() -> ModuleType:
    """A module with `measure` and `norms`. The fallback documents both."""
    return native or import_module("hyperhooks.tensors.fallback")


def kernel_name() -> str:
    """Which code measures CPU tensors."""
    if native is None:
        return "slow NumPy fallback (the C kernel was not built: reinstall with a C compiler)"
    return f"native ({native.path()})"
