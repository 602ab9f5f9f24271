"""What findings call the modules and their attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch.nn import Module

from hyperhooks.events.model import wrapped_child


class Names:
    """Modules by their names in these models. A model goes by its class."""

    def __init__(self, models: Callable[[], Sequence[Module]]) -> None:
        self._models = models
        self._names: dict[Module, str] = {}

    def __call__(self, module: Module) -> str:
        if module not in self._names:
            for model in self._models():
                self._add(model, "")
        return self._names.setdefault(module, "") or type(module).__name__

    def refresh(self) -> None:
        self._names.clear()

    def _add(self, module: Module, name: str) -> None:
        if module not in self._names:
            self._names[module] = name
            for key, child in module.named_children():
                self._add(child, name if child is wrapped_child(module) else f"{name}.{key}".lstrip("."))

    def of_attribute(self, module: Module, key: str) -> str:
        self(module)
        return f"{self._names[module]}.{key}".lstrip(".")
