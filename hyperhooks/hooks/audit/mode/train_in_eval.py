"""Finds weights that are stepped from passes in eval mode, with their dropout or batch norm off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from hyperhooks._torch.modules import child_table
from hyperhooks.collector.context import Context
from hyperhooks.events import (
    AfterUpdate,
    BackwardEnd,
    BeforeUpdate,
    Call,
    Detail,
    FunctionCall,
    Hook,
    Mode,
    Param,
    Root,
    RootCall,
    RunState,
    Wake,
)
from hyperhooks.events.source import source_line
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.mode.layers import dropout_of, drops, keeps_statistics
from hyperhooks.hooks.audit.parts import ancestors, at, listed, shapes_of, size_of
from hyperhooks.hooks.naming import common_module

TRAIN_IN_EVAL = Code(
    "train-in-eval-mode",
    Severity.WARNING,
    "dropout does not regularise, and batch norm neither uses nor updates the batch's statistics.",
)
_UPDATES_TO_PROVE = 3
_STEPS_AFTER_WAKE = 4


@dataclass(frozen=True)
class _Modes:
    """The modules that were in eval mode during a call."""

    in_eval: frozenset[str] = frozenset()
    source: str | None = None

    @classmethod
    def of(cls, root: Root) -> _Modes:
        names = frozenset(name for name, module in root.named_modules() if not module.training)
        return cls(names, source_line(own_code=True)) if names else _TRAINING


_TRAINING = _Modes()


class TrainInEvalCheck(Hook):
    """Every step it reads the model's own flag; after a wake, also those of all its modules."""

    checks = (TRAIN_IN_EVAL.slug,)

    def __init__(self) -> None:
        self._deep_until = 0
        self._calls: dict[Call, _Modes] = {}
        self._known: dict[tuple[Root, str, bool], _Modes] = {}
        self._passes: dict[Root, _Modes] = {}
        """Since each model's last update. One pass in train mode outweighs all others."""
        self._fed: Sequence[Param] = ()
        self._counts: Counter[Root] = Counter()
        self._judged: set[tuple[Root, frozenset[str]]] = set()
        self._functional: WeakKeyDictionary[Root, dict[str, str]] = WeakKeyDictionary()
        self._wants_functions = False
        self._evaluated = False

    def on_wake(self, event: Wake, context: Context) -> None:
        self._deep_until = context.run.steps + _STEPS_AFTER_WAKE
        self._evaluated |= "evaluation" in event.reasons
        self._known.clear()
        alive = set(context.run.roots)
        self._counts = Counter({root: count for root, count in self._counts.items() if root in alive})
        self._passes = {root: modes for root, modes in self._passes.items() if root in alive}
        self._judged = {key for key in self._judged if key[0] in alive}

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.FUNCTIONS if self._wants_functions else Detail.NONE

    def on_function_call(self, event: FunctionCall, context: Context) -> None:
        dropout = dropout_of(event)
        if dropout is not None and not dropout[1] and event.root is not None and event.name is not None:
            self._functional.setdefault(event.root, {})[event.name] = f"dropout at {source_line()}"

    def on_root_call(self, event: RootCall, context: Context) -> None:
        call, training = event.call, event.module.training
        if (training and context.run.steps >= self._deep_until) or len(self._calls) > 256:
            return
        key = (call.root, call.name, training)
        if key not in self._known:
            self._known[key] = _Modes.of(call.root)
        self._calls[call] = self._known[key]

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        calls, self._calls, self._wants_functions = self._calls, {}, False
        self._fed = event.norms.parameters
        seen = [(call.root, calls.get(call, _TRAINING)) for call in event.calls if call.reached]
        if not event.calls and self._fed:
            # Inside a compiled function no call can be seen, or the model is known to validate with grad on.
            root = self._fed[0].root
            doubtful = root.module is not None and not root.module.training
            if doubtful and (root, "", False) not in self._known:
                self._known[root, "", False] = _Modes.of(root)
            seen = [(root, self._known[root, "", False] if doubtful else _TRAINING)]
        for root, modes in seen:
            earlier = self._passes.get(root)
            if earlier is None or len(modes.in_eval) < len(earlier.in_eval):
                self._passes[root] = modes

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        self._note_update(event.parameters, context)

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        if event.optimizer is None:
            self._note_update(event.parameters, context)

    def _note_update(self, parameters: Sequence[Param], context: Context) -> None:
        if context.run.steps < self._deep_until:
            self._known.clear()
        for root, modes in list(self._passes.items()):
            if not any(param.root is root for param in parameters):
                continue
            del self._passes[root]
            if not modes.in_eval:
                context.passed()
            elif (root, modes.in_eval) not in self._judged:
                context.blind("the run was too short to tell whether it trains in eval mode")
                self._counts[root] += 1
                self._wants_functions |= self._counts[root] == 1 and "" in modes.in_eval
                if self._counts[root] == _UPDATES_TO_PROVE:
                    del self._counts[root]
                    self._judged.add((root, modes.in_eval))
                    self._judge(root, modes, set(parameters).intersection(self._fed), context)

    def _judge(self, root: Root, modes: _Modes, stepped: set[Param], context: Context) -> None:
        trained = [param for param in root.parameters if param in stepped]
        off, on = _sensitive_layers(root, trained, modes.in_eval, self._functional.get(root, {}))
        if not off:
            return context.passed()
        in_eval = [param for param in trained if param.name.rpartition(".")[0] in modes.in_eval]
        whole = len(in_eval) == len(trained) and not on
        # A backbone's batch norm, or the base model around an adapter, is often kept in eval on purpose.
        mostly = 2 * size_of(in_eval) > size_of(trained) and "" not in modes.in_eval and any(off.values())
        sure = (whole or mostly) and (self._evaluated or not _has_reference(root, context.run))
        context.report(self._describe(root, modes, in_eval, list(off), sure))
        context.skip("a part trains in eval mode, which may be meant")

    def _describe(
        self, root: Root, modes: _Modes, in_eval: list[Param], off: list[str], sure: bool
    ) -> Finding:
        owner = "" if "" in modes.in_eval else common_module(in_eval)
        owner = next((path for path in ancestors(owner) if path in modes.in_eval), owner)
        whom = f"{owner} of {root.name}" if owner else root.name
        when = (
            "after each validation"
            if self._evaluated
            else "before training: from_pretrained() returns eval mode"
        )
        return TRAIN_IN_EVAL.finding(
            f"{whom} is trained in eval mode{at(modes.source)}, which turns off {listed(off)}.",
            severity=Severity.WARNING if sure else Severity.INFO,
            phase="forward",
            owner_fqn=owner or root.name,
            facts={"layers": off[:20], "source": modes.source},
            remediation=f"call model.train() {when}.",
        )


