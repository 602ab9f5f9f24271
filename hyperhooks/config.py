"""Settings, from the `HYPERHOOKS` variables, a config file or `attach`."""

from __future__ import annotations

import math
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WrapValidator,
    field_validator,
)

from hyperhooks.commas import split_items
from hyperhooks.files import InputError, read_document, suggestion
from hyperhooks.records import Contract
from hyperhooks.validation import validate

PRESETS = ("stats", "state", "ops", "tensors", "structure", "nan", "precision", "profile", "strict")
_ON, _OFF = ("1", "true", "on", "yes"), ("0", "false", "off", "no")
_CONFIG_ENDINGS = (".yaml", ".yml", ".json", ".toml")


@dataclass(frozen=True)
class Ranges:
    """Whole numbers as people write them: `0-3,100`, `500-`, or a list of numbers and such ranges."""

    spans: tuple[tuple[int, float], ...]
    """The first and last number of each range. They are in order, and do not overlap."""

    @classmethod
    def parse(cls, value: Any) -> Ranges:
        if isinstance(value, Ranges):
            return value
        if isinstance(value, range) and value.step == 1:
            return cls(((value.start, value.stop - 1),))
        items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
        spans = []
        for part in (part for item in items for part in split_items(str(item))):
            match = re.fullmatch(r"(\d{1,18})(?:\.0)?\s*(?:([-–])\s*(\d{1,18})?)?", part)
            if match is None:
                raise ValueError(f"'{part}' is no whole number or range. Write them as in 0-3,100.")
            first = int(match[1])
            last = int(match[3]) if match[3] else math.inf if match[2] else first
            if last < first:
                raise ValueError(f"the range '{part}' ends before it starts.")
            spans.append((first, last))
        return cls(_joined(spans))

    def __contains__(self, number: int) -> bool:
        # Every step asks, and `range(0, 10**6, 10)` is 100,000 spans.
        begun = bisect_right(self.spans, (number, math.inf))
        return begun > 0 and number <= self.spans[begun - 1][1]

    def __str__(self) -> str:
        ends = (
            "" if last == first else "-" if last == math.inf else f"-{last}" for first, last in self.spans
        )
        return ",".join(f"{first}{end}" for (first, _), end in zip(self.spans, ends, strict=True))


