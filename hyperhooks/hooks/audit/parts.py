"""Turns a set of parameters into the few parts of a model that a finding should name."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hyperhooks.events import Param, Root
from hyperhooks.hooks.naming import count_of
from hyperhooks.sampling import spread


@dataclass
class Part:
    root: Root
    name: str
    """A module or a single parameter. Empty for the whole model."""
    parameters: list[Param] = field(default_factory=list)

    @property
    def module(self) -> Any:
        return next((module for name, module in self.root.named_modules() if name == self.name), None)

    def __str__(self) -> str:
        if not self.name:
            return self.root.name
        module = self.module
        return self.name if module is None else f"{self.name} ({type(module).__name__})"


def ancestors(name: str) -> list[str]:
    """The paths that hold a name, outermost first: from the empty one to the name itself."""
    segments = name.split(".") if name else []
    return [".".join(segments[:depth]) for depth in range(len(segments) + 1)]


def parts_of(parameters: Iterable[Param], beside: Iterable[Param] | None = None) -> list[Part]:
    """The largest modules that hold `parameters` and none of `beside`: by default, no other trainable one."""
    chosen = dict.fromkeys(parameters)
    if beside is None:
        roots = {param.root for param in chosen}
        beside = (p for root in roots for p in root.parameters if p not in chosen and p.trainable)
    mixed = {(param.root, path) for param in beside for path in ancestors(param.name)[:-1]}
    parts: dict[tuple[Root, str], Part] = {}
    for param in chosen:
        name = next(path for path in ancestors(param.name) if (param.root, path) not in mixed)
        parts.setdefault((param.root, name), Part(param.root, name)).parameters.append(param)
    return list(parts.values())


def listed(items: Sequence[object], most: int = 4) -> str:
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def at(source: str | None) -> str:
    return f" at {source}" if source else ""


def describe(parameters: Collection[Param]) -> str:
    """Such as `encoder (LSTM) and head (Linear) of Tagger (6 parameters)`."""
    parts = parts_of(parameters)
    models = list(dict.fromkeys(part.root.name for part in parts if part.name))
    return f"{listed(parts)}{' of ' + listed(models) if models else ''} ({count_of(parameters)})"


def about(parameters: Collection[Param], **facts: Any) -> dict[str, Any]:
    """The owner and facts of a finding about these parameters."""
    parts = parts_of(parameters)
    if not parts:
        return {"facts": facts}
    largest = max(parts, key=lambda part: size_of(part.parameters))
    names = {
        "parts": [str(part) for part in parts[:20]],
        "parameters": [param.name for param in spread(list(parameters), 20)],
    }
    return {"owner_fqn": largest.name or largest.root.name, "facts": {**names, **facts}}


def size_of(parameters: Iterable[Param]) -> int:
    return sum(tensor.numel() for param in parameters if (tensor := param.tensor) is not None)


def in_train_mode(parameters: Iterable[Param]) -> bool:
    """Whether any of their modules is."""
    return any(owner.training for param in parameters if (owner := param.owner()) is not None)


def shapes_of(parameters: Iterable[Param]) -> list[tuple[int, ...]]:
    return [tuple(tensor.shape) for param in parameters if (tensor := param.tensor) is not None]
