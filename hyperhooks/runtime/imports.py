"""Notices imports without causing any. It loads at start-up, so it imports next to nothing itself."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class ImportWatcher:
    """Calls `around(name, load)` in place of `load()` for each module that `matches`."""

    def __init__(
        self, matches: Callable[[str], bool], around: Callable[[str, Callable[[], None]], None]
    ) -> None:
        self._matches = matches
        self._around = around
        self._searching: set[str] = set()
        sys.meta_path.insert(0, self)

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in self._searching or not self._matches(name):
            return None
        self._searching.add(name)
        try:
            found = (
                finder.find_spec(name, path, target)
                for finder in sys.meta_path
                if hasattr(finder, "find_spec")
            )
            spec = next(filter(None, found), None)
        finally:
            self._searching.discard(name)
        # Only a file's loader belongs to one module, and so can be changed for it alone.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            self._intercept(name, spec.loader)
        return spec

    def _intercept(self, name: str, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: ModuleType) -> None:
            vars(loader).pop("exec_module", None)
            self._around(name, lambda: execute(module))

        loader.exec_module = exec_module