def _joined(spans: list[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    joined: list[tuple[int, float]] = []
    for first, last in sorted(spans):
        if joined and first <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(last, joined[-1][1])
        else:
            joined.append((first, last))
    return tuple(joined)


def _ranges_or_all(value: Any) -> Ranges | None:
    if value is None or (isinstance(value, str) and value.strip().lower() == "all"):
        return None
    ranges = Ranges.parse(value)
    return ranges if ranges.spans else None


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, (str, Mapping)) else value


def _as_plugins(value: Any) -> Any:
    """Names from a file; from code, also rules and hooks themselves."""
    if isinstance(value, str):
        return split_items(value)
    is_several = isinstance(value, Iterable) and not isinstance(value, Mapping)
    return list(value) if is_several else [] if value is None else [value]


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _one_strictness(value: Any, check: Callable[[Any], Any]) -> Any:
    """pydantic would complain of each side of the union on its own."""
    try:
        return check(value)
    except ValueError:
        raise ValueError(f"expected true, false, error or warning, but found {value!r:.80}.") from None


Names = Annotated[list[str], BeforeValidator(_as_list)]
Numbers = Annotated[Ranges | None, PlainValidator(_ranges_or_all)]
AnyCase = BeforeValidator(_lower)
Limit = Annotated[int, Field(ge=-1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


class ContractSection(Section):
    required_forward_fields: Names = []
    modality_fields: Names = []
    runtime_fields: Names = []
    labels_are_shifted: bool | None = None
    processor_revision_required: bool = False
    modality_parameter_patterns: Names = []

    def contract(self) -> Contract:
        return Contract(**self.model_dump())


class Rule(Section):
    """Silences or re-grades a finding code, for everything or for some names."""

    code: Annotated[str, AnyCase]
    """The finding's code."""
    severity: Annotated[Literal["error", "warning", "info", "off"], AnyCase] = "off"
    """`error`, `warning`, `info`, or `off` to silence it."""
    names: Names = []
    """Globs over the finding's owner, with or without its model's name. By default all."""

    @field_validator("severity", mode="before")
    @classmethod
    def _yaml_reads_off_as_false(cls, value: Any) -> Any:
        return "off" if value is False else value


class MixtureSection(Section):
    plan: Path
    """The mixture file."""
    field: str | None = None
    """The field of a batch that names its task. By default `task`."""


class Settings(Section):
    """The keys of a config file. docs/reference/config.md is made from these descriptions."""

    presets: Names = []
    """The presets to turn on, as in `HYPERHOOKS`."""
    dir: Path = Path("hyperhooks_runs")
    """The folder that holds the runs. `HYPERHOOKS_DIR` wins over it."""
    strict: Annotated[bool | Literal["error", "warning"], WrapValidator(_one_strictness)] = False
    """With `true` or `error`, the first error stops the run. With `warning`, so does the first warning."""
    first_step: Annotated[int, Field(ge=0)] | None = None
    """The number of this launch's first step. By default it is inferred from what was loaded."""
    findings: list[Rule] = []
    """Entries that silence or re-grade findings. The last one that applies counts, and `{CODE: SEVERITY}` is
    short for entries on all names. A check whose finding is silenced counts as skipped."""
    contract: ContractSection | None = None
    """What the model needs from its data pipeline."""
    gradients: Names = []
    """Globs over parameter names. Each is a group that must get a gradient, as for `GradientHook`."""
    plugins: Annotated[list[Any], BeforeValidator(_as_plugins)] = []
    """Files or modules with rules and hooks of your own, which are added to the defaults."""
    mixture: MixtureSection | None = None
    """The plan of a data mixture that the run must keep to."""
    trackers: Annotated[list[Annotated[str, AnyCase]], BeforeValidator(_as_list)] | None = None
    """The trackers that get findings and series. By default, those that the script logs to."""

    steps: Numbers = None
    """The steps to record, such as `0-3,100` or `500-`. `HYPERHOOKS_STEPS` wins over it. By default all, and
    the first alone for `tensors` and `ops`."""
    ranks: Numbers = None
    """The ranks that record, in the same form. By default all."""
    names: Names = []
    """Globs over what to record. A module chooses all that is inside it, and `*/addmm` chooses that operator
    and its backward. By default all."""
    level: Literal["module", "operator", "both", "kernel"] | None = None
    """What gets a row: `module`, `operator`, `both` or `kernel`. By default the preset decides. With no
    preset, `module` implies `stats`, and the others imply `ops`."""
    direction: Literal["forward", "backward", "both"] = "both"
    """`forward` records inputs, outputs and parameters, `backward` records gradients, and `both` all."""
    inputs: bool | None = None
    """`true` records the inputs of every module or operator, and `false` none. By default, the model's
    own."""
    outputs: bool = True
    """`false` leaves out the outputs and their gradients."""
    source: bool = False
    """`true` records each row's calling line. In backward, that is the line of the forward call."""
    disk_budget_mb: Amount = 10_000
    """The most that each rank's saved values may take."""

    overflow_nums: Limit = 0
    """How many non-finite steps have their values saved; -1 is no limit. It does not limit the search."""
    overflow_mb: Amount = 256
    """The size limit of one such file. The operator's inputs come first. Given alone, it asks for one
    file."""
    bench_path: Path | None = None
    """A run or an msprobe dump to compare with while training. A path that is neither, or that has no
    statistics, stops the start."""
    diff_nums: Limit = 0
    """How many differing tensors are saved before that comparison ends; -1 is no limit. With 0 it ends at the
    first difference, and saves nothing."""
    exact: bool = False
    """In that comparison, any other bit is a difference."""
    tolerances: dict[str, Amount] = {}
    """In that comparison, globs over names, each with its relative limit."""

    @field_validator("presets")
    @classmethod
    def _known_presets(cls, names: list[str]) -> list[str]:
        names = [name.strip().lower() for item in names for name in item.split(",")]
        for name in names:
            if name not in ("", *_ON, *PRESETS):
                raise ValueError(f"unknown preset '{name}'. {suggestion(name, PRESETS)}")
        return [name for name in names if name in PRESETS]

    @field_validator("findings", mode="before")
    @classmethod
    def _short_rules(cls, value: Any) -> Any:
        """`code: severity` stands for a rule on all names."""
        if isinstance(value, Mapping) and "code" not in value:
            return [{"code": code, "severity": severity} for code, severity in value.items()]
        return _as_list(value)

    @property
    def nan_saves(self) -> int:
        """How many bad steps have their values saved. Giving only a size asks for one."""
        given = self.model_fields_set
        return 1 if "overflow_mb" in given and "overflow_nums" not in given else self.overflow_nums

    @property
    def stops_on(self) -> Literal["error", "warning"] | None:
        if isinstance(self.strict, str):
            return self.strict
        return "error" if self.strict or "strict" in self.presets else None

    def to_json(self) -> dict[str, Any]:
        return {
            name: _plain(getattr(self, name)) for name in sorted(self.model_fields_set - {"dir", "plugins"})
        }


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.model_dump() if isinstance(value, BaseModel) else value


def switch() -> str:
    """The value of `HYPERHOOKS`, with every way to say "off" as `0`."""
    value = os.environ.get("HYPERHOOKS", "").strip()
    return "0" if value.lower() in _OFF else value


def is_config_file(choice: str) -> bool:
    return choice.lower().endswith(_CONFIG_ENDINGS) or os.sep in choice


def read_choice(choice: str | os.PathLike[str] | Mapping[str, Any] | None) -> tuple[Any, str]:
    """The keys that a value of `HYPERHOOKS` stands for, and how an error should name their source."""
    if choice is None or isinstance(choice, Mapping):
        return dict(choice or {}), "config"
    text = os.fspath(choice)
    if isinstance(choice, os.PathLike) or is_config_file(text):
        return read_document(os.path.expanduser(text)), text
    return {"presets": text}, f"HYPERHOOKS={text}"


def settings_from(data: Any, source: str, arguments: Mapping[str, Any]) -> Settings:
    """Validated settings. `HYPERHOOKS_DIR` and `HYPERHOOKS_STEPS` win over keys, `arguments` over all."""
    settings = validate(Settings, data, source)
    given = validate(Settings, arguments, "attach")
    changes: dict[str, Any] = {"dir": os.environ.get("HYPERHOOKS_DIR") or settings.dir}
    changes.update({name: getattr(given, name) for name in arguments})
    # Absolute, since the script may change its directory before the first step.
    changes["dir"] = Path(os.path.abspath(os.path.expanduser(changes["dir"])))
    if steps := os.environ.get("HYPERHOOKS_STEPS", "").strip():
        try:
            changes["steps"] = _ranges_or_all(steps) or Ranges.parse("0-")
        except ValueError as error:
            raise InputError(f"HYPERHOOKS_STEPS={steps}: {error}") from None
    return settings.model_copy(update=changes)
