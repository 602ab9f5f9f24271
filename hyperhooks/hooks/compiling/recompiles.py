"""Finds a function that `torch.compile` compiles again and again, or has given up on."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import CodeType
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from hyperhooks.events import Hook, Wake
from hyperhooks.events.compilations import Compilation, FailedGuard
from hyperhooks.findings import Code, Severity

if TYPE_CHECKING:
    from hyperhooks.collector.context import Context

KEEPS_RECOMPILING = Code(
    "keeps-recompiling",
    Severity.WARNING,
    "The results are right, but a compilation takes as long as many steps.",
)
LIMIT_HIT = Code(
    "recompile-limit-hit",
    Severity.WARNING,
    "The results are right, but those calls lose the speed and the memory that compiling saves.",
)
NOTHING_COMPILED = "torch.compile compiled nothing while the run was watched"

# Sizes get more room, since padding to a dozen lengths is a plan and a dozen values of a counter are not.
_TOO_MANY_VALUES, _TOO_MANY_SHAPES = 8, 16
_WITHIN_STEPS = 100

_FIX_SHAPE = (
    "Pad the batches to a few sizes, or let the size vary: leave out `dynamic=False`, pass `dynamic=True`, "
    "and do not loop or branch on it."
)
_FIX_VALUE = (
    "Keep what this guard reads the same from call to call: hold a changing number in a tensor, "
    "make functions and objects once, and move counters and logging out of the compiled code."
)


@dataclass
class _History:
    compilations: int = 0
    seconds: float = 0.0
    passes: defaultdict[str, set[tuple[int, int]]] = field(default_factory=lambda: defaultdict(set))
    """For each subject of a guard, the recent steps and micro-batches in which it forced a compilation."""


def _subject(guard: FailedGuard) -> str:
    """What stays the same as one cause fails again and again."""
    return "shape" if guard.on_shape else re.sub(r"-?\b\d[\w.+-]*", "0", guard.text)


def _culprit(guards: tuple[FailedGuard, ...]) -> FailedGuard:
    """The guard that rules out most of the earlier compilations. Grad mode and the like rule out a few."""
    counts = Counter(map(_subject, guards))
    unknown = FailedGuard("torch names none", None, on_shape=False)
    return max(guards, key=lambda guard: counts[_subject(guard)], default=unknown)


class RecompileHook(Hook):
    checks = (KEEPS_RECOMPILING.slug, LIMIT_HIT.slug)

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[CodeType, _History] = WeakKeyDictionary()
        self._reported: set[tuple[Code, str]] = set()

    def on_wake(self, event: Wake, context: Context) -> None:
        context.skip(NOTHING_COMPILED)
        if "model" in event.reasons:  # each model of a sweep is compiled for its own settings
            for history in self._histories.values():
                history.passes.clear()

    def on_compilation(self, event: Compilation, context: Context) -> None:
        context.passed()
        history = self._histories.setdefault(event.code, _History())
        history.compilations += event.limit is None
        history.seconds += event.seconds
        if not event.leads_to_graph:
            return  # bookkeeping between two graphs, which is no slower in eager mode
        guard = _culprit(event.failed_guards)
        if event.limit is not None:
            outcome = (
                f"has hit torch.compile's {event.limit}. "
                f"A call that fits none of its {history.compilations} compilations now runs eagerly."
            )
            self._report(LIMIT_HIT, outcome, guard, event, context)
        elif event.failed_guards:
            # Counting passes lets like layers each be compiled once, however many there are.
            passes = history.passes[_subject(guard)]
            passes -= {earlier for earlier in passes if earlier[0] <= event.step - _WITHIN_STEPS}
            passes.add((event.step, event.micro))
            if len(passes) >= (_TOO_MANY_SHAPES if guard.on_shape else _TOO_MANY_VALUES):
                outcome = (
                    f"keeps recompiling: {history.compilations} times so far, in {history.seconds:.1f} s."
                )
                self._report(KEEPS_RECOMPILING, outcome, guard, event, context)

    def _report(
        self, code: Code, outcome: str, guard: FailedGuard, event: Compilation, context: Context
    ) -> None:
        # One cause fails the guards of every graph that it reaches.
        if (code, _subject(guard)) in self._reported:
            return
        self._reported.add((code, _subject(guard)))
        line = guard.line or event.called_at
        places = [f"read at {guard.line}"] if guard.line else []
        places += [f"in the call at {event.called_at}"] if event.called_at else []
        context.report(
            code.finding(
                f"{event.name} {outcome}\nThe guard that fails: {', '.join([guard.text, *places])}.",
                owner_fqn=event.name,
                facts={"guard": guard.text, "source": line, "called_at": event.called_at},
                remediation=_FIX_SHAPE if guard.on_shape else _FIX_VALUE,
            )
        )
