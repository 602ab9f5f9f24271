"""Loads the rules and hooks that a team adds to the defaults."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from hyperhooks.events import Hook
from hyperhooks.events.source import describe_failure
from hyperhooks.files import InputError, suggestion
from hyperhooks.rules import Rule


def _import(place: str) -> ModuleType:
    if not place.endswith(".py"):
        return importlib.import_module(place)
    path = os.path.abspath(os.path.expanduser(place))
    name = f"plugin:{path}"
    if name not in sys.modules:
        if not os.path.isfile(path):
            raise InputError(f"plugins: there is no file {path}.")
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _is_plugin(value: Any) -> bool:
    return isinstance(value, (Rule, Hook)) or (isinstance(value, type) and issubclass(value, Hook))


def _members(entry: str) -> list[Any]:
    """For `module` or `file.py`, all that it defines. For `module:name`, that one."""
    place, colon, name = entry.strip().rpartition(":")
    module = _import(place if colon and name.isidentifier() else entry.strip())
    members = {key: value for key, value in vars(module).items() if _is_plugin(value)}
    if colon and name.isidentifier():
        if name not in members:
            raise InputError(
                f"plugins: {place} has no rule or hook '{name}'. {suggestion(name, members)}".strip()
            )
        return [members[name]]
    classes = {type(value) for value in members.values()}
    bases = {
        base
        for value in members.values()
        for base in (value if isinstance(value, type) else type(value)).__mro__[1:]
    }
    # A class counts only if the module defines it, and has made no instance or subclass of it.
    found = [
        value
        for key, value in members.items()
        if key[0] != "_"
        and not (
            isinstance(value, type) and (value.__module__ != module.__name__ or value in classes | bases)
        )
    ]
    if not found:
        raise InputError(f"plugins: {entry} defines no rule and no hook.")
    return found


def load_plugins(entries: Iterable[Any]) -> list[Rule | Hook]:
    found: list[Any] = []
    for entry in entries:
        try:
            members = _members(os.fspath(entry)) if isinstance(entry, (str, os.PathLike)) else [entry]
            if not all(map(_is_plugin, members)):
                raise InputError(f"plugins: {entry!r:.80} is no rule, hook, module name or file.")
            found += [member() if isinstance(member, type) else member for member in members]
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"plugins: {entry} could not be loaded ({describe_failure(error)}).") from None
    return list(dict.fromkeys(found))
