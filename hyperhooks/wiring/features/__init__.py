"""Chooses hooks for the settings.

Each module here is one feature, with a function `hooks(setup) -> list[Hook]` that is called for every
run. It returns nothing unless its preset or key is set, and imports its hooks only if it is.
"""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass
from importlib import import_module

from hyperhooks.collector import Collector
from hyperhooks.config import Settings
from hyperhooks.events import Hook
from hyperhooks.events.source import describe_failure
from hyperhooks.files import InputError
from hyperhooks.runtime.core import Runtime


@dataclass(frozen=True)
class Setup:
    settings: Settings
    runtime: Runtime
    collector: Collector
    defaults: bool
    """Whether the default hooks are wanted: not if the user gave hooks, nor a second time."""
    first: bool
    """False where `attach` adds its own settings to a run that is already watched."""

    def has(self, preset: str) -> bool:
        return preset in self.settings.presets


def hooks_for(setup: Setup) -> list[Hook]:
    hooks: list[Hook] = []
    # `core` comes first: the others' checks read what its hooks have found out.
    for name in sorted(
        (found.name for found in pkgutil.iter_modules(__path__)), key=lambda name: name != "core"
    ):
        try:
            hooks += import_module(f"{__name__}.{name}").hooks(setup)
        except InputError:
            raise
        except Exception as error:
            reason = f"it could not start ({describe_failure(error)})"
            setup.collector.ledger.abandon(name, reason)
            setup.collector.own_failure(name, f"the {name} checks are skipped: {reason}")
    return hooks
