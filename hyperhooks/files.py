"""Reads the files that users type, as they save them, and says what is wrong with them."""

from __future__ import annotations

import difflib
import json
import os
import re
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from hyperhooks.commas import refuse_grouped_numbers_in_lists

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000

_TOO_MANY = f"it holds, or its aliases expand to, more than the limit of {MAX_VALUES:,} values."
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*[\w"'-]+[ \t]*){8,}""")
_TAG = "tag:yaml.org,2002:"
# YAML 1.1 takes 1e-3 for text, 010 for eight, 1:30 for ninety and a folder named 2024-05-01 for a date.
_EXPONENT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+")
_TEXT = re.compile(r"[-+]?(0[0-9_]+|[0-9][0-9_]*:[0-9:._]+)|[0-9]{4}-[0-9].*")
# What text that was typed or pasted often has, where a parser's own message does not tell.
_SLIPS = {
    r"(?m)^```": "Remove the ``` lines.",
    "\N{NO-BREAK SPACE}": "Replace the no-break spaces, which come with pasted text, by plain ones.",
}
_YAML_SLIPS = _SLIPS | {
    r"(?m)^ *\t": "Indent with spaces, not tabs.",
    r"[\s\[,]\*\w*[.*?/]": "Put quotes around a glob that starts with *.",
}
_JSON_SLIPS = _SLIPS | {
    r",\s*[\]}]": "JSON allows no comma after the last item.",
    r"(?m)(^|[ ,])(//|/\*|#)": "JSON allows no comments.",
}


class InputError(ValueError):
    """Bad input. The message names the file, the place and the cause; commands print it and exit with 2."""


def nearest(word: str, known: Iterable[str], count: int = 1) -> list[str]:
    by_lower = {name.lower(): name for name in known}
    return [by_lower[match] for match in difflib.get_close_matches(word.lower(), by_lower, count, 0.6)]


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that leads from a misspelt `word` to the right one."""
    known = list(known)
    matches = nearest(word, known)
    return f"Did you mean '{matches[0]}'?" if matches else f"Choose from: {', '.join(known)}."


def read_text(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> str:
    """The file's text, with every kind of line end as a newline."""
    try:
        with open(path, "rb") as file:
            raw = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from None
    if len(raw) > max_bytes:
        raise InputError(f"{path}: the file is over the limit of {max_bytes:,} bytes.")
    try:
        text = raw.decode(json.detect_encoding(raw))  # UTF-8, or UTF-16 or UTF-32 as Windows saves them
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_document(path: str | os.PathLike[str], max_bytes: int = MAX_BYTES) -> Any:
    """The data in a JSON or TOML file, told by its ending, or else in a YAML file."""
    text = read_text(path, max_bytes)
    parse = {".json": _parse_json, ".toml": _parse_toml}.get(Path(path).suffix.lower(), _parse_yaml)
    try:
        refuse_grouped_numbers_in_lists(text)
        data = parse(text)
        _check_size(data)
    except RecursionError:
        raise InputError(f"{path}: the nesting is deeper than the limit of {MAX_DEPTH}.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return data


def _hints(text: str, slips: dict[str, str]) -> str:
    return "".join(f" {advice}" for pattern, advice in slips.items() if re.search(pattern, text))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data and not key.startswith("_comment"):  # JSON's stand-in for comments
            raise ValueError(f"the key '{key}' stands twice.")
        data[key] = value
    return data


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise ValueError(f"{place}: not valid JSON: {error.msg}.{_hints(text, _JSON_SLIPS)}") from None


def _parse_toml(text: str) -> Any:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    # tomllib is slow, and its time grows with the square of a dotted key's length. So refuse beforehand.
    if text.count(",") + text.count("\n") > MAX_VALUES:
        raise ValueError(_TOO_MANY)
    if any(key[0].count(".") >= MAX_DEPTH for key in _LONG_DOTTED_KEY.finditer(text)):
        raise RecursionError
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"not valid TOML: {error}.{_hints(text, _SLIPS)}") from None


@cache
def _yaml_loader() -> Any:
    """PyYAML's safe loader, without the surprises of YAML 1.1."""
    import yaml

    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    class Loader(base):
        def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
            if kind is yaml.ScalarNode and implicit[0]:
                if _EXPONENT.fullmatch(value):
                    return f"{_TAG}float"
                if _TEXT.fullmatch(value):
                    return f"{_TAG}str"
            return super().resolve(kind, value, implicit)

    return Loader


def _parse_yaml(text: str) -> Any:
    import yaml

    try:
        _check_yaml_events(yaml.parse(text, _yaml_loader()))
        loader = _yaml_loader()(text)
        node = loader.get_single_node()
        _check_size(node, _yaml_children)  # before building it: merge keys expand their aliases
        return None if node is None else loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise ValueError(f"{place}not valid YAML: {cause}.{_hints(text, _YAML_SLIPS)}") from None
    except (yaml.YAMLError, LookupError, AttributeError, TypeError) as error:  # also a tag on a bad value
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}.") from None


def _check_yaml_events(events: Iterable[Any]) -> None:
    """Refuse early, since the C parser recurses without a bound when it builds the tree."""
    import yaml

    depth = 0
    for count, event in enumerate(events):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise RecursionError
        if count > MAX_VALUES:
            raise ValueError(_TOO_MANY)


def _yaml_children(node: Any) -> list[Any]:
    """The nodes below `node`. On the way, its keys are checked, and kept as they were typed."""
    if node is None or node.id == "scalar":
        return []
    if node.id == "sequence":
        return node.value
    seen = set()
    for key, value in node.value:
        line = key.start_mark.line + 1
        if node.flow_style and value.value == "" and re.fullmatch("[0-9]{3}", str(key.value)):
            raise ValueError(
                f"line {line}: inside braces a comma ends the value. Leave out thousands separators."
            )
        if key.id != "scalar":
            raise ValueError(f"line {line}: a key must be plain text.")
        if key.value in seen and key.value != "<<" and not key.value.startswith("_comment"):
            raise ValueError(f"line {line}: the key '{key.value}' stands twice.")
        seen.add(key.value)
        if key.tag != f"{_TAG}merge":  # `no` is Norwegian, and `1.10` a module
            key.tag = f"{_TAG}str"
    return [value for _, value in node.value]


def _members(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _check_size(data: Any, children: Any = _members) -> None:
    level, count = [data], 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            below.extend(children(value))
            if count + len(below) > MAX_VALUES:
                raise ValueError(_TOO_MANY)
        if not below:
            return
        level, count = below, count + len(below)
    raise RecursionError
