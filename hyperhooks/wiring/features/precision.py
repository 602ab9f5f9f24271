"""The preset `precision`."""

from __future__ import annotations

from hyperhooks.events import Hook
from hyperhooks.wiring.features import Setup


def hooks(setup: Setup) -> list[Hook]:
    if not setup.has("precision"):
        return []
    from hyperhooks.hooks.precision.hook import PrecisionHook
    from hyperhooks.runtime.probes import float8

    setup.runtime.shield(float8.install, setup.runtime)
    return [PrecisionHook(setup.settings)]
