"""Tables, and how names and numbers read in them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hyperhooks.analysis.tensors import Catalog
from hyperhooks.findings import printable

_KINDS = {"grad": "gradient", "grad_output": "output gradient", "param": "weight"}


class Cell(NamedTuple):
    text: str
    style: str = ""
    """Classes of page.css."""
    bar: tuple[float, float] | None = None
    """Where a bar begins and ends, from 0 to 1."""


@dataclass
class Table:
    header: Sequence[str] = ()
    rows: list[Sequence[Cell]] = field(default_factory=list)
    note: str = ""
    """Stands under the table, or in its place if there are no rows."""
    numeric: Sequence[str] = ()
    """The columns that are aligned to the right."""


def short(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def name(text: str) -> Cell:
    return Cell(short(text), "name")


def number(value: float | None) -> Cell:
    return Cell("–" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}")


def share(value: float | None, style: str = "") -> Cell:
    if not value:
        return Cell("–" if value is None else "0%")
    return Cell(f"{100 * value:.3g}%" if value >= 1e-4 else "<0.01%", style)


def shape(sizes: Sequence[int]) -> str:
    return short(" × ".join(map(str, sizes))) or "scalar"


def plain(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    return short(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 400)


def more(count: int, shown: int, noun: str) -> str:
    return f" The first {shown:,} of {count:,} {noun} are listed." if count > shown else ""


class Labels:
    """Names for a run's tensors, with the model's name only where there are several."""

    def __init__(self, catalog: Catalog) -> None:
        self._tensors = catalog.tensors
        self._several = len({tensor.root for tensor in catalog.tensors}) > 1

    def bare(self, index: int) -> str:
        tensor = self._tensors[index]
        path = [tensor.root if self._several or not tensor.name else "", tensor.name]
        slot = f" [{tensor.slot}]" if tensor.slot else ""
        return printable(short((".".join(filter(None, path)) or "model") + slot))

    def full(self, index: int) -> str:
        kind = self._tensors[index].kind
        return f"{self.bare(index)} ({printable(short(_KINDS.get(kind, kind)))})"
