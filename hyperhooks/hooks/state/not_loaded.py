"""Weights that a lenient load missed, though the file has them under another name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module, ModuleDict

from hyperhooks.collector.context import Context
from hyperhooks.events import Event, Hook, Mode, Root, RootCall, RunEnd
from hyperhooks.events.state import StateRead, WeightsLoaded
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.naming import common_owner, listed, root_fact
from hyperhooks.hooks.state.renames import Renaming, find_renamings, may_be_meant, nested_keys
from hyperhooks.hooks.state.slots import Slot, slots_in
from hyperhooks.tensors.fingerprints import Fingerprint, fingerprints_of
from hyperhooks.tensors.unwrap import is_lazy, local
from hyperhooks.trace.parts import at

CHECK = "checkpoint-not-loaded"
NOT_LOADED = Code(
    CHECK,
    Severity.ERROR,
    "these weights start from scratch, and the load raised nothing.",
    explains=("resume-mismatch", "uninitialized-tensor"),
)
_MOST_OPEN_LOADS = 16
_MOST_SEARCHES = 64


@dataclass
class _Missed:
    key: str
    stored_as: str
    before: Fingerprint | None
    stored: Fingerprint | None
    meant: bool

    def was_written(self, now: Fingerprint | None) -> bool:
        """Whether the script has since put the file's values there, or any of its own."""
        if now is None or self.before is None:
            return False
        comparable = (now.dtype, now.numel) == (self.before.dtype, self.before.numel)
        changed = comparable and now.checksum != self.before.checksum
        return changed or (self.stored is not None and now.resembles(self.stored))


@dataclass
class _Load:
    model: str
    source: str | None
    missed: dict[Slot, _Missed]
    total: int


def _address(tensor: object) -> int:
    try:
        return local(tensor, wait=False).data_ptr() if isinstance(tensor, Tensor) else 0
    except (RuntimeError, ValueError):  # sparse, or lazy
        return 0


def _shape(value: object) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) and not is_lazy(value) else None


def _is_choice_by_key(model: Module, renaming: Renaming) -> bool:
    """Whether the renamed part is a key of a ModuleDict, such as another task's head or adapter."""
    change, path = renaming.substitution, next(iter(renaming.pairs)).split(".")
    if len(change.old) != 1 or len(change.new) != 1 or change.leading:
        return False
    return isinstance(
        dict(model.named_modules()).get(".".join(path[: path.index(change.new[0])])), ModuleDict
    )


def _rests_on_shapes(renaming: Renaming) -> bool:
    """Whether the names alone are too little evidence. `from_pretrained` does not tell the shapes."""
    modules = {key.rpartition(".")[0] for key in renaming.pairs}
    return bool(renaming.substitution.old and renaming.substitution.new) and len(modules) < 3


def _fingerprint_missed(
    pairs: dict[str, tuple[str, bool]], slots: dict[str, tuple[Slot, Tensor]], given: Mapping[str, Any]
) -> dict[Slot, _Missed]:
    """`pairs` has, for each of the model's keys, the file's key and whether the miss may be meant."""
    stored = (given.get(stored_as) for stored_as, _ in pairs.values())
    tensors = [*(slots[key][1] for key in pairs), *(t if isinstance(t, Tensor) else None for t in stored)]
    fingerprints = fingerprints_of(tensors)
    return {
        slots[key][0]: _Missed(key, stored_as, fingerprints[index], fingerprints[len(pairs) + index], meant)
        for index, (key, (stored_as, meant)) in enumerate(pairs.items())
    }


