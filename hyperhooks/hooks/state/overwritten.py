"""Weights that came from a file, and were replaced before training began."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.events import BeforeUpdate, Event, Hook, Mode, RootCall
from hyperhooks.events.state import StateRead, WeightsLoaded
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.naming import common_owner, listed
from hyperhooks.hooks.state.slots import Slot, slots_in
from hyperhooks.sampling import spread
from hyperhooks.tensors.samples import Samples
from hyperhooks.tensors.unwrap import is_lazy
from hyperhooks.trace.parts import at

CHECK = "loaded-weights-overwritten"
OVERWRITTEN = Code(CHECK, Severity.WARNING, "training starts from scratch, and not from the checkpoint.")
_WITNESSES, _SAMPLE, _MOST_LOADS = 8, 128, 8


@dataclass(eq=False)
class _Load:
    model: str
    source: str | None
    forms: dict[Slot, object]
    samples: Samples
    was_run: bool = False


def _form(tensor: Tensor | None) -> object:
    """Tensors of one form are sampled at the same places. A cast keeps it, but sharding does not."""
    if tensor is None or is_lazy(tensor) or not tensor.is_floating_point():
        return None
    return (type(tensor), tensor.shape) if tensor.dim() > 1 and tensor.is_contiguous() else None


class OverwrittenHook(Hook):
    checks = (CHECK,)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self) -> None:
        self._loads: list[_Load] = []
        self._has_read = False

    def on_state_read(self, event: StateRead, context: Context) -> None:
        """The script may copy a second file's weights in by hand."""
        if event.contents().weights:
            self._has_read, self._loads = True, []

    def on_weights_loaded(self, event: WeightsLoaded, context: Context) -> None:
        # Other ranks may load nothing but shapes, and get their values from the first.
        is_from_file = (self._has_read or event.given is None) and not context.run.rank
        if not (is_from_file or self._loads):
            return
        missing = set(event.missing)
        loaded = {slot: tensor for key, slot, tensor in slots_in(event.module) if key not in missing}
        self._loads = [load for load in self._loads[-_MOST_LOADS:] if loaded.keys().isdisjoint(load.forms)]
        matrices = [slot for slot, tensor in loaded.items() if _form(tensor)]
        if is_from_file and len(slots := spread(matrices, _WITNESSES)) > 1:
            forms = {slot: _form(loaded[slot]) for slot in slots}
            samples = Samples([loaded[slot] for slot in slots], _SAMPLE)
            self._loads.append(_Load(type(event.module).__name__, event.source, forms, samples))

    def on_root_call(self, event: RootCall, context: Context) -> None:
        """A trained model that runs with a load's values has had its use of them.

        Cross-validation loads the best weights, scores them, and initialises the model for the next fold.
        """
        root = event.call.root
        for load in list(self._loads) if root.trained else ():
            if not load.was_run and all(slot.owner_id in root.nodes for slot in load.forms):
                load.was_run = True
                if _judge(load, context) is None:
                    self._loads.remove(load)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        loads, self._loads, self._has_read = self._loads, [], False
        for load in loads:
            if finding := _judge(load, context):
                context.report(finding)

    def on_run_end(self, event: Event, context: Context) -> None:
        context.skip("no model that trained had two or more matrices loaded from a file before an update")


def _judge(load: _Load, context: Context) -> Finding | None:
    """The check passes only if the loaded values could be compared."""
    names = [slot.name_in(context.run.roots) for slot in load.forms]
    if not all(names):
        return None  # not a model that this run uses
    if any(_form(slot.tensor) != form for slot, form in load.forms.items()):
        context.blind("the weights were sharded or laid out anew after the load, and so cannot be compared")
        return None
    now = Samples([slot.tensor for slot in load.forms], _SAMPLE).values()
    pairs = zip(names, load.samples.values(), now, strict=True)
    # A cast, pruning or added noise leaves the values pointing the same way. A new head is no fault.
    kept = {
        str(name): old @ new > 0.5 * np.linalg.norm(old) * np.linalg.norm(new)
        for name, old, new in pairs
        if len(old) == len(new) >= 16 and np.isfinite(old).all() and np.ptp(old)
    }
    if len(kept) >= 2:
        context.passed()
    replaced = [name for name, is_kept in kept.items() if not is_kept]
    if len(replaced) < max(2, 0.75 * len(kept)):
        return None
    return OVERWRITTEN.finding(
        f"{load.model} was loaded{at(load.source)}, but before the first update its weights were replaced: "
        f"{len(replaced)} of {len(kept)} sampled matrices have nothing left of the loaded values.\n"
        f"They are {listed(replaced)}.",
        phase="load",
        owner_fqn=common_owner(replaced) or load.model,
        facts={"source": load.source, "parameters": replaced},
        remediation="initialise the model before the load, or initialise only its new parts.",
    )
