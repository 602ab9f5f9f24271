"""Finds modules and parameters that a model uses, but that are missing from its tree."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

from hyperhooks._torch.autograd import node_inputs
from hyperhooks._torch.modules import parameters_in, parts_in
from hyperhooks.collector.context import Context
from hyperhooks.events import AfterUpdate, BackwardEnd, Detail, Mode, ModuleCall, Root, RunEnd, Wake
from hyperhooks.events.optimizers import held_ids
from hyperhooks.events.source import source_line
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.deep_check import DeepCheck
from hyperhooks.hooks.audit.parts import at, listed
from hyperhooks.hooks.audit.weights import checksum
from hyperhooks.objects import attributes, class_attribute, first_items

UNREGISTERED = Code(
    "unregistered-module",
    Severity.ERROR,
    "it is not trained, not saved, and not switched by eval() or moved by to().",
    explains=("param-not-in-optimizer", "dropout-in-evaluation"),
)
_TORCH_ATTRIBUTES = frozenset(vars(Module()))
_PLAIN = frozenset({type(None), bool, int, float, str})
_MOST_ITEMS = 256
_MOST_CONVERSIONS = 3
_UPDATES_TO_PROVE = 3


def _parameter_behind(tensor: Tensor) -> Parameter | None:
    """`nn.Parameter(x).to(device)` gives a plain tensor, which a module does not register."""
    node = tensor.grad_fn
    if node is None:
        return None
    for _ in range(_MOST_CONVERSIONS):
        inputs = node_inputs(node)
        if len(inputs) != 1:
            break
        node = inputs[0]
    leaf = getattr(node, "variable", None)
    return leaf if isinstance(leaf, Parameter) else None


def _members(value: Any, path: str, depth: int = 3) -> Iterator[tuple[str, Any]]:
    """The modules and parameters in a Python container or plain object."""
    kind = type(value)
    if issubclass(kind, (Module, Parameter)):
        yield path, value
    elif kind is Tensor:
        if (parameter := _parameter_behind(value)) is not None:
            yield path, parameter
    elif depth and issubclass(kind, (list, tuple, set, dict)):
        items = first_items(value, _MOST_ITEMS + 1)
        for key, item in items if len(items) <= _MOST_ITEMS else ():
            yield from _members(item, f"{path}[{repr(key) if type(key) in _PLAIN else '?'}]", depth - 1)
    elif depth == 3 and not str(class_attribute(value, "__module__")).startswith("torch"):
        for key, item in first_items(attributes(value), _MOST_ITEMS):
            yield from _members(item, f"{path}.{key}", 1) if type(item) not in _PLAIN else ()


def _hidden_in(root: Root) -> Iterator[tuple[str, Any]]:
    for name, module in root.named_modules():
        own = vars(module)
        for key in sorted(own.keys() - _TORCH_ATTRIBUTES):
            if type(own[key]) not in _PLAIN:
                yield from _members(own[key], f"{name}.{key}".lstrip("."))


def _weights(member: Any) -> list[Any]:
    return list(parameters_in(member)) if isinstance(member, Module) else [member]


@dataclass
class _Stray:
    root: Root
    kind: str
    checksum: object
    in_eval: bool
    source: str | None = None
    module: weakref.ref[Module] | None = None
    """Of one that was only seen being called."""
    remade: bool = False


class UnregisteredCheck(DeepCheck):
    checks = (UNREGISTERED.slug,)
    steps = _UPDATES_TO_PROVE + 1
    passes = 32

    def __init__(self) -> None:
        super().__init__()
        self._strays: dict[str, _Stray] = {}
        self._called: dict[str, _Stray] = {}
        self._passes = self._updates = 0
        self._unproven: list[Finding] = []

    def begin(self, event: Wake, context: Context) -> None:
        self._passes = self._updates = 0

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.MODULES if self._passes < (2 if self._called else 1) else Detail.NONE

    def on_module_call(self, event: ModuleCall, context: Context) -> None:
        name, module = event.name, event.module
        if not name.endswith(">") or name.count("<") > 1 or not event.grad_enabled:
            return
        weights = [weight for weight in parameters_in(module) if weight.requires_grad]
        if not weights:
            return
        seen = self._called.get(name)
        if seen is None:
            kind, source = type(module).__name__, source_line(own_code=True)
            stray = _Stray(
                event.root, kind, checksum(weights[0]), not module.training, source, weakref.ref(module)
            )
            self._called[name] = stray
        elif self._passes and seen.module is not None and seen.module() is None:
            # One that is made anew with the same weights is a fixed filter.
            own = {id(param.tensor) for root in context.run.roots for param in root.parameters}
            is_random = checksum(weights[0]) != seen.checksum and id(weights[0]) not in own
            seen.remade |= is_random and source_line(own_code=True) == seen.source

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._passes += 1
        if self._passes == 1 or (self._passes <= 3 and (self._strays or self._called)):
            self._look(context)
        if not (self._strays or self._called):
            self.rest(context)
        else:
            self.rest_if_done(context)

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        self._updates += 1
        if self._updates == _UPDATES_TO_PROVE:
            self._look(context)
            self.rest(context)

    def rest(self, context: Context) -> None:
        self.on_run_end(None, context)
        self._strays, self._called = {}, {}
        context.sleep()

    def on_run_end(self, event: RunEnd | None, context: Context) -> None:
        findings, self._unproven = self._unproven, []
        for finding in findings:
            context.report(finding)

    def _look(self, context: Context) -> None:
        run = context.run
        roots = [root for root in run.roots if root.module is not None]
        if not roots:
            return
        members = [(root, path, member) for root in roots for path, member in _hidden_in(root)]
        kept = {id(member) for _, _, member in members}
        for name, stray in self._called.items():
            if stray.module is not None and (module := stray.module()) is not None and id(module) not in kept:
                members.append((stray.root, name, module))
        faulty = {name: stray for name, stray in self._called.items() if stray.remade}
        known = held_ids(run) if members else set()
        for root, path, member in members:
            own = {id(param.tensor) for param in root.parameters} if id(member) not in root.nodes else None
            if own is None or (
                isinstance(member, Module) and any(part is root.module for part in parts_in(member))
            ):
                continue
            weights = _weights(member)
            fed = [
                w
                for w in weights
                if id(w) not in own and id(w) not in known and w.is_leaf and w.grad is not None
            ]
            if fed and (unmoved := self._follow(root, path, member, fed[-1])) is not None:
                faulty[path] = unmoved
        self._unproven = [_describe(faulty)] if faulty else []
        if not faulty:
            context.passed()

    def _follow(self, root: Root, path: str, member: Any, weight: Parameter) -> _Stray | None:
        """None if its weights move, as they do where the loop updates them by hand."""
        model, now = root.module, checksum(weight)
        in_eval = not getattr(member, "training", True) and model is not None and model.training
        source = self._called[path].source if path in self._called else None
        stray = self._strays.setdefault(path, _Stray(root, type(member).__name__, now, in_eval, source))
        return stray if stray.checksum == now else None


def _describe(strays: dict[str, _Stray]) -> Finding:
    # A teacher or a perceptual loss is often kept out of the tree on purpose.
    meant = all(stray.in_eval for stray in strays.values())
    strays = {path: stray for path, stray in strays.items() if meant or not stray.in_eval}
    path, first = next(iter(strays.items()))
    names = [f"{path} ({stray.kind})" for path, stray in strays.items()]
    if first.remade:
        message = (
            f"{first.root.name} makes a new {first.kind} with new weights in every pass{at(first.source)}."
        )
        fix = "make it once, in __init__, as an attribute of the model."
    else:
        message = (
            f"{first.root.name} uses {listed(names)}{at(first.source)}, whose weights get gradients but "
            "are missing from the model's tree and from every optimizer."
        )
        fix = "assign it to an attribute, or keep it in nn.ModuleList, nn.ModuleDict or nn.ParameterList."
        if first.kind == "Parameter":
            fix += " Call to() before nn.Parameter, not after it."
    return UNREGISTERED.finding(
        message,
        severity=Severity.INFO if meant else Severity.ERROR,
        phase="forward",
        owner_fqn=path.partition("[")[0],
        facts={"members": names[:20], "source": first.source},
        remediation=fix,
    )
