"""The config's `mixture` key."""

from __future__ import annotations

from hyperhooks.events import Hook
from hyperhooks.wiring.features import Setup


def hooks(setup: Setup) -> list[Hook]:
    section = setup.settings.mixture
    if section is None:
        return []
    from hyperhooks.hooks.mixture import MixtureHook

    return [MixtureHook(section.plan, section.field or "task")]
