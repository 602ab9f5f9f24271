"""Checks a LoRA adapter against its config, and against its base model where that is on disk."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from hyperhooks.bundle import codes
from hyperhooks.bundle.result import Unchecked, some
from hyperhooks.bundle.weights import Shapes
from hyperhooks.findings import Finding, Severity

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.\w+)*")
_LAYER = re.compile(r"\.(\d+)\.")


def find_base(config: dict[str, Any]) -> Path | None:
    """The base model's directory: the path in the config, or its snapshot in the hub's cache."""
    name = config.get("base_model_name_or_path")
    if not isinstance(name, str) or not name:
        return None
    if os.path.isfile(os.path.join(name, "config.json")):
        return Path(name)
    revision = str(config.get("revision") or "main")
    if not re.fullmatch(r"[\w-][\w.-]{0,95}(/[\w.-]{1,96})? \w[\w.-]{0,95}", f"{name} {revision}"):
        return None
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    cache = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub")).expanduser()
    repository = cache / f"models--{name.replace('/', '--')}"
    if (reference := repository / "refs" / revision).is_file():
        revision = reference.read_text().strip()
    snapshot = repository / "snapshots" / revision
    return snapshot if (snapshot / "config.json").is_file() else None


def _factors(shapes: Shapes) -> dict[str, Shapes]:
    """The shapes of A and B for each adapted module."""
    modules: dict[str, Shapes] = {}
    for name, shape in shapes.items():
        if len(shape) >= 2 and (match := _FACTOR.fullmatch(name)):
            modules.setdefault(match[1], {})[match[3]] = shape
    return modules


def _mismatch(message: str, modules: list[str], *keys: str) -> Finding:
    fix = "use the adapter_config.json and the base model that the adapter was trained with."
    owner = modules[0] if modules else None
    return codes.ADAPTER_MISMATCH.finding(
        message, owner_fqn=owner, facts={"modules": modules[:20]}, remediation=fix, related_config=keys
    )


def _lora_factors(config: dict[str, Any], shapes: Shapes) -> dict[str, Shapes]:
    if not shapes:
        raise Unchecked("the adapter's weights were not read")
    if str(config.get("peft_type")).upper() != "LORA" or config.get("target_parameters"):
        raise Unchecked("only LoRA on whole modules is checked")
    return _factors(shapes)


def check_adapter(config: dict[str, Any], shapes: Shapes) -> Iterator[Finding]:
    modules = _lora_factors(config, shapes)
    if not modules:
        yield _mismatch("The adapter's weights hold no lora_A or lora_B.", [])
    if halves := [name for name, factors in modules.items() if len(factors) < 2]:
        yield _mismatch(f"lora_A or lora_B is missing for {some(halves)}.", halves)
    pattern = config.get("rank_pattern")
    # Patterns are a stranger's regular expressions, so they are never run: any rank that they name will do.
    ranks = [config.get("r", 8), *(pattern.values() if isinstance(pattern, dict) else ())]
    whole = {name: (pair["A"][0], pair["B"][1]) for name, pair in modules.items() if len(pair) == 2}
    if odd := [
        name for name, (a, b) in whole.items() if a not in ranks or (a != b and len(modules[name]["A"]) == 2)
    ]:
        found = " and ".join(map(str, dict.fromkeys(whole[odd[0]])))
        yield _mismatch(
            f"The config's r is {ranks[0]!s:.40}, but the rank is {found} in {some(odd)}.", odd, "r"
        )
    targets = config.get("target_modules")
    if isinstance(targets, list) and targets:
        endings = tuple(f".{target}" for target in targets)
        if stray := [name for name in modules if not f".{name}".endswith(endings)]:
            yield _mismatch(
                f"target_modules leaves out {some(stray)}, which the weights adapt.", stray, "target_modules"
            )


def check_against_base(config: dict[str, Any], shapes: Shapes, base: Shapes) -> Iterator[Finding]:
    modules = {name: pair for name, pair in _lora_factors(config, shapes).items() if len(pair) == 2}
    if not base:
        raise Unchecked("the base model's weights are not on this disk, or not sound; give --base-model")
    # The model's class may put another prefix before these names than the checkpoint has.
    weights = defaultdict(list)
    for name, shape in base.items():
        weights[_from_layer(name)].append(shape)
    layers = [name for name in modules if _LAYER.search(name)]  # heads may be tied, resized or new
    if not layers:
        raise Unchecked("the adapter changes no numbered layer")
    misfits, absent = {}, []
    for name in layers:
        rows, columns = modules[name]["B"][0], modules[name]["A"][1]
        found = weights.get(_from_layer(f"{name}.weight"))
        if not found:
            absent.append(name)
        elif not any(
            sorted(shape) == sorted((rows, columns)) or len(shape) != 2 or 1 in shape for shape in found
        ):
            misfits[name] = f"{name} ({rows} × {columns} against {found[0][0]} × {found[0][1]})"
    if misfits:
        yield _mismatch(
            f"The adapter does not fit the base model at {some(misfits.values())}.", list(misfits)
        )
    elif absent:
        # transformers renames some tensors as it loads them, so this alone proves nothing.
        finding = _mismatch(f"The base model's checkpoint has no {some(absent)}.", absent)
        yield replace(finding, severity=Severity.WARNING)


def _from_layer(name: str) -> str:
    return name[match.start() :] if (match := _LAYER.search(name)) else name