def _has_reference(root: Root, run: RunState) -> bool:
    """Whether a fixed twin runs beside it, as in DPO, where dropout would blur the ratio of the two."""
    twins = (
        other for other in run.roots if other is not root and other.kind == root.kind and not other.trained
    )
    return any(shapes_of(other.parameters) == shapes_of(root.parameters) for other in twins)


def _sensitive_layers(
    root: Root, trained: list[Param], in_eval: frozenset[str], functional: dict[str, str]
) -> tuple[dict[str, bool], int]:
    """Among the trained layers: those that are off, each with whether it is dropout, and how many are on."""
    learning = {path for param in trained for path in ancestors(param.name)}
    with_weights = {path for param in root.parameters for path in ancestors(param.name)}
    with_frozen = {path for param in root.parameters if not param.trainable for path in ancestors(param.name)}
    owners = {param.name.rpartition(".")[0] for param in trained}
    off, on, learning_has_begun = {}, 0, False
    for name, module in root.named_modules():
        learning_has_begun |= name in owners
        is_dropout = drops(module) or name in functional
        if not (is_dropout or keeps_statistics(module)):
            continue
        home = next((path for path in reversed(ancestors(name)) if path in with_weights), "")
        # What comes between frozen layers and the first trained one belongs to the frozen features.
        if home not in learning or (home in with_frozen and not learning_has_begun):
            continue
        # One that was singled out, in a block that is in train mode, was meant to be off.
        block = home if home != name or child_table(module) else name.rpartition(".")[0]
        if name not in in_eval:
            on += 1
        elif block in in_eval:
            words = f"{name} ({type(module).__name__})" if name else type(module).__name__
            off[words if drops(module) else functional.get(name, words)] = is_dropout
    return off, on
