"""How the planner's files spell numbers, switches and keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from hyperhooks.files import InputError


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, but found {str(value).lower()}.")
    return value


def _whole_number(value: Any) -> Any:
    if isinstance(value, float) and not value.is_integer():
        raise ValueError(f"expected a whole number, but found {value}.")
    return _number(value)


Amount = Annotated[float, Field(ge=0, le=1e15, allow_inf_nan=False), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole_number)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_whole_number)]


def folded_keys(data: Any, place: str) -> Any:
    """A mapping with its keys in lower case and without spaces around them. Anything else, as it is."""
    if not isinstance(data, Mapping):
        return data
    folded: dict[str, Any] = {}
    for key, value in data.items():
        name = str(key).strip().lower()
        if name in folded:
            raise InputError(f"{place}: the key '{name}' stands twice.")
        folded[name] = value
    return folded
