"""The preset that measures a layer profile for the pipeline planner."""

from __future__ import annotations

import shlex

from hyperhooks.collector import tell
from hyperhooks.events import Hook
from hyperhooks.store import paths
from hyperhooks.wiring.features import Setup


def hooks(setup: Setup) -> list[Hook]:
    if not setup.has("profile"):
        return []
    from hyperhooks.hooks.profile.hook import ProfileHook

    def announce(obstacle: str | None) -> None:
        run = setup.collector.path
        if run is None or setup.collector.run.rank:
            return
        if obstacle:
            tell(f"hyperhooks: no layer profile was written: {obstacle}")
            return
        file = run / paths.rank_folder(0) / paths.note_file("profile")
        command = f"hyperhooks plan pipeline {shlex.quote(str(file))} -s STAGES -mb MICRO_BATCHES -mem MB"
        tell(f"hyperhooks: the layer profile is measured. Plan with it:\n  {command}")

    return [ProfileHook(setup.settings.steps, announce)]
