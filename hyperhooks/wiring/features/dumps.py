"""The presets `stats`, `ops`, `tensors` and `structure`."""

from __future__ import annotations

from typing import Any

from hyperhooks.events import Hook
from hyperhooks.runtime.probes import operators
from hyperhooks.wiring.features import Setup

# A later hook adds to an earlier one's row of the same tensor, so the presets that record most come first.
_PRESETS = ("tensors", "ops", "stats", "structure")


def _level(preset: str, setup: Setup) -> str:
    if setup.settings.level is not None:
        return setup.settings.level
    if preset in ("stats", "structure") or not setup.has("ops"):
        return "module"
    return "both" if preset == "tensors" and setup.has("stats") else "operator"


def hooks(setup: Setup) -> list[Hook]:
    settings = setup.settings
    setup.runtime.shield(operators.install, setup.runtime)  # also for a hook of the user's own
    presets = [preset for preset in _PRESETS if setup.has(preset)]
    if not presets and settings.level is not None:
        presets = ["stats" if settings.level == "module" else "ops"]
    return [_hook(preset, setup, may_profile=preset == presets[0]) for preset in presets]


def _hook(preset: str, setup: Setup, may_profile: bool) -> Hook:
    from hyperhooks.hooks.dumps.dump import DumpHook, OperatorDumpHook
    from hyperhooks.hooks.dumps.kernels import KernelHook
    from hyperhooks.hooks.dumps.values import Values

    settings, level = setup.settings, _level(preset, setup)
    choices: dict[str, Any] = {
        "modules": level in ("module", "both"),
        "first_step_only": preset in ("tensors", "ops") or level == "kernel",
        "read": preset != "structure",
        "values": Values("step", settings.disk_budget_mb) if preset == "tensors" else None,
    }
    if level == "module":
        return DumpHook(settings, **choices)
    return (KernelHook if level == "kernel" and may_profile else OperatorDumpHook)(settings, **choices)
