"""What every part of hyperhooks says: findings, and the checks behind them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from hyperhooks.names import in_words


class _Text(str, Enum):
    def __str__(self) -> str:
        return str(self.value)


class Severity(_Text):
    ERROR = "error"  # the run is wrong
    WARNING = "warning"  # very likely wrong; act on it
    INFO = "info"  # worth knowing, and never printed as an alarm


class Status(_Text):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Verdict(_Text):
    FAULTS = "faults"  # there is an error or a warning
    CLEAN = "clean"  # the run was seen to train, and there is none
    INCOMPLETE = "incomplete"  # there is none, but that proves nothing


def jsonable(value: Any) -> Any:
    """`value` as strict JSON data. NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, Enum):
        return jsonable(value.value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if value is None or isinstance(value, (str, int)):
        return value
    if hasattr(value, "to_json"):
        return jsonable(value.to_json())
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, (set, frozenset)):
        return sorted(map(jsonable, value), key=str)
    if isinstance(value, (list, tuple)):
        return [jsonable(item) for item in value]
    return jsonable(value.tolist()) if hasattr(value, "tolist") else str(value)


@dataclass(frozen=True)
class Finding:
    code: str
    """The kind of finding, which `hyperhooks explain` describes."""
    severity: Severity
    """`error`, `warning` or `info`."""
    message: str
    """What was seen."""
    step: int | None = None
    rank: int | None = None
    phase: str | None = None
    """The part of the step in which it was seen."""
    owner_fqn: str | None = None
    """The module, parameter or field at fault, by its name in the user's own model or file.

    Where models run side by side, it starts with the model's name, which `facts["root"]` has too.
    """
    facts: dict[str, Any] = field(default_factory=dict)
    """The evidence as data. Its keys depend on the code."""
    why_unsafe: str = ""
    """Why it matters."""
    remediation: str = ""
    """What to do."""
    related_config: tuple[str, ...] = ()
    explains: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Codes that are symptoms of this finding. It steers the collector and is not stored."""
    explains_under: tuple[str, ...] = field(default=(), compare=False, repr=False)
    """Limits `explains` to findings about these modules or parameters. Not stored either."""
    gives_way: bool = field(default=False, compare=False, repr=False)
    """Almost any fault could be its cause, so it is dropped once the run has another alarm. Not stored."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "severity", Severity(self.severity))
        object.__setattr__(self, "related_config", tuple(self.related_config))

    @property
    def is_alarm(self) -> bool:
        return self.severity is not Severity.INFO

    @property
    def name_in_model(self) -> str:
        """The owner without the model's name in front."""
        return (self.owner_fqn or "").removeprefix(f"{self.facts.get('root')}.")

    def to_json(self) -> dict[str, Any]:
        return {name: jsonable(getattr(self, name)) for name in _STORED_FIELDS}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Finding:
        return cls(**{name: data[name] for name in _STORED_FIELDS if name in data})

    def __str__(self) -> str:
        place = [f"step {self.step}"] if self.step is not None else []
        place += [f"rank {self.rank}"] if self.rank else []
        place += [in_words(self.owner_fqn)] if self.owner_fqn else []
        lines = [f"hyperhooks {self.severity} [{self.code}] {', '.join(place)}".rstrip()]
        lines += [f"  {line}" for line in self.message.splitlines()]
        lines += [f"  Why it matters: {self.why_unsafe}"] if self.why_unsafe else []
        lines += [f"  Fix: {self.remediation}"] if self.remediation else []
        return "\n".join(map(printable, lines))


_STORED_FIELDS = [item.name for item in fields(Finding) if item.compare]


def printable(text: str) -> str:
    """`text` with control characters spelt out, so that a name cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Code:
    """A kind of finding. Ours each have a `## slug` section under docs/findings."""

    slug: str
    severity: Severity
    why_unsafe: str = ""
    explains: tuple[str, ...] = ()
    """Codes that are mere symptoms of this one, and are folded into it."""

    def finding(self, message: str, **details: Any) -> Finding:
        """A finding of this kind. `details` are fields of `Finding`, and may override the severity."""
        defaults = {"severity": self.severity, "why_unsafe": self.why_unsafe, "explains": self.explains}
        return Finding(code=self.slug, message=message, **{**defaults, **details})


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    """`passed`, `failed` or `skipped`."""
    reason: str = ""
    blind: bool = False
    """It was skipped though it applies to this run, since it could not see."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "status", Status(self.status))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "status": self.status.value, "reason": self.reason, "blind": self.blind}


@dataclass(frozen=True)
class Lapse:
    """A reason why a run without findings is not known to be clean."""

    cause: str
    """`unseen` steps, a `failure` of our own, or `damage` to the record."""
    message: str
    advice: str = ""

    def to_json(self) -> dict[str, str]:
        return dict(vars(self))

    def as_finding(self) -> Finding:
        return Finding("incomplete", Severity.ERROR, f"{self.message}.", remediation=self.advice)


NO_TRAINING = Lapse("unseen", "no training step was seen", "make sure that the watched model is trained.")


def without_training(steps: int, checks: Sequence[Check]) -> list[Lapse]:
    """A trial of one backward pass has no update, but the guard has seen its numbers."""
    if steps or any(
        check.name.startswith("finite-") and check.status is not Status.SKIPPED for check in checks
    ):
        return []
    return [NO_TRAINING]


def verdict_of(findings: Sequence[Finding], lapses: Sequence[Lapse]) -> Verdict:
    if any(finding.is_alarm for finding in findings):
        return Verdict.FAULTS
    return Verdict.INCOMPLETE if lapses else Verdict.CLEAN


class TrainingFault(RuntimeError):
    """Stops a run under `strict`."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding
