"""Makes the docs' pages of findings from the rules, for `docs/reference/generate.py` and `explain`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable
from importlib import import_module

from hyperhooks.rules import FAMILIES, Rule, rules_of

MARK = "<!-- Made from the rules' docstrings by `python docs/reference/generate.py`. -->"


def sections_of(rules: Iterable[Rule]) -> dict[str, str]:
    """By code. Several rules may give one."""
    texts: dict[str, list[str]] = {}
    for rule in rules:
        texts.setdefault(rule.code, []).append(rule.explanation)
    return {code: "\n\n".join(own) for code, own in sorted(texts.items())}


def pages() -> dict[str, str]:
    found = {}
    for family in FAMILIES:
        lead = inspect.getdoc(import_module(f"hyperhooks.rules.{family}"))
        body = "".join(f"\n## {code}\n\n{text}\n" for code, text in sections_of(rules_of(family)).items())
        found[f"{family}.md"] = f"{MARK}\n# {lead}\n{body}"
    return found
