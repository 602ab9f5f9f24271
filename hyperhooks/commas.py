"""Numbers and lists as people type them, in which a comma may part items or group thousands."""

from __future__ import annotations

import re
from itertools import pairwise

_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+")
_TIGHT_NUMBERS = re.compile(r"(?<![\w.])[0-9]+(,[0-9]+)+(?![\w.])")
_NUMBER_LIST = re.compile(r"\[([\d\s,.]+)\]|#.*")
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,])+")
_THOUSANDS_WITH_A_ZERO = re.compile(r"(?<![\d.])[1-9]\d{0,2},0\d\d\b")


def _ambiguous(text: str) -> ValueError:
    return ValueError(
        f"'{text}' could be one number with thousands separators, or several. Write a large number without "
        "commas, and put a space after each comma between numbers."
    )


def without_separators(text: str) -> str:
    """Where only one number can stand: `12,500` is 12500."""
    return text.replace(",", "") if _GROUPED.fullmatch(text.strip()) else text


def _join_thousands(match: re.Match[str]) -> str:
    """No number of its own is written `000`, so that belongs to the one before."""
    numbers: list[str] = []
    groups = match[0].split(",")
    for place, group in enumerate(groups):
        if place and len(group) == 3 and group[0] == "0" and _GROUPED.fullmatch(f"{numbers[-1]},{group}"):
            numbers[-1] += f",{group}"
        else:
            numbers.append(group)
    for left, right in pairwise(numbers):
        if "," in left + right and _GROUPED.fullmatch(f"{left},{right}"):
            raise _ambiguous(match[0])
    return ",".join(number.replace(",", "") for number in numbers)


def _has_grouped_items(text: str) -> bool:
    """As in `12,500, 3,250`, where only some commas have a space."""
    items = re.split(r",\s+", text.strip().rstrip(","))
    grouped = [item for item in items if "," in item]
    return bool(items[1:] and grouped) and all(map(_GROUPED.fullmatch, grouped))


def split_items(text: str, are_sizes: bool = False) -> list[str]:
    """`a, b` is two items, and `1,000` is one. A glob's `[a,b]` stays whole.

    `10,100` is two steps or ranks, since lists of those are written so. As sizes it could be either.
    """
    joined = _TIGHT_NUMBERS.sub(_join_thousands, text)
    if _has_grouped_items(joined) or (are_sizes and _GROUPED.fullmatch(joined.strip())):
        raise _ambiguous(text.strip())
    return [item.strip() for item in _ITEM.findall(joined) if item.strip()]


def refuse_grouped_numbers_in_lists(document: str) -> None:
    """Every parser reads `[12,500, 3,250]` as four numbers."""
    for match in _NUMBER_LIST.finditer(document):
        inside = match[1] or ""
        if _has_grouped_items(inside) or _THOUSANDS_WITH_A_ZERO.search(inside):
            line = document.count("\n", 0, match.start()) + 1
            raise ValueError(f"line {line}: {_ambiguous(' '.join(match[0].split())[:80])}")
