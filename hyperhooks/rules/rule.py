"""A rule: a pure function over the record, with its code and its explanation."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from hyperhooks.findings import Finding, Severity
from hyperhooks.rules.verdicts import Blind, Found, Skip, Verdict, Verdicts, Wait

_PHASE_OF_SUBJECT = {
    **dict.fromkeys(("trace", "traces", "lookup"), "forward"),
    **dict.fromkeys(("update", "model", "log", "curve", "start"), "update"),
    **dict.fromkeys(("eval_trace", "evaluation"), "evaluation"),
    **dict.fromkeys(("loader", "feed"), "data"),
    "rates": "update",
}
_FURTHER_ARGUMENTS = ("trace", "traces", "log", "final")

Outcome = Finding | Skip | Blind | Wait


@dataclass(frozen=True, eq=False)
class Rule:
    function: Callable[..., Verdict | Verdicts]
    arguments: tuple[str, ...]
    code: str
    severity: Severity
    check: str
    phase: str
    explains: tuple[str, ...]
    needs: str
    confirm: int
    confirm_at_end: int
    gives_way: bool

    @property
    def subject(self) -> str:
        """The name of its first argument says when it is run."""
        return "trace" if self.arguments[0] == "traces" else self.arguments[0]

    @property
    def explanation(self) -> str:
        return inspect.getdoc(self.function) or ""

    def _paragraph(self, lead: str) -> str:
        match = re.search(rf"^{lead}: (.*?)(\n\n|\Z)", self.explanation, re.MULTILINE | re.DOTALL)
        return " ".join(match[1].split()) if match else ""

    def __call__(self, *args: Any, **kwargs: Any) -> list[Outcome]:
        result = self.function(*args, **kwargs)
        if result is None:
            return []
        outcomes: list[Outcome] = []
        for item in result if isinstance(result, Iterator) else [result]:
            if isinstance(item, Found):
                own: dict[str, Any] = {"code": self.code, "severity": self.severity, "phase": self.phase}
                own |= {
                    "why_unsafe": self._paragraph("Why it matters"),
                    "remediation": self._paragraph("Fix"),
                }
                own |= {"explains": self.explains, "gives_way": self.gives_way}
                outcomes.append(Finding(**{**own, **item.fields}))
                if not item.sure:
                    outcomes.append(Skip(f"it found {self.code}, but that may be meant"))
            elif isinstance(item, Outcome):
                outcomes.append(item)
            elif item is not None:
                raise TypeError(f"it gave a {type(item).__name__}, and not found(...), Skip, Blind or Wait")
        return outcomes


def rule(
    code: str,
    severity: Severity | str,
    *,
    check: str | None = None,
    phase: str | None = None,
    explains: Collection[str] = (),
    needs: Literal["ops", "calls", "gradients", "norms"] | None = None,
    confirm: int = 1,
    confirm_at_end: int | None = None,
    gives_way: bool = False,
) -> Callable[[Callable[..., Verdict | Verdicts]], Rule]:
    """Makes a rule of a function. docs/rules.md describes the arguments, and the form of its docstring."""

    def make(function: Callable[..., Verdict | Verdicts]) -> Rule:
        subject, *others = arguments = tuple(inspect.signature(function).parameters) or ("",)
        if subject not in _PHASE_OF_SUBJECT or not set(others) <= set(_FURTHER_ARGUMENTS):
            raise TypeError(
                f"the rule {function.__name__} must take one of {', '.join(_PHASE_OF_SUBJECT)} as its first "
                f"argument, and then only {', '.join(_FURTHER_ARGUMENTS)}"
            )
        need = needs or ("ops" if subject.startswith("trace") else "calls")
        where = (check or code, phase or _PHASE_OF_SUBJECT[subject], tuple(explains))
        confirms = (confirm, confirm_at_end or confirm)
        return Rule(function, arguments, code, Severity(severity), *where, need, *confirms, gives_way)

    return make
