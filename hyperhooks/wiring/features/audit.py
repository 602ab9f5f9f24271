"""The audit: the default rules, and the user's own rules and hooks."""

from __future__ import annotations

from typing import Any

from hyperhooks.capture import audit_hooks
from hyperhooks.events import Hook
from hyperhooks.objects import class_attribute
from hyperhooks.rules import Rule, default_rules
from hyperhooks.runtime.probes import examples
from hyperhooks.runtime.stack import objects_in_scope
from hyperhooks.wiring.features import Setup
from hyperhooks.wiring.plugins import load_plugins


def _tokenizers_in_scope() -> list[Any]:
    return [item for item in objects_in_scope() if class_attribute(item, "special_tokens_map") is not None]


def hooks(setup: Setup) -> list[Hook]:
    plugins = load_plugins(setup.settings.plugins)
    rules = [
        *(default_rules() if setup.defaults else ()),
        *(item for item in plugins if isinstance(item, Rule)),
    ]
    if rules:
        setup.runtime.shield(examples.install, setup.runtime)
    own_hooks = [item for item in plugins if isinstance(item, Hook)]
    return [*(audit_hooks(rules, _tokenizers_in_scope) if rules else ()), *own_hooks]
