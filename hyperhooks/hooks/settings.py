"""The settings of modules, model configs and optimizers that may go into the record.

Any attribute could hold a password or a user's text. So numbers and switches are kept, but words only where
torch's own class declares the attribute, or in a model's config.
"""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from hyperhooks.objects import attributes

_SECRET_NAME = re.compile(r"token$|key$|secret|passw|passphrase|pwd|auth|credential|(^|_)pin$", re.IGNORECASE)
_WORD = re.compile(r"[a-z][a-z_]{0,22}\d{0,2}")
_OPTIMIZER_WORDS = ("line_search_fn", "adjust_lr_fn")


def _settings(values: Mapping[Any, Any], keeps_word: Callable[[str, str], bool]) -> dict[str, Any]:
    def is_kept(name: str, value: Any) -> bool:
        kind = type(value)
        if kind is str:
            return bool(_WORD.fullmatch(value)) and keeps_word(name, value)
        if issubclass(kind, tuple):
            return len(value) <= 8 and all(issubclass(type(item), (int, float)) for item in value)
        return issubclass(kind, (int, float))

    public = ((name, value) for name, value in values.items() if type(name) is str and name[:1] != "_")
    return {name: value for name, value in public if is_kept(name, value) and not _SECRET_NAME.search(name)}


@cache
def _declared_by(kind: type) -> frozenset[str]:
    names = inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    return frozenset((*names, *vars(kind).get("__constants__", ())))


def module_settings(module: Any) -> dict[str, Any]:
    bases = [kind for kind in type(module).__mro__ if kind.__module__.startswith("torch.")]
    return _settings(attributes(module), lambda name, _: any(name in _declared_by(kind) for kind in bases))


def config_settings(model: Any) -> dict[str, Any]:
    """A script's parsed arguments often serve as the config, so what came from outside is left out."""
    outside = {*os.environ.values(), *(part for argument in sys.argv for part in argument.split("="))}
    return _settings(attributes(attributes(model).get("config")), lambda _, word: word not in outside)


def group_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return _settings(group, lambda name, _: name in _OPTIMIZER_WORDS)