class NotLoadedHook(Hook):
    checks = (CHECK,)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self) -> None:
        self._file: dict[str, tuple[int, ...] | None] = {}
        """The keys of the last file that was read, of which a script may pass on only some."""
        self._filled: set[int] = set()
        """Where its tensors lie. After `assign=True` or a read in place, they are the model's own."""
        self._loads: list[_Load] = []
        self._settled: list[Finding] = []
        self._searches = 0

    def on_state_read(self, event: StateRead, context: Context) -> None:
        contents = event.contents()
        if contents.has_model:
            entries = contents.weights
            self._file = {entry.key: entry.shape for entry in entries}
            self._filled = {0, *(_address(entry.tensor) for entry in entries)}

    def on_weights_loaded(self, event: WeightsLoaded, context: Context) -> None:
        context.passed()
        file, self._file = self._file, {}
        if not (event.missing or file or self._loads):
            return
        slots = {key: (slot, tensor) for key, slot, tensor in slots_in(event.module)}
        given = event.given or {}
        skipped = set(event.missing)
        # Laying the file over the model's own state dict makes even a strict load lenient.
        for key, (_, tensor) in slots.items() if file else ():
            if (address := _address(tensor)) not in self._filled and address == _address(given.get(key)):
                skipped.add(key)
        reached = {id(tensor) for key, (_, tensor) in slots.items() if key not in skipped}
        for slot, tensor in slots.values():
            for load in self._loads if id(tensor) in reached else ():
                load.missed.pop(slot, None)
        missing = {key: _shape(tensor) for key, (_, tensor) in slots.items() if id(tensor) not in reached}
        if missing and self._searches < _MOST_SEARCHES:
            self._searches += 1
            self._search(event, slots, missing, file)

    def _search(
        self,
        event: WeightsLoaded,
        slots: dict[str, tuple[Slot, Tensor]],
        missing: dict[str, tuple[int, ...] | None],
        file: dict[str, tuple[int, ...] | None],
    ) -> None:
        given = event.given or {}
        unexpected = {
            key: _shape(given.get(key))
            for key in event.unexpected
            if event.given is None or isinstance(given.get(key), Tensor)
        }
        # Batch norm makes up a counter that the state dict lacks, so torch does not list it as missing.
        loaded = [key for key in slots if key not in missing and not key.endswith("num_batches_tracked")]
        shapes = {key: _shape(tensor) for key, (_, tensor) in slots.items()}
        for unused in (unexpected, {key: shape for key, shape in file.items() if key not in slots}):
            # A key that the file has under the model's own name was left out on purpose.
            wanted = {key: shape for key, shape in missing.items() if unused is unexpected or key not in file}
            pairs: dict[str, tuple[str, bool]] = {}
            for renaming in find_renamings(wanted, unused, loaded):
                if event.given is None and _rests_on_shapes(renaming):
                    continue
                meant = _is_choice_by_key(event.module, renaming)
                meant = meant or may_be_meant(renaming, missing, unused, shapes)
                pairs |= {key: (stored_as, meant) for key, stored_as in renaming.pairs.items()}
            if not pairs and given.keys().isdisjoint(loaded):
                pairs = {key: (stored_as, False) for key, stored_as in nested_keys(wanted, unused).items()}
            if pairs:
                missed = _fingerprint_missed(pairs, slots, given)
                load = _Load(type(event.module).__name__, event.source, missed, len(slots))
                self._loads = [*self._loads[-_MOST_OPEN_LOADS:], load]
                return

    def on_root_call(self, event: RootCall, context: Context) -> None:
        for load in list(self._loads):
            if any(slot.owner_id in event.call.root.nodes for slot in load.missed):
                self._settle(load, context)

    def on_backward_start(self, event: Event, context: Context) -> None:
        while self._settled:
            context.report(self._settled.pop(0))

    def on_before_update(self, event: Event, context: Context) -> None:
        # A compiled model is never seen to be called.
        for load in list(self._loads):
            if any(slot.name_in(context.run.roots) for slot in load.missed):
                self._settle(load, context)
        self.on_backward_start(event, context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        for load in list(self._loads):
            self._settle(load, context)
        self.on_backward_start(event, context)
        context.skip("no state dict was loaded while the run was watched")

    def _settle(self, load: _Load, context: Context) -> None:
        """Decided at the model's first use, since a second load or a copy by hand may still have come."""
        self._loads.remove(load)
        slots = [slot for slot in load.missed if slot.tensor is not None]
        fingerprints = fingerprints_of(slot.tensor for slot in slots)
        still = {
            s: load.missed[s]
            for s, now in zip(slots, fingerprints, strict=True)
            if not load.missed[s].was_written(now)
        }
        certain = {slot: missed for slot, missed in still.items() if not missed.meant}
        if still:
            self._settled.append(_describe(load, certain or still, bool(certain), context.run.roots))


def _describe(load: _Load, slots: dict[Slot, _Missed], certain: bool, roots: list[Root]) -> Finding:
    missed = list(slots.values())
    names = [slot.name_in(roots) or own.key for slot, own in slots.items()]
    first, owner = missed[0], common_owner(names)
    message = (
        f"The load{at(load.source)} skipped {len(missed):,} of the {load.total:,} tensors of {load.model}, "
        f"which the checkpoint has under other names: {listed(names)}.\n"
        f"For example, the model wants `{first.key}`, and the checkpoint has `{first.stored_as}`."
    )
    return NOT_LOADED.finding(
        message if certain else f"{message}\nThat is as it should be if this part is meant to be new.",
        severity=Severity.ERROR if certain else Severity.INFO,
        phase="load",
        owner_fqn=owner or load.model,
        facts={
            "source": load.source,
            "skipped": len(missed),
            "keys": {m.key: m.stored_as for m in missed[:40]},
            **(root_fact(slot.root_in(roots) for slot in slots) if owner else {}),
        },
        remediation="rename the keys before loading, and check the `missing_keys` that the load returns.",
    )
