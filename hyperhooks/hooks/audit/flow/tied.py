"""Finds an embedding and a head that the config ties, but that train apart."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.nn import Embedding, Linear, Module

from hyperhooks._torch.modules import child_table, named_parts, parts_in
from hyperhooks.collector.context import Context
from hyperhooks.events import Root, StepStart, Wake
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.deep_check import DeepCheck
from hyperhooks.hooks.audit.weights import checksum
from hyperhooks.objects import setting
from hyperhooks.tensors.unwrap import is_distributed

UNTIED = Code(
    "tied-weights-untied",
    Severity.ERROR,
    "the two train apart, and loading the checkpoint ties them again, which discards one of them.",
)
_FLAGS = ("tie_word_embeddings", "tie_embeddings", "tie_weights", "share_embeddings_and_output_weights")


def _declared_by(module: Module) -> str | None:
    """The setting that asks for a tie."""
    attributes = vars(module)
    for key in ("config", "cfg"):
        if (config := attributes.get(key)) is not None:
            for flag in _FLAGS:
                if setting(config, flag) is True:
                    return f"{key}.{flag}"
    return next((flag for flag in _FLAGS if attributes.get(flag) is True), None)


def _listed_pairs(model: Any) -> Iterator[tuple[Module, Module]]:
    """Those of a transformers model. Its config says True by default, also for a class that ties nothing."""
    keys = model._tied_weights_keys
    if keys and (head := model.get_output_embeddings()) is not None:
        with contextlib.suppress(NotImplementedError):
            yield model.get_input_embeddings(), head
    modules = {f"{name}.weight": part for name, part in named_parts(model)} if isinstance(keys, dict) else {}
    for target, source in keys.items() if modules else ():
        if target in modules and source in modules:
            yield modules[source], modules[target]


def _pairs(model: Module) -> Iterator[tuple[Module, Module]]:
    """Each embedding and head that a declared tie can only be about."""
    if hasattr(type(model), "_tied_weights_keys"):
        yield from _listed_pairs(model)
        return
    heads = [part for part in parts_in(model) if isinstance(part, Linear)][-1:]
    tables = [part for part in parts_in(model) if isinstance(part, Embedding)]
    for head in heads:
        fitting = [table for table in tables if table.weight.shape == head.weight.shape]
        if fitting:
            yield next((table for table in fitting if _shared(table.weight, head.weight)), fitting[0]), head


def _shared(first: Tensor, second: Tensor) -> bool:
    return first is second or (not is_distributed(first) and 0 != first.data_ptr() == second.data_ptr())


class TiedCheck(DeepCheck):
    checks = (UNTIED.slug,)
    steps = 12
    """Two tensors that start equal part only once the rate is above zero."""

    def __init__(self) -> None:
        super().__init__()
        self._from_step = 0

    def begin(self, event: Wake, context: Context) -> None:
        self._from_step = context.run.steps + 1

    def on_step_start(self, event: StepStart, context: Context) -> None:
        if context.run.steps < self._from_step or self.rest_if_done(context):
            return
        context.skip("no config asks for tied embeddings")
        separate = [self._check(root, context) for root in context.run.roots if root.trained]
        if not any(separate):
            context.sleep()

    def _check(self, root: Root, context: Context) -> bool:
        """True if it has two tensors that are still equal, and so needs another look."""
        still_equal = False
        for _, module in root.named_modules():
            flag = _declared_by(module) if child_table(module) else None
            for table, head in _pairs(module) if flag else ():
                first, second = getattr(table, "weight", None), getattr(head, "weight", None)
                if (
                    not (isinstance(first, Tensor) and isinstance(second, Tensor))
                    or first.shape != second.shape
                ):
                    continue
                if _shared(first, second) or not (first.requires_grad or second.requires_grad):
                    context.passed()
                elif checksum(first) == checksum(second.to(first.dtype)):
                    context.passed()
                    still_equal = True
                else:
                    context.report(_describe(root, table, head, str(flag)))
                    return False
        return still_equal


def _describe(root: Root, table: Module, head: Module, flag: str) -> Finding:
    names = {id(module): name for name, module in root.named_modules()}
    table_name, head_name = (names.get(id(part), type(part).__name__) for part in (table, head))
    return UNTIED.finding(
        f"{flag} is true, but {head_name}.weight and {table_name}.weight of {root.name} are separate "
        "tensors, and their values differ.",
        phase="update",
        owner_fqn=head_name,
        facts={"embedding": table_name, "head": head_name, "setting": flag},
        remediation="tie them again (model.tie_weights()) after to_empty(), loading or replacing either, and "
        f"before the optimizer is made. With PEFT, pass ensure_weight_tying=True. Or set {flag} to false.",
    )
