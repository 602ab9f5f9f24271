"""The audit's rules: pure functions over `hyperhooks.trace`, one in each file. Nothing here imports torch."""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from hyperhooks.rules.rule import Rule, rule
from hyperhooks.rules.verdicts import Blind, Facts, Skip, Verdict, Verdicts, Wait, cannot_see, found, not_seen

__all__ = [
    "Blind",
    "Facts",
    "Rule",
    "Skip",
    "Verdict",
    "Verdicts",
    "Wait",
    "cannot_see",
    "found",
    "not_seen",
    "rule",
]

FAMILIES = ("optimizer", "flow", "mode", "loss", "data", "learning")


@cache
def rules_of(family: str) -> list[Rule]:
    package = import_module(f"{__name__}.{family}")
    names = (f"{package.__name__}.{item.name}" for item in pkgutil.iter_modules(package.__path__))
    return [
        value for name in names for value in vars(import_module(name)).values() if isinstance(value, Rule)
    ]


def default_rules() -> list[Rule]:
    return [item for family in FAMILIES for item in rules_of(family)]
