"""Reads a DeePMD-kit input file as a mixture, by the rules of its PyTorch backend."""

from __future__ import annotations

import math
import re
from fractions import Fraction
from pathlib import Path
from tokenize import TokenError
from typing import Annotated, Any, NamedTuple

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from hyperhooks.files import InputError, read_text, suggestion
from hyperhooks.plan.mixture.spec import NonNegative, Number, Positive, Whole, as_list
from hyperhooks.validation import validate

SINGLE_TASK = "Default"
_BLOCK = re.compile(r"\s*(-?\d{1,9})\s*:\s*(-?\d{1,9})\s*:\s*((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?)\s*")


def _spelt(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class _Data(BaseModel):
    systems: Annotated[list[str], BeforeValidator(as_list)]
    rglob_patterns: list[str] | None = None
    batch_size: Any = "auto"
    auto_prob: str = _spelt("auto_prob", "auto_prob_style", default="prob_sys_size")
    sys_probs: list[Number] | None = _spelt("sys_probs", "sys_weights")


class _Task(BaseModel):
    training_data: _Data


class _Training(BaseModel, protected_namespaces=()):
    training_data: _Data | None = None
    data_dict: dict[str, _Task] = {}
    model_prob: dict[str, NonNegative] | None = None
    num_epoch_dict: dict[str, Positive] | None = None
    numb_steps: Whole | None = _spelt("numb_steps", "stop_batch", "num_step", "num_steps", "numb_step")
    numb_epoch: Positive | None = _spelt("numb_epoch", "num_epochs", "num_epoch", "numb_epochs")


class _Input(BaseModel):
    training: _Training


class _System(NamedTuple):
    name: str
    atoms: int
    frames: int


def is_input(data: Any) -> bool:
    keys = {str(key).lower() for key in data} if isinstance(data, dict) else set()
    return "training" in keys and "tasks" not in keys


def as_mixture(data: Any, folder: Path, source: str) -> dict[str, Any]:
    """The data of a mixture file that says the same as the input file in `folder`."""
    training = validate(_Input, _without_comments(data), source).training
    sections = {name: task.training_data for name, task in training.data_dict.items()}
    if not sections and training.training_data:
        sections = {SINGLE_TASK: training.training_data}
    if not sections:
        raise InputError(f"{source}: training has neither 'training_data' nor 'data_dict'.")
    shares = _shares(training, list(sections), source)
    tasks = {}
    for name, section in sections.items():
        try:
            tasks[name] = _task(section, folder) | shares.get(name, {})
        except ValueError as error:
            place = f"data_dict.{name}." if training.data_dict else ""
            raise InputError(f"{source}: training.{place}training_data.{error}") from None
    return {"tasks": tasks, "steps": training.numb_steps, "weight_by": "sources"}


def _without_comments(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    return {key: _without_comments(value) for key, value in data.items() if not str(key).startswith("_")}


def _shares(training: _Training, tasks: list[str], source: str) -> dict[str, dict[str, Fraction]]:
    """Each task's weight or epochs."""
    for pair in (
        ("num_epoch_dict", "model_prob"),
        ("num_epoch_dict", "numb_steps"),
        ("numb_epoch", "numb_steps"),
        ("numb_epoch", "data_dict"),
    ):
        if all(getattr(training, key) for key in pair):
            raise InputError(f"{source}: training: '{pair[0]}' does not go with '{pair[1]}'.")
    if training.numb_epoch:
        return {SINGLE_TASK: {"epochs": training.numb_epoch}}
    key, ours = ("num_epoch_dict", "epochs") if training.num_epoch_dict else ("model_prob", "weight")
    given = getattr(training, key) or {}
    if given and (missing := [name for name in tasks if name not in given]):
        unknown = [name for name in given if name not in tasks]
        hint = f" '{unknown[0]}' is no task. {suggestion(unknown[0], missing)}" if unknown else ""
        raise InputError(f"{source}: training.{key} must name every task, but lacks '{missing[0]}'.{hint}")
    return {name: {ours: value} for name, value in given.items()}


def _task(data: _Data, folder: Path) -> dict[str, Any]:
    systems = [system for entry in data.systems for system in _systems(entry, folder, data.rglob_patterns)]
    sized = _with_batch_sizes(systems, data.batch_size)
    if not sized:
        raise ValueError("systems: no system is left to train on.")
    batches = [math.ceil(Fraction(system.frames, size)) for system, size in sized]
    weights = (
        _auto_prob(data.auto_prob, batches) if data.sys_probs is None else _sys_probs(data.sys_probs, batches)
    )
    return {"batches": batches, "source_weights": weights, "paths": [system.name for system, _ in sized]}


def _systems(entry: str, folder: Path, patterns: list[str] | None) -> list[_System]:
    """The systems under one entry, in the file system's order, which is how DeePMD-kit takes them."""
    root = folder / entry if (folder / entry).exists() else Path(entry)
    if "#" in entry or root.is_file() or (root / "data.mdb").exists():
        raise ValueError(f"systems: '{entry}' is HDF5 or LMDB, and only system folders are read.")
    if not root.is_dir():
        raise ValueError(f"systems: '{entry}' is neither beside the file nor in the working directory.")
    try:
        below = [path for pattern in patterns or ["*"] for path in root.rglob(pattern)]
    except (ValueError, NotImplementedError) as error:
        raise ValueError(f"rglob_patterns: {error}.") from None
    found = [
        path for path in dict.fromkeys(below if patterns else [*below, root]) if (path / "type.raw").is_file()
    ]
    if not found:
        raise ValueError(f"systems: no folder under '{entry}' has a type.raw.")
    return [_system(path, str(Path(entry) / path.relative_to(root))) for path in found]


def _system(path: Path, name: str) -> _System:
    atoms = len(read_text(path / "type.raw").split())
    frames = sum(_frames(part / "coord.npy") for part in path.glob("set.*"))
    if not atoms or not frames:
        raise ValueError(f"systems: '{name}' has no atoms in type.raw or no frames in set.*/coord.npy.")
    return _System(name, atoms, frames)


def _frames(path: Path) -> int:
    from numpy.lib import format as npy

    try:
        with open(path, "rb") as file:
            first_version = npy.read_magic(file)[0] == 1
            shape = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)[0]
    except (OSError, ValueError, SyntaxError, TokenError):
        raise ValueError(f"systems: {path} is missing or is no NumPy array.") from None
    return shape[0] if len(shape) > 1 else 1


def _with_batch_sizes(systems: list[_System], rule: Any) -> list[tuple[_System, int]]:
    if not isinstance(rule, str):
        sizes = rule if isinstance(rule, list) else [rule] * len(systems)
        if len(sizes) != len(systems) or not all(type(size) is int and size > 0 for size in sizes):
            raise ValueError(
                f"batch_size: give a positive whole number, or one for each of {len(systems)} systems."
            )
        return list(zip(systems, sizes, strict=True))
    match = re.fullmatch(r"(auto|max|filter|mixed):([1-9]\d*)", "auto:32" if rule == "auto" else rule)
    if not match:
        raise ValueError(f"batch_size: '{rule}' is none of auto, auto:N, max:N, filter:N and mixed:N.")
    kind, number = match[1], int(match[2])
    if kind == "mixed":
        return [(system, number) for system in systems]
    if kind == "auto":
        return [(system, math.ceil(Fraction(number, system.atoms))) for system in systems]
    kept = [system for system in systems if kind == "max" or system.atoms <= number]
    return [(system, max(1, number // system.atoms)) for system in kept]


def _sys_probs(given: list[Fraction], batches: list[int]) -> list[Fraction]:
    """Systems with a negative entry share, by size, what the others leave."""
    if len(given) != len(batches):
        raise ValueError(f"sys_probs: it has {len(given)} entries for {len(batches)} systems.")
    rest = 1 - sum((share for share in given if share > 0), Fraction(0))
    unassigned = sum(size for size, share in zip(batches, given, strict=True) if share < 0)
    if abs(rest) <= Fraction(1, 10**8):  # DeePMD-kit's allowance for rounding
        rest = Fraction(0)
    if rest < 0 or (rest and not unassigned):
        raise ValueError(
            "sys_probs: the entries must add up to 1, or to less if a negative one takes the rest."
        )
    return [
        share if share >= 0 else rest * size / unassigned for size, share in zip(batches, given, strict=True)
    ]


def _auto_prob(style: str, batches: list[int]) -> list[Fraction]:
    name, *blocks = style.split(";")
    if style == "prob_uniform":
        return [Fraction(1)] * len(batches)
    if name != "prob_sys_size":
        raise ValueError(
            f"auto_prob: unknown style '{style}'. {suggestion(name, ['prob_sys_size', 'prob_uniform'])}"
        )
    weights = [Fraction(0)] * len(batches)
    for block in blocks or [f"0:{len(batches)}:1"]:
        if not (match := _BLOCK.fullmatch(block)):
            raise ValueError(f"auto_prob: the block '{block}' is not start:end:weight.")
        members = range(len(batches))[int(match[1]) : int(match[2])]
        total = sum(batches[index] for index in members)
        for index in members:
            weights[index] = Fraction(match[3]) * batches[index] / total
    if not any(weights):
        raise ValueError(f"auto_prob: '{style}' gives none of the {len(batches)} systems any weight.")
    return weights
