"""Where a NaN was born: from a tape in the default mode, and by tracing every step with the preset `nan`."""

from __future__ import annotations

from hyperhooks.events import Hook
from hyperhooks.wiring.features import Setup


def hooks(setup: Setup) -> list[Hook]:
    if not (setup.defaults or setup.has("nan")):
        return []
    from hyperhooks.hooks.nan.evidence import Evidence
    from hyperhooks.hooks.nan.hook import NanHook
    from hyperhooks.hooks.nan.tracing_hook import TracingNanHook

    kind = TracingNanHook if setup.has("nan") else NanHook
    return [kind(Evidence(setup.settings.nan_saves, setup.settings.overflow_mb))]
