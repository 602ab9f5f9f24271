"""What differs in how two runs were set up. Notes may come from a stranger, so nothing in them is trusted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hyperhooks.analysis.compare.gaps import Gaps
from hyperhooks.analysis.compare.names import NameMatcher
from hyperhooks.analysis.compare.result import Entry, SetupDifference
from hyperhooks.analysis.compare.tolerance import FLOORS
from hyperhooks.records import RECOMPUTED_NOTE
from hyperhooks.store import Run

_TOPICS = {"versions": "versions", "torch": "torch", "optimizers": "optimizer"}
_LAUNCH = ("world_size", "trainer", "first_step")
_UNSEEDED = 2**32
"""A script that sets no seed gets a random one of 64 bits, which says nothing."""


def least_floor(run: Run) -> float:
    """TF32 rounds as float16 does, while every tensor still says float32.

    A compiled graph's rounding does not grow from row to row, but shows all at once in its real results.
    """
    tf32 = _mapping(_mapping(run.note("setup")).get("torch")).get("tf32")
    rounding = _mapping(run.note(RECOMPUTED_NOTE)).get("rounding")
    return max(FLOORS["float16"] if tf32 else 0.0, 2 * rounding if type(rounding) is float else 0.0)


def differences(a: Run, b: Run, names: NameMatcher) -> list[SetupDifference]:
    found = [*_of_launches(_mapping(a.note("setup")), _mapping(b.note("setup")))]
    for tree_a, tree_b in _paired_trees(_records(a.note("modules")), _records(b.note("modules"))):
        found += _changed("model config", tree_a.get("config"), tree_b.get("config"), common_only=True)
        if "wrappers" in tree_a and "wrappers" in tree_b:
            wrapping = [{key: tree.get(key) for key in ("wrappers", "compiled")} for tree in (tree_a, tree_b)]
            found += _changed("model", wrapping[0], wrapping[1])
        found += _of_members(tree_a, tree_b, names)
    alarms = [
        {
            (f.code, f.owner_fqn or "")
            for f in run.findings
            if f.is_alarm and "bench_path" not in f.related_config
        }
        for run in (a, b)
    ]
    for code, owner in sorted(alarms[0] ^ alarms[1], key=str):
        seen = ("reported" if (code, owner) in side else None for side in alarms)
        found.append(SetupDifference("finding", f"{code} {owner}".strip(), *seen))
    return found


def _of_launches(a: Mapping[str, Any], b: Mapping[str, Any]) -> Iterator[SetupDifference]:
    if not (a and b):
        return
    launches = [{name: setup[name] for name in _LAUNCH if name in setup} for setup in (a, b)]
    yield from _changed("launch", launches[0], launches[1], common_only=True)
    for key, topic in _TOPICS.items():
        if bool(a.get(key)) != bool(b.get(key)):
            yield SetupDifference(topic, "recorded", bool(a.get(key)), bool(b.get(key)))
        for change in _changed(topic, a.get(key), b.get(key), common_only=True):
            seeds = [seed for seed in change[2:] if change.name == "seed" and type(seed) is int]
            yield change._replace(a="not set", b="not set") if seeds and min(seeds) >= _UNSEEDED else change


def _paired_trees(a: list[Any], b: list[Any]) -> list[tuple[Any, Any]]:
    shared = {str(tree.get("root")) for tree in a} & {str(tree.get("root")) for tree in b}

    def place(tree: Any) -> tuple[bool, str]:
        root = str(tree.get("root"))
        return (False, root) if root in shared else (True, "")

    return list(zip(sorted(a, key=place), sorted(b, key=place), strict=False))


def _of_members(tree_a: Any, tree_b: Any, names: NameMatcher) -> Iterator[SetupDifference]:
    for key, topic, fields in (
        ("modules", "module", ("class",)),
        ("parameters", "parameter", ("dtype", "trainable")),
    ):
        in_b = {str(member.get("name")): member for member in _records(tree_b.get(key))}
        for member in _records(tree_a.get(key)):
            name = str(member.get("name"))
            partner = names.partner(name, in_b)
            if partner is None:
                continue
            sides = [
                {**{field: side.get(field) for field in fields if name}, **_mapping(side.get("settings"))}
                for side in (member, in_b[partner])
            ]
            for change in _changed(topic, sides[0], sides[1], common_only=True):
                if (
                    change.name == "class"
                    and len({str(kind).removeprefix("FSDP") for kind in change[2:]}) == 1
                ):
                    continue
                yield change._replace(name=f"{name}.{change.name}".lstrip("."))


def of_first_step(gaps: Gaps, entries: list[Entry]) -> Iterator[SetupDifference]:
    """The weights and the batch at the first step that both runs have."""
    for topic, rows in (
        ("initial weights", gaps.catalog.of_kind(gaps.pairs.a, "param")),
        ("batch", gaps.is_data),
    ):
        differing = [
            entries[row] for row in np.flatnonzero(rows) if entries[row].status in ("first", "follows")
        ]
        if differing:
            name = differing[0].name if topic != "batch" else differing[0].label
            more = f" and {len(differing) - 1:,} more of {rows.sum():,}" if differing[1:] else ""
            yield SetupDifference(topic, name + more, None, None)


def _changed(topic: str, a: Any, b: Any, common_only: bool = False) -> list[SetupDifference]:
    left, right = dict(_leaves(a)), dict(_leaves(b))
    keys = [key for key in {**left, **right} if not common_only or (key in left and key in right)]
    return [
        SetupDifference(topic, key, left.get(key), right.get(key))
        for key in keys
        if key and left.get(key) != right.get(key)
    ]


def _leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}".lstrip("."))
    elif _records(value):
        for index, item in enumerate(value):  # the first optimizer or group needs no number
            yield from _leaves(item, f"{path}.{index}" if index else path.removesuffix("groups").rstrip("."))
    else:
        yield path, value


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _records(value: Any) -> list[Any]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list) else []
