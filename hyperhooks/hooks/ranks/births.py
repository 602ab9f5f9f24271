"""Tells the rank where a NaN was born from the ranks that received it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hyperhooks.analysis.progress import spans
from hyperhooks.collector import Held
from hyperhooks.collector.context import Context
from hyperhooks.events import (
    BackwardEnd,
    BackwardStart,
    Detail,
    FinalGradients,
    GradientNorms,
    Hook,
    Mode,
    ModuleCall,
    ModuleReturn,
    Param,
    Root,
    RootCall,
    RootReturn,
    RunEnd,
    StepStart,
    Wake,
)
from hyperhooks.events.loop import StageInput
from hyperhooks.events.ranks import (
    MOST_OFFERS,
    BlockCall,
    BlockReturn,
    LocalGradients,
    LocalShare,
    Peers,
    Spread,
)
from hyperhooks.findings import Finding
from hyperhooks.hooks.guard import BAD_GRADIENT, BAD_LOSS
from hyperhooks.hooks.nan.wording import IN_BACKWARD, IN_FORWARD, IN_INPUT
from hyperhooks.hooks.ranks.marks import Guarded, Mark, Marks
from hyperhooks.names import common_module
from hyperhooks.tensors.nested import flatten

_SYMPTOMS = (BAD_GRADIENT.slug, BAD_LOSS.slug)
_SPREADING = (IN_FORWARD.slug, IN_BACKWARD.slug, BAD_GRADIENT.slug)
_FAMILY = (IN_INPUT.slug, BAD_LOSS.slug, *_SPREADING)
_MOST_SENTINELS = 4
_MOST_CONFERENCES = 3
"""How often the ranks are asked whose NaN it is. Each time may wait for them."""
# Each rank offers its finding with a place, and the lowest place counts as the birth. Under tensor
# parallelism a NaN spreads within the pass, so the number of the first bad measurement is added.
_TRACED, _LOCAL, _LATE = 0, 1, 2**30


def _sentinels(root: Root) -> list[Param]:
    """The parameters whose own gradients are measured before they are reduced.

    They are the first trained ones of some parts: nearly any NaN in backward flows down to one of those.
    """
    firsts: dict[str, Param] = {}
    for param in root.parameters:
        if param.trainable:
            firsts.setdefault(param.part, param)
    # One is enough for an eager model, where each rank traces its own NaN and this is only the fallback.
    every = max(1, math.ceil(len(firsts) / (_MOST_SENTINELS if root.compiled else 1)))
    return list(firsts.values())[::every]


class BirthHook(Hook):
    def __init__(
        self, peers: Peers, survey: Callable[[Root], Spread], guarded: Guarded, thorough: bool
    ) -> None:
        self._peers, self._survey, self._guarded = peers, survey, guarded
        self._marks = Marks(guarded, thorough)
        self._stage_input: Any = None
        self._spreads: dict[Root, Spread] = {}
        self._sentinels: dict[Root, list[Param]] = {}
        self._handles: list[Any] = []
        self._norms: GradientNorms | None = None
        self._in_backward = False
        self._step = 0
        self._conferences = 0

    def on_wake(self, event: Wake, context: Context) -> None:
        self._spreads, self._sentinels = {}, {}

    def _spread(self, root: Root) -> Spread:
        spread = self._survey(root)
        if spread is not self._spreads.get(root):
            self._spreads[root] = spread
            reduces = spread.wrappers or spread.is_kept or spread.sharded_blocks
            self._sentinels[root] = _sentinels(root) if reduces else []
        return spread

    def _is_lone_compiled_block(self, root: Root, name: str) -> bool:
        blocks = self._spread(root).sharded_blocks
        return bool(blocks and name) and name in root.compiled and name not in blocks

    def wants(self, step: int, mode: Mode) -> Detail:
        lone = (
            self._is_lone_compiled_block(root, name) for root in list(self._spreads) for name in root.compiled
        )
        return Detail.MODULES if any(lone) else Detail.NONE

    def on_step_start(self, event: StepStart, context: Context) -> None:
        self._marks.clear()
        self._step, self._norms = event.step, None
        for root in context.run.roots:
            self._spread(root)

    def on_stage_input(self, event: StageInput, context: Context) -> None:
        self._stage_input = event.value

    def on_root_call(self, event: RootCall, context: Context) -> None:
        given, self._stage_input = [tensor for _, tensor in flatten(self._stage_input)] or event.args, None
        if self._spread(event.call.root).pipeline:
            edge = self._marks.edge((given, event.kwargs), event.call.root)
            edge.crosses_ranks = any(getattr(value, "requires_grad", False) for value in given)

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        if self._spread(event.call.root).pipeline:
            edge = self._marks.edge(event.output, event.call.root)
            edge.maker, edge.crosses_ranks = edge.maker or "", True

    def on_block_call(self, event: BlockCall | ModuleCall, context: Context) -> None:
        self._marks.edge(event.args, event.root).user = event.name

    def on_block_return(self, event: BlockReturn | ModuleReturn, context: Context) -> None:
        edge = self._marks.edge(event.output, event.root)
        edge.maker = event.name if edge.maker is None else edge.maker

    def on_module_call(self, event: ModuleCall, context: Context) -> None:
        if self._is_lone_compiled_block(event.root, event.name):
            self.on_block_call(event, context)

    def on_module_return(self, event: ModuleReturn, context: Context) -> None:
        if self._is_lone_compiled_block(event.root, event.name):
            self.on_block_return(event, context)

    def on_local_gradients(self, event: LocalGradients, context: Context) -> None:
        if self._marks.takes_all(event.gradients):
            self._marks.add("backward", event.gradients, event.root, names=event.names)
            return
        names = {param.name for param in self._sentinels.get(event.root, ())}
        if chosen := [
            item for name, item in zip(event.names, event.gradients, strict=False) if name in names
        ]:
            self._marks.add("backward", chosen, event.root)

    def on_local_share(self, event: LocalShare, context: Context) -> None:
        self._marks.add("backward" if self._in_backward else "forward", [event.tensor])

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._remove_hooks()
        self._in_backward = True
        self._marks.measure_waiting()
        for root, sentinels in self._sentinels.items():
            if not (self._spreads[root].wrappers or self._spreads[root].is_kept):
                continue  # FSDP2 shows its gradients as it reduces them
            arrived = self._guarded(partial(self._mark_gradient, root))
            for param in sentinels:
                if (tensor := param.tensor) is not None and tensor.requires_grad:
                    self._handles.append(tensor.register_hook(arrived))

    def _mark_gradient(self, root: Root, gradient: Any) -> None:
        if gradient is not None:
            self._marks.add("backward", [gradient], root)

    def on_backward_end(self, event: BackwardEnd | RunEnd, context: Context) -> None:
        self._remove_hooks()

    on_run_end = on_backward_end

    def _remove_hooks(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._in_backward = [], False

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        if event.norms.readable and (self._norms is None or self._norms.finite):
            self._norms = event.norms

    def confer(self, held: list[Held], published: Sequence[Finding]) -> list[Held]:
        """Put the finding of the rank of birth in the place of this rank's findings about a NaN."""
        ours = [item for item in held if item[0].code in _FAMILY and item[0].is_alarm]
        if not ours or self._conferences >= _MOST_CONFERENCES:
            return held
        received = self._came_from_earlier_stage()
        if not (received or any(finding.code in _SPREADING for finding, _ in ours)):
            return held
        told = [f for f in published if f.code in _FAMILY and f.is_alarm and f.step == self._step]
        own = min([*told, *(finding for finding, _ in ours)], key=lambda finding: finding.code in _SYMPTOMS)
        place, own = self._own_case(own)
        offer = {"rank": self._peers.rank, "finding": own.to_json(), "told": bool(told)}
        offers, heard = self._peers.pool(f"nan/{self._step}", None if place is None else offer, place or 0)
        if received and not offers:
            # What is born in backward reaches later stages through the weights, and so one step late.
            offers, heard = self._peers.pool(f"nan/{self._step - 1}", None, 0)
        self._conferences += 1
        if not offers:
            return held
        self._conferences = _MOST_CONFERENCES
        verdict = _verdict(sorted(offers, key=lambda offer: offer["rank"]), heard)
        if "survived" in verdict.facts and any(spread.is_kept for spread in self._spreads.values()):
            verdict = replace(verdict, explains=(BAD_LOSS.slug,))  # a later NaN may yet ruin the weights
        return [item for item in held if item not in ours] + [(verdict, check) for _, check in ours]

    def _came_from_earlier_stage(self) -> bool:
        first = (
            self._marks.first_bad(forward=True) if any(s.pipeline for s in self._spreads.values()) else None
        )
        return first is not None and first[1].phase == "forward" and _was_received(first[1], has_loss=False)

    def _own_case(self, finding: Finding) -> tuple[int | None, Finding]:
        """How sure this rank is that it made the NaN, None if it did not; and what it knows of the place."""
        norms = self._norms
        loss = norms.loss if norms is not None else None
        bad_loss = loss is not None and not math.isfinite(loss)
        spreads = self._spreads.values()
        index, mark = self._marks.first_bad(forward=bad_loss or loss is None) or (_LATE, None)
        if mark is not None and _was_received(mark, has_loss=loss is not None):
            return None, finding
        traced = finding.facts.get("operator") and finding.facts.get("cause") not in ("untraced", "unknown")
        if traced or finding.code == IN_INPUT.slug:
            return _TRACED, finding
        if mark is not None:
            finding = _at_block(mark, finding) or finding
        if any(spread.tensor_parallel for spread in spreads):
            return (_LOCAL + index if mark is not None or bad_loss else None), finding
        unreduced = norms is not None and not any(spread.data_parallel for spread in spreads)
        return (_LOCAL if mark is not None or bad_loss or unreduced else None), finding


