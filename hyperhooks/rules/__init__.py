"""The audit's rules: pure functions over `hyperhooks.trace`, one in each file. Nothing here imports torch.

docs/architecture.md shows how to add one.
"""

from __future__ import annotations

import pkgutil
from functools import cache
from importlib import import_module

from hyperhooks.rules.rule import Blind, Rule, Skip, Verdicts, Wait, found, rule

__all__ = ["Blind", "Rule", "Skip", "Verdicts", "Wait", "found", "rule"]

FAMILIES = ("optimizer", "flow", "mode", "loss", "data")


@cache
def rules_of(family: str) -> list[Rule]:
    package = import_module(f"{__name__}.{family}")
    modules = [
        import_module(f"{package.__name__}.{item.name}") for item in pkgutil.iter_modules(package.__path__)
    ]
    return [value for module in modules for value in vars(module).values() if isinstance(value, Rule)]


def default_rules() -> list[Rule]:
    return [item for family in FAMILIES for item in rules_of(family)]
