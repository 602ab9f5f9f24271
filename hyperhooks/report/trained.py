"""What a run trains and what is frozen, from its notes `trained` and `modules`. A note can hold anything."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from itertools import accumulate, islice
from typing import Any

from hyperhooks.analysis.progress import spans
from hyperhooks.phrases import first_few

Part = Mapping[str, Any]
"""The "root", "part", "trainable" and "total" of a top-level part, in elements."""

_MOST_FROZEN = 4
_LONG_START = 15
_LAYER_NUMBER = re.compile(r"(?<![^.])\d{1,9}(?![^.])")


def trained_signs(trained: Any, modules: Any) -> list[tuple[str, str]]:
    parts = _named_parts(trained)
    if not parts:
        return []
    learning = [
        f"{name}: {_size(part['trainable'])}"
        + (f" of {_size(part['total'])}" if part["trainable"] < part["total"] else "")
        for name, part in parts
        if part["trainable"]
    ]
    trainable, total = (sum(part[key] for _, part in parts) for key in ("trainable", "total"))
    amount = f"all {_size(total)}" if trainable == total else f"{_size(trainable)} of {_size(total)}"
    signs = [("Trained", f"{amount} parameters" + (f" ({first_few(learning)})" if learning else ""))]
    frozen = frozen_parts(trained, modules)
    return signs + ([("Frozen", _frozen_text(frozen))] if frozen else [])


def _frozen_text(frozen: dict[str, int]) -> str:
    """A long start that all the names share, as under an adapter library's wrappers, is said once."""
    shared = os.path.commonprefix(list(frozen)).rpartition(".")[0]
    start = f"{shared}." if len(frozen) > 1 and len(shared) > _LONG_START else ""
    text = first_few(
        (f"{name.removeprefix(start)}: {_size(size)}" for name, size in frozen.items()), _MOST_FROZEN
    )
    return f"{text} (all in {shared})" if start else text


def frozen_parts(trained: Any, modules: Any) -> dict[str, int]:
    """The outermost modules in which nothing is trained, and their sizes, the largest first."""
    frozen: dict[str, int] = {}
    for name, part in _named_parts(trained):
        if not part["trainable"]:
            frozen[name] = part["total"]
        elif part["trainable"] < part["total"]:
            frozen |= {f"{name}.{path}": size for path, size in _frozen_inside(part, modules).items()}
    for which in (2, 1, 0):  # experts before the layers that hold them
        frozen = _with_layers_joined(frozen, which)
    return dict(sorted(frozen.items(), key=lambda item: -item[1]))


def _named_parts(trained: Any) -> list[tuple[str, Part]]:
    parts = [part for part in trained if _is_part(part)] if isinstance(trained, (list, tuple)) else []
    several_roots = len({str(part.get("root")) for part in parts}) > 1

    def name(part: Part) -> str:
        path = [part.get("root") if several_roots or not part.get("part") else None, part.get("part")]
        return ".".join(str(piece) for piece in path if piece) or "model"

    return [(name(part), part) for part in parts]


def _is_part(part: Any) -> bool:
    counts = [part.get("trainable"), part.get("total")] if isinstance(part, Mapping) else [None]
    return all(isinstance(count, int) and 0 <= count < 2**63 for count in counts) and bool(counts[-1])


def _frozen_inside(part: Part, modules: Any) -> dict[str, int]:
    """Empty if the module tree, which is from the first step, no longer agrees with the part's count."""
    prefix = f"{part.get('part')}." if part.get("part") else ""
    try:
        parameters = [
            (_paths(item["name"].removeprefix(prefix)), math.prod(map(int, item["shape"])), item["trainable"])
            for tree in modules
            if tree["root"] == part["root"]
            for item in tree["parameters"]
            if (item["name"].startswith(prefix) if prefix else "." not in item["name"])
        ]
    except (TypeError, KeyError, AttributeError, ValueError):
        return {}
    learning = {path for paths, _, trainable in parameters if trainable for path in paths}
    frozen: dict[str, int] = {}
    for paths, size, _ in parameters:
        if outermost := next((path for path in paths if path not in learning), None):
            frozen[outermost] = frozen.get(outermost, 0) + size
    return frozen if sum(frozen.values()) == part["total"] - part["trainable"] else {}


def _paths(name: str) -> list[str]:
    return list(accumulate(name.split(".", 32), "{}.{}".format))


def _with_layers_joined(sizes: dict[str, int], which: int) -> dict[str, int]:
    """`h.0.mlp` to `h.5.mlp` become `h.{0-5}.mlp`. `which` picks one of a name's numbers."""
    joined: dict[str, int] = {}
    layers: dict[tuple[str, str], dict[int, int]] = {}
    for name, size in sizes.items():
        if number := next(islice(_LAYER_NUMBER.finditer(name), which, None), None):
            layers.setdefault((name[: number.start()], name[number.end() :]), {})[int(number[0])] = size
        else:
            joined[name] = size
    for (before, after), by_number in layers.items():
        numbers = ",".join(spans(sorted(by_number)))
        joined[before + (f"{{{numbers}}}" if len(by_number) > 1 else numbers) + after] = sum(
            by_number.values()
        )
    return joined


def _size(count: int) -> str:
    for unit, suffix in ((10**12, "T"), (10**9, "B"), (10**6, "M")):
        if count >= unit:
            return f"{count / unit:.1f}{suffix}"
    return f"{count:,}"