def _was_received(mark: Mark, has_loss: bool) -> bool:
    edge = mark.edge
    if edge is None or not edge.crosses_ranks:
        return False
    is_output = edge.maker is not None
    return is_output and not has_loss if mark.phase == "backward" else not is_output


def _at_block(mark: Mark, symptom: Finding) -> Finding | None:
    if mark.root is None or mark.follows_gap or (mark.edge is None and not mark.names):
        return None
    if mark.edge is None:
        bad = [name for name, flag in zip(mark.names, mark.bad(), strict=True) if flag]
        owner = common_module(mark.names) or bad[-1].rpartition(".")[0]
        message = (
            f"The first NaN or infinity in backward is in the gradient of {bad[-1]}, before it was reduced."
        )
    elif mark.phase == "forward":
        owner = mark.edge.maker or ""
        message = f"The first NaN or infinity is in the output of {owner or 'the model'}."
        if mark.edge.maker is None:
            message = f"The first NaN or infinity is in the input of {mark.edge.user or 'the model'}."
    else:
        owner = mark.edge.user or ""
        maker = f"the code after {mark.edge.maker}" if mark.edge.maker else "the loss"
        message = f"The first NaN or infinity in backward comes out of {owner or maker}."
    code = IN_FORWARD if mark.phase == "forward" else IN_BACKWARD
    uncompiled = " and TORCHDYNAMO_DISABLE=1" if mark.root.compiled else ""
    return code.finding(
        message,
        step=symptom.step,
        phase=mark.phase,
        owner_fqn=owner or mark.root.name,
        facts={"operator": None, "direction": mark.phase, **({"root": mark.root.name} if owner else {})},
        remediation=f"run with HYPERHOOKS=nan{uncompiled} to name the operator and its line.",
    )


def _verdict(offers: list[dict[str, Any]], heard: int) -> Finding:
    """The same finding on every rank, so that it is printed and listed once."""
    born = [offer["rank"] for offer in offers]
    finding = replace(Finding.from_json(offers[0]["finding"]), rank=born[0], explains=_FAMILY)
    if offers[0]["told"]:
        return finding
    sentence = f"It was born on {'ranks' if born[1:] else 'rank'} {', '.join(spans(born))}"
    if len(born) >= MOST_OFFERS and heard > len(born):
        sentence += ", and perhaps on more."
    else:
        sentence += ", and reached the other ranks from there." if heard > len(born) else "."
    return replace(
        finding, message=f"{finding.message}\n{sentence}", facts={**finding.facts, "born_on": born}
    )
