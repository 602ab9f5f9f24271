"""Turns a set of parameters into the few parts of a model that a finding should name."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from hyperhooks.names import ancestors, common_module
from hyperhooks.sampling import spread
from hyperhooks.trace.model import Model, Parameter, Shape


@dataclass
class Part:
    model: Model
    name: str
    """A module or a single parameter. Empty for the whole model."""
    parameters: list[Parameter] = field(default_factory=list)

    @property
    def is_tower(self) -> bool:
        """Whether it is a module that should run. An expert or block that waits its turn has a number."""
        return (
            bool(self.name)
            and self.name in self.model.layers
            and not any(map(str.isdigit, self.name.split(".")))
        )

    def __str__(self) -> str:
        return str(self.model.layers.get(self.name, self.name)) if self.name else self.model.name


def parts_of(parameters: Iterable[Parameter], beside: Iterable[Parameter] | None = None) -> list[Part]:
    """The largest modules that hold `parameters` and none of `beside`: by default, no other trainable one."""
    chosen = {parameter: parameter.model for parameter in parameters if parameter.model is not None}
    if beside is None:
        beside = (
            p for model in set(chosen.values()) for p in model.parameters if p.trainable and p not in chosen
        )
    mixed = {(parameter.model, path) for parameter in beside for path in ancestors(parameter.layer_name)}
    parts: dict[tuple[Model, str], Part] = {}
    for parameter, model in chosen.items():
        name = next(path for path in ancestors(parameter.name) if (model, path) not in mixed)
        parts.setdefault((model, name), Part(model, name)).parameters.append(parameter)
    return list(parts.values())


def witnesses(parameters: Iterable[Parameter]) -> list[Parameter]:
    """A few parameters of each part, whose values stand for all of it."""
    return [
        parameter for part in spread(parts_of(parameters), 32) for parameter in spread(part.parameters, 4)
    ]


def unmoved(parameters: Iterable[Parameter]) -> list[Part]:
    """The parts in which no parameter was seen to change."""
    return [part for part in parts_of(parameters) if not any(p.moved for p in part.parameters)]


def members(parts: Iterable[Part]) -> list[Parameter]:
    return [parameter for part in parts for parameter in part.parameters]


def size_of(parameters: Iterable[Parameter]) -> int:
    return sum(parameter.size for parameter in parameters)


def shapes_of(parameters: Iterable[Parameter]) -> list[Shape]:
    return [parameter.shape for parameter in parameters]


def in_train_mode(parameters: Iterable[Parameter]) -> bool:
    return any(parameter.in_train_mode for parameter in parameters)


def listed(items: Sequence[object], most: int = 4) -> str:
    words = [str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most:,} more")
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))


def at(source: str | None) -> str:
    return f" at {source}" if source else ""


def describe(parameters: Collection[Parameter], beside: Iterable[Parameter] | None = None) -> str:
    """Such as `encoder (LSTM) and head (Linear) of Tagger (6 parameters)`."""
    parts = parts_of(parameters, beside)
    count = "1 parameter" if len(parameters) == 1 else f"{len(parameters):,} parameters"
    models = list(dict.fromkeys(part.model.name for part in parts if part.name))
    return f"{listed(parts) or 'bare tensors'}{' of ' + listed(models) if models else ''} ({count})"


def common_layer(parameters: Iterable[Parameter]) -> str:
    """The deepest module that holds all these parameters; empty if that is the whole model."""
    return common_module(parameter.name for parameter in parameters)
