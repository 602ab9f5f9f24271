"""Why a compiled run is slow: recompilations and graph breaks."""

from __future__ import annotations

from hyperhooks.events import Hook
from hyperhooks.hooks.compiling.graph_breaks import GraphBreakHook
from hyperhooks.hooks.compiling.recompiles import RecompileHook
from hyperhooks.runtime.probes import compilations
from hyperhooks.wiring.features import Setup


def hooks(setup: Setup) -> list[Hook]:
    if not setup.defaults:
        return []
    setup.runtime.shield(compilations.install, setup.runtime)
    return [RecompileHook(), GraphBreakHook()]
