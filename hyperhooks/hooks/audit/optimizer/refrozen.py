"""Finds updates for which nothing was left to train, and adapters that were frozen before they learnt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, BeforeUpdate, Hook, Param, Root
from hyperhooks.events.optimizers import held_by
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.deep_check import hidden_gradients
from hyperhooks.hooks.audit.optimizer.holdings import gradient_of, name_of, source_of
from hyperhooks.hooks.audit.parts import listed, parts_of
from hyperhooks.hooks.naming import common_module, count_of
from hyperhooks.sampling import spread

REFROZEN = Code(
    "adapter-refrozen",
    Severity.ERROR,
    "the loop runs and logs a loss, but these weights learn nothing.",
    explains=("no-gradient", "zero-gradient", "frozen-batchnorm-updates", "lr-stuck-at-zero"),
)
_UPDATES_TO_PROVE = 3
_ADAPTERS_LOOKED_AT = 10
"""The update at which adapters are looked at: late enough for a short wait that is meant."""


def _active_adapters(root: Root) -> list[Param]:
    """The weights of the adapters that run, in layers that declare theirs as PEFT's do."""
    paths: set[str] = set()
    for name, module in root.named_modules():
        layer: Any = module
        tables = getattr(type(layer), "adapter_layer_names", ())
        if tables and not getattr(module, "merged", False):
            paths |= {
                f"{name}.{table}.{key}".lstrip(".") for table in tables for key in layer.active_adapters
            }
    return [p for p in root.parameters if p.name in paths or p.name.rpartition(".")[0] in paths]


class RefrozenCheck(Hook):
    checks = (REFROZEN.slug,)

    def __init__(self) -> None:
        self._fed = False
        self._empty_updates = self._updates = 0

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._fed = bool(event.norms.parameters)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        self._updates += 1
        if self._fed or any(gradient_of(tensor) is not None for tensor in held_by(event.optimizer)):
            self._empty_updates = 0
            if self._updates == 1:
                context.passed()
            elif self._updates == _ADAPTERS_LOOKED_AT:
                self._check_adapters(event, context)
        elif reason := hidden_gradients(context.run):
            context.blind(reason)
            context.sleep()
        else:
            self._empty_updates += 1
            if self._empty_updates == _UPDATES_TO_PROVE:
                self._check_empty_update(event, context)

    def _check_empty_update(self, event: BeforeUpdate, context: Context) -> None:
        roots = [root for root in context.run.roots if root.has_name]
        if any(tensor.requires_grad for tensor in held_by(event.optimizer)):
            return context.skip("the optimizer's parameters are trainable, but had no gradients")
        adapters = [param for root in roots for param in _active_adapters(root)]
        frozen = adapters or list(event.parameters) or [param for root in roots for param in root.parameters]
        if not any(param.trainable for param in frozen):
            optimizer = name_of(event.optimizer, context.run)
            lead = (
                f"No parameter has a gradient when {optimizer} steps, since all that it could train is frozen"
            )
            self._report(lead, frozen, Severity.ERROR, event, context)

    def _check_adapters(self, event: BeforeUpdate, context: Context) -> None:
        for root in {param.root for param in event.parameters}:
            adapters = _active_adapters(root)
            if any(param.trainable for param in adapters):
                continue
            # A trained adapter may be frozen under a new head. One that is still zero adds nothing.
            tensors = [tensor for param in adapters[:8] if (tensor := param.tensor) is not None]
            if any(tensor.dim() > 1 and context.measure(tensor).norm == 0 for tensor in tensors):
                self._report(
                    "The adapter is frozen, and still zero", adapters, Severity.WARNING, event, context
                )

    def _report(
        self, lead: str, frozen: Sequence[Param], severity: Severity, event: BeforeUpdate, context: Context
    ) -> None:
        if not frozen:
            return
        chosen = set(frozen)
        others = [p for root in {param.root for param in frozen} for p in root.parameters if p not in chosen]
        parts = parts_of(frozen, beside=others)
        names = [str(part) for part in parts if part.name] or list(dict.fromkeys(p.part for p in frozen))
        finding = REFROZEN.finding(
            f"{lead}: {listed(names)} of {frozen[0].root.name} ({count_of(frozen)}).",
            severity=severity,
            phase="update",
            owner_fqn=common_module(frozen) or frozen[0].root.name,
            facts={
                "parameters": [param.name for param in spread(frozen, 40)],
                "source": source_of(event.optimizer, context.run),
            },
            remediation="freeze the base model before adding the adapter, and load an adapter with "
            "is_trainable=True. Check requires_grad after the trainer is made.",
        )
        context.report(finding)
