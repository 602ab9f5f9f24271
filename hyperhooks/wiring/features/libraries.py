"""Installs the integration of a library such as DeepSpeed, once the script has imported that library."""

from __future__ import annotations

from functools import partial
from importlib.metadata import EntryPoint
from typing import Any

from hyperhooks.events import AfterUpdate, BeforeUpdate, FinalGradients, Hook
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.probes.keepers import Library
from hyperhooks.wiring.features import Setup
from hyperhooks.wiring.installed import installed


def _install(entry: EntryPoint, library: Library, module: Any) -> None:
    entry.load()(library, module)


def hooks(setup: Setup) -> list[Hook]:
    if setup.first:
        library = Library(setup.runtime)
        patches = {name: partial(_install, entry, library) for name, entry in installed("libraries").items()}
        when_imported(setup.runtime, patches, FinalGradients, BeforeUpdate, AfterUpdate)
    return []
