"""Reads the settings that a value of `HYPERHOOKS`, or the `config` of `attach`, stands for."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cache
from typing import Any

from hyperhooks.collector import tell
from hyperhooks.config import Settings, read_choice, settings_from
from hyperhooks.findings import printable

Choice = str | os.PathLike[str] | Mapping[str, Any] | None


def load_settings(choice: Choice, **arguments: Any) -> Settings:
    """`arguments` that are not None win over the file's keys and the variables."""
    data, source = read_choice(choice)
    if _is_for_msprobe(data):
        from hyperhooks.analysis.msprobe.config import translate

        data, unmet = translate(data, source)
        for sentence in unmet:
            _tell_once(printable(f"hyperhooks: {source}: {sentence}."))
    return settings_from(
        data, source, {name: value for name, value in arguments.items() if value is not None}
    )


def _is_for_msprobe(data: Any) -> bool:
    items = data.items() if isinstance(data, Mapping) else ()
    keys = {str(key).strip().lower(): value for key, value in items}
    return (
        "task" in keys or "dump_path" in keys or str(keys.get("level")).lower() in ("l0", "l1", "l2", "mix")
    )


_tell_once = cache(tell)
