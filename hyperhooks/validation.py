"""Checks typed data against a pydantic model, and says which key is wrong and what may have been meant."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from enum import Enum
from fractions import Fraction
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ValidationError

from hyperhooks.commas import split_items, without_separators
from hyperhooks.files import InputError, suggestion

Model = TypeVar("Model", bound=BaseModel)

_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument", "invalid_key")
_EXPECTED = {
    "model_type": "expected keys and values",
    "dict_type": "expected keys and values",
    "dataclass_type": "expected keys and values",
    "path_type": "expected a path",
    "string_type": "expected text, which may need quotes",
}


def validate(model: type[Model], data: Any, source: str | os.PathLike[str]) -> Model:
    """`data` as a pydantic `model`, or an `InputError` that names `source`, the key and the likely meaning.

    The model's keys and fixed choices may come in any letter case. The user's own names stay as they are.
    """
    try:
        return model.model_validate(_as_meant({} if data is None else data, model))
    except ValidationError as error:
        raise InputError(f"{source}: {_explained(error, model)}") from None
    except ValueError as error:
        raise InputError(f"{source}: {error}") from None


def _explained(error: ValidationError, model: type[BaseModel]) -> str:
    # A misspelt key also makes the right one missing; the misspelling is the cause.
    problem = min(error.errors(), key=lambda item: item["type"] not in _UNKNOWN_KEY)
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] in _UNKNOWN_KEY:
        known = _keys_at(model, problem["loc"][:-1])
        return f"unknown key '{key}'. {suggestion(str(problem['loc'][-1]), known)}"
    if problem["type"] == "missing":
        return f"the key '{key}' is missing."
    if problem["type"] == "value_error":
        cause = problem["msg"].removeprefix("Value error, ")
    else:
        expected = _EXPECTED.get(problem["type"], problem["msg"])
        cause = f"{expected[0].lower()}{expected[1:]}, but found {problem['input']!r:.80}."
    return f"{key}: {cause}" if key else cause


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


def _as_meant(value: Any, annotation: Any) -> Any:
    """`value` as `annotation` spells it: in its letter case, with typed lists split and numbers plain."""
    kinds = _alternatives(annotation)
    items = [get_args(kind)[0] for kind in kinds if get_origin(kind) is list]
    if type(value) is int and any(kind in (str, Path) for kind in kinds + items):
        value = str(value)  # the modules of a Sequential have numbers for names
    if isinstance(value, str) and str not in kinds:
        if not items:
            if _holds_numbers(annotation):
                value = _plain_number(value, is_count=int in kinds and float not in kinds)
            return _spelling(value, [name for kind in kinds for name in _choices(kind)])
        value = split_items(value, are_sizes=_holds_numbers(items[0]))
    if isinstance(value, list) and items:
        return [_as_meant(item, items[0]) for item in value]
    if isinstance(value, dict):
        for kind in kinds + items:  # one entry may stand in place of a list of them
            if fields := _fields(kind):
                return _entries_as_meant(value, fields, fields)
            if get_origin(kind) in (dict, Mapping):
                keys, values = get_args(kind)
                return _entries_as_meant(value, _choices(keys), dict.fromkeys(value, values))
    return value


def _entries_as_meant(data: dict[Any, Any], known: Iterable[Any], types: dict[Any, Any]) -> dict[Any, Any]:
    result = {}
    for given, value in data.items():
        key = _spelling(given, known)
        if key in result:
            raise ValueError(f"the key '{key}' stands twice, in different letter cases.")
        result[key] = _as_meant(value, types.get(key, types.get(given)))
    return result


def _spelling(word: Any, known: Iterable[Any]) -> Any:
    if not isinstance(word, str) or word in known:
        return word
    return next((name for name in known if str(name).lower() == word.strip().lower()), word)


def _plain_number(text: str, is_count: bool) -> str:
    plain = without_separators(text)
    if not is_count and text.count(",") == 1 and plain != text and not text.endswith(",000"):
        raise ValueError(f"'{text}' could be {plain} or {text.replace(',', '.')}. Write one of those.")
    return plain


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


def _holds_numbers(annotation: Any) -> bool:
    return any(kind in (int, float, Fraction) for kind in _alternatives(annotation))


def _choices(kind: Any) -> list[Any]:
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    is_enum = isinstance(kind, type) and not get_origin(kind) and issubclass(kind, Enum)
    return [member.value for member in kind] if is_enum else []
