"""Finds batch norm whose weights are frozen while its running statistics move."""

from __future__ import annotations

from dataclasses import dataclass

from hyperhooks.collector.context import Context
from hyperhooks.events import AfterUpdate, Root, Wake
from hyperhooks.events.model import is_under
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.deep_check import DeepCheck
from hyperhooks.hooks.audit.mode.layers import keeps_statistics
from hyperhooks.hooks.audit.parts import Part, ancestors, listed, parts_of, shapes_of
from hyperhooks.hooks.audit.weights import Checksums, checksum
from hyperhooks.sampling import spread

FROZEN_STATISTICS = Code(
    "frozen-batchnorm-updates",
    Severity.WARNING,
    "the frozen part's features drift, and it no longer matches the checkpoint that it came from.",
)
_UPDATES_TO_PROVE = 4


def _statistics(root: Root, names: list[str]) -> list[object]:
    modules = dict(root.named_modules())
    return [checksum(getattr(modules.get(name), "running_mean", None)) for name in spread(names, 4)]


@dataclass
class _Suspect:
    root: Root
    layers: list[str]
    parts: list[Part]
    statistics: list[object]
    weights: Checksums

    @classmethod
    def find(cls, root: Root) -> _Suspect | None:
        layers = [
            name for name, module in root.named_modules() if module.training and keeps_statistics(module)
        ]
        if not layers:
            return None
        frozen = parts_of(param for param in root.parameters if not param.trainable)
        homes = {part.name for part in frozen}
        layers = [name for name in layers if homes.intersection(ancestors(name))]
        if not layers:
            return None
        parts = [part for part in frozen if any(is_under(name, part.name) for name in layers)]
        weights = Checksums([param for part in parts for param in part.parameters])
        return cls(root, layers, parts, _statistics(root, layers), weights)


class FrozenStatisticsCheck(DeepCheck):
    checks = (FROZEN_STATISTICS.slug,)
    steps = _UPDATES_TO_PROVE + 2
    # A validation ends with model.train(), which undoes the backbone's eval().
    wakes_on = DeepCheck.wakes_on | {"evaluation"}

    def __init__(self) -> None:
        super().__init__()
        self._suspects: list[_Suspect] = []
        self._since = 0
        self._look = False

    def begin(self, event: Wake, context: Context) -> None:
        self._look = True

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        run = context.run
        if self._look and not self._suspects:
            self._look, self._since = False, run.steps
            self._suspects = [found for root in run.roots if (found := _Suspect.find(root)) is not None]
            if self._suspects:
                context.blind("the run was too short to tell whether frozen statistics move")
            elif any(keeps_statistics(module) for root in run.roots for _, module in root.named_modules()):
                context.passed()
            else:
                context.skip("the model has no batch norm")
        elif run.steps >= self._since + _UPDATES_TO_PROVE:
            for suspect in self._suspects:
                self._judge(suspect, context)
            self._suspects = []
        if not (self._suspects or self._look):
            context.sleep()

    def _judge(self, suspect: _Suspect, context: Context) -> None:
        root, frozen = suspect.root, [param for part in suspect.parts for param in part.parameters]
        # A momentum encoder's weights move too.
        thawed = suspect.weights.moved() or any(param.trainable for param in frozen)
        if thawed or root.module is None or _statistics(root, suspect.layers) == suspect.statistics:
            return context.passed()
        meant = _may_be_meant(suspect, context)
        finding = FROZEN_STATISTICS.finding(
            f"The weights of {listed(suspect.parts, 2)} are frozen, but train mode still changes the "
            f"running statistics of batch norm in {listed(suspect.layers, 2)}.",
            severity=Severity.INFO if meant else Severity.WARNING,
            phase="forward",
            owner_fqn=suspect.parts[0].name or root.name,
            facts={
                "layers": suspect.layers[:20],
                "parts": [str(part) for part in suspect.parts[:20]],
                "model": root.name,
            },
            remediation="call eval() on the frozen part, and again after every model.train().",
        )
        context.report(finding)
        context.skip("frozen statistics move, which may be meant")


def _may_be_meant(suspect: _Suspect, context: Context) -> bool:
    """Statistics have to follow layers that learn before them, and a target network follows its twin."""
    root = suspect.root
    position = {name: index for index, (name, _) in enumerate(root.named_modules())}
    for param in root.parameters:
        if param.trainable and (place := position.get(param.name.rpartition(".")[0])) is not None:
            kin = (name for name in suspect.layers if "." not in name or root.part_of(name) == param.part)
            if any(place < position[name] for name in kin):
                return True
    trained = parts_of(param for other in context.run.roots for param in other.parameters if param.trainable)
    twins = [shapes_of(part.parameters) for part in trained]
    shapes = [shapes_of(part.parameters) for part in suspect.parts]
    return any(len(own) > 2 and own == twin[: len(own)] for own in shapes for twin in twins)
