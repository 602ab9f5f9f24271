"""Reads the files that users type, as they save them, and says what is wrong with them."""

from __future__ import annotations

import difflib
import json
import os
import re
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from hyperhooks import typed

if TYPE_CHECKING:
    from pydantic import BaseModel

    Model = TypeVar("Model", bound=BaseModel)

MAX_BYTES = 16 * 2**20
MAX_DEPTH = 64
MAX_VALUES = 1_000_000

_TOO_MANY = f"it holds, or its aliases expand to, more than the limit of {MAX_VALUES:,} values."
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument", "invalid_key")
_LONG_DOTTED_KEY = re.compile(r"""(?:\.[ \t]*[\w"'-]+[ \t]*){8,}""")
_TAG = "tag:yaml.org,2002:"
# YAML 1.1 takes 1e-3 for text, 010 for eight and 1:30 for ninety.
_EXPONENT = re.compile(r"[-+]?([0-9][0-9_]*(\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+")
_NOT_DECIMAL = re.compile(r"[-+]?(0[0-9_]+|[0-9][0-9_]*:[0-9:._]+)")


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
        typed.refuse_grouped_numbers_in_lists(text)
        data = parse(text)
        _check_size(data)
    except RecursionError:
        raise InputError(f"{path}: the nesting is deeper than the limit of {MAX_DEPTH}.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return data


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
        raise ValueError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}.") from None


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
        raise ValueError(f"not valid TOML: {error}.") from None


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
                if _NOT_DECIMAL.fullmatch(value):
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
        hint = " Indent with spaces, not tabs." if re.search(r"(?m)^ *\t", text) else ""
        raise ValueError(f"{place}not valid YAML: {error.problem}.{hint}") from None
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
        if key.tag in (f"{_TAG}bool", f"{_TAG}timestamp"):  # `no` is Norwegian, and `2024-05-01` a name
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


def validate(model: type[Model], data: Any, source: str | os.PathLike[str]) -> Model:
    """`data` as a pydantic `model`, or an `InputError` that names `source`, the key and the likely meaning.

    The model's keys and fixed choices may come in any letter case. The user's own names stay as they are.
    """
    from pydantic import ValidationError

    try:
        return model.model_validate(_respelt({} if data is None else data, model, source))
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        problem = min(error.errors(), key=lambda item: item["type"] not in _UNKNOWN_KEY)
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] in _UNKNOWN_KEY:
        known = _keys_at(model, problem["loc"][:-1])
        raise InputError(f"{source}: unknown key '{key}'. {suggestion(str(problem['loc'][-1]), known)}")
    if problem["type"] == "missing":
        raise InputError(f"{source}: the key '{key}' is missing.")
    if problem["type"] == "value_error":
        cause = problem["msg"].removeprefix("Value error, ")
    else:
        wants_keys = problem["type"] in ("model_type", "dict_type", "dataclass_type")
        expected = "expected keys and values" if wants_keys else problem["msg"]
        cause = f"{expected[0].lower()}{expected[1:]}, but found {problem['input']!r:.80}."
    raise InputError(f"{source}: {key}: {cause}" if key else f"{source}: {cause}")


def _alternatives(annotation: Any) -> list[Any]:
    """The plain types that `annotation` allows."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _alternatives(arguments[0])
    if origin in (Union, UnionType):
        return [plain for argument in arguments for plain in _alternatives(argument)]
    return [annotation]


def _fields(kind: Any) -> dict[str, Any]:
    """The keys of a model or dataclass, with their types."""
    if hasattr(kind, "model_fields"):
        return {field.alias or name: field.annotation for name, field in kind.model_fields.items()}
    return get_type_hints(kind) if hasattr(kind, "__dataclass_fields__") else {}


def _spelling(word: Any, known: Iterable[Any]) -> Any:
    if not isinstance(word, str) or word in known:
        return word
    return next((name for name in known if str(name).lower() == word.strip().lower()), word)


def _respelt(value: Any, annotation: Any, source: object) -> Any:
    """`value` with the keys and choices that `annotation` knows in their own letter case."""
    if not isinstance(value, (str, dict, list)):
        return value
    kinds = _alternatives(annotation)
    if isinstance(value, str) and str not in kinds:
        if not any(get_origin(kind) in (list, tuple) for kind in kinds):
            if _holds_numbers(annotation):
                value = _number(value, int in kinds and float not in kinds, source)
            return _spelling(value, [name for kind in kinds for name in _choices(kind)])
        try:
            are_sizes = any(_holds_numbers(item) for kind in kinds for item in get_args(kind))
            value = typed.items_of(value, are_sizes)
        except ValueError as error:
            raise InputError(f"{source}: {error}") from None
    for kind in kinds:
        arguments = get_args(kind)
        if isinstance(value, dict) and (fields := _fields(kind)):
            return _respelt_keys(value, fields, fields, source)
        if isinstance(value, dict) and get_origin(kind) in (dict, Mapping):
            return _respelt_keys(value, _choices(arguments[0]), dict.fromkeys(value, arguments[1]), source)
        if isinstance(value, list) and (len(arguments) == 1 or ... in arguments):
            return [_respelt(item, arguments[0], source) for item in value]
    return value


def _holds_numbers(annotation: Any) -> bool:
    return any(kind in (int, float, Fraction) for kind in _alternatives(annotation))


def _number(text: str, is_count: bool, source: object) -> str:
    plain = typed.without_separators(text)
    if not is_count and text.count(",") == 1 and plain != text and not text.endswith(",000"):
        raise InputError(
            f"{source}: '{text}' could be {plain} or {text.replace(',', '.')}. Write one of those."
        )
    return plain


def _respelt_keys(data: dict[Any, Any], known: Iterable[Any], types: dict[Any, Any], source: object) -> Any:
    result = {}
    for given, value in data.items():
        key = _spelling(given, known)
        if key in result:
            raise InputError(f"{source}: the key '{key}' stands twice, in different letter cases.")
        result[key] = _respelt(value, types.get(key, types.get(given)), source)
    return result


def _choices(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    is_enum = isinstance(kind, type) and not get_origin(kind) and issubclass(kind, Enum)
    return [member.value for member in kind] if is_enum else []


def _keys_at(model: Any, path: tuple[int | str, ...]) -> list[str]:
    fields = _fields(model)
    for part in path:
        candidates = [fields[part]] if part in fields else []
        for candidate in candidates:
            if _fields(candidate):
                fields = _fields(candidate)
                break
            candidates.extend(get_args(candidate))
    return list(fields)
