"""Finds a dropout operator that is active inside a module in eval mode."""

from __future__ import annotations

from collections import Counter
from weakref import WeakKeyDictionary

import torch

from hyperhooks.collector.context import Context
from hyperhooks.events import (
    Call,
    Detail,
    FunctionCall,
    Hook,
    Mode,
    Root,
    RootCall,
    RootFailure,
    RootReturn,
)
from hyperhooks.events.source import source_line
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.mode.layers import dropout_of
from hyperhooks.tensors.nested import flatten

DROPOUT_IN_EVALUATION = Code(
    "dropout-in-evaluation", Severity.ERROR, "scores and predictions are worse, and differ from call to call."
)
_FIRST_CALLS = 2
_LOOKS_AT_EACH = 2
_CALLS_TO_MEET_AGAIN = 16


def _describe(event: FunctionCall, owner: str, where: str, rate: float, meant: bool) -> Finding:
    operator, source = event.function.__name__, source_line()
    if meant:
        message = f"{where} is in train mode while the model is evaluated, as for Monte Carlo dropout."
        fix = "if that is not meant, call model.eval() after the layer is added."
    else:
        message = f"{where} is in eval mode, but {operator} at {source} drops values at a rate of {rate:g}."
        fix = "pass training=self.training, or use an nn.Dropout that is an attribute of the module."
        if "attention" in operator:
            fix = "pass a dropout_p of 0.0 unless self.training: this function knows nothing of eval()."
    return DROPOUT_IN_EVALUATION.finding(
        message,
        severity=Severity.INFO if meant else Severity.ERROR,
        phase="evaluation",
        owner_fqn=owner,
        facts={"operator": operator, "source": source, "rate": rate},
        remediation=fix,
    )


def _random_state(event: RootCall) -> list[torch.Tensor]:
    devices = {tensor.device for _, tensor in flatten((event.args, event.kwargs), 8)}
    others = [device for device in devices if device.type not in ("cpu", "meta")]
    return [torch.get_rng_state(), *(torch.get_device_module(d).get_rng_state(d) for d in others)]


class DropoutCheck(Hook):
    """Watches the first evaluation's functions. After that, only calls that draw random numbers matter."""

    checks = (DROPOUT_IN_EVALUATION.slug,)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self) -> None:
        self._findings: dict[tuple[Root, bool], Finding] = {}
        """One for each model: a layer's line runs again in every copy of the layer."""
        self._looks: WeakKeyDictionary[Root, Counter[str]] = WeakKeyDictionary()
        self._calls_to_watch = {Mode.EVAL: _FIRST_CALLS, Mode.TRAIN: 0}
        self._asked = False
        self._open: tuple[RootCall, list[torch.Tensor]] | None = None

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.FUNCTIONS if self._calls_to_watch.get(mode) else Detail.NONE

    def on_function_call(self, event: FunctionCall, context: Context) -> None:
        dropout, root = dropout_of(event), event.root
        if self._open is None or dropout is None or not dropout[1] or root is None or event.name is None:
            return
        # A dropout module that is missing from the tree never hears of eval().
        name = event.name.partition("<")[0].rstrip(".")
        modules = dict(root.named_modules())
        if name not in modules or (modules[name].training and modules[""].training):
            return
        meant = modules[name].training
        if (root, meant) not in self._findings:
            where = f"{name or root.name} ({type(modules[name]).__name__})"
            self._findings[root, meant] = _describe(event, name or root.name, where, dropout[0], meant)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        self._open = None
        self._asked = self._calls_to_watch[event.mode] > 0
        self._calls_to_watch[event.mode] -= self._asked
        if event.module.training:
            return
        looks = self._looks.setdefault(event.call.root, Counter())
        if looks[event.call.name] < _LOOKS_AT_EACH:
            looks[event.call.name] += 1
            self._open = event, _random_state(event)

    def on_root_failure(self, event: RootFailure, context: Context) -> None:
        self._open = None

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        if self._open is None:
            return
        (start, before), self._open = self._open, None
        drew = not all(map(torch.equal, before, _random_state(start)))
        if drew and not self._was_watched(event.call):
            self._look_closer(start, context)
        else:
            context.passed()
        for finding in self._findings.values():
            context.report(finding)
        self._findings.clear()

    def _was_watched(self, call: Call) -> bool:
        return bool(call.detail & Detail.FUNCTIONS) and self._asked

    def _look_closer(self, start: RootCall, context: Context) -> None:
        if not self._asked:
            context.blind("an evaluation drew random numbers, and none followed that could be watched")
            self._calls_to_watch[start.mode] = _CALLS_TO_MEET_AGAIN
            return
        why = "is compiled" if start.call.root.compiled else "has attention whose fused path must stay on"
        context.blind(f"an evaluation draws random numbers, but its model {why}, and so cannot be traced")
