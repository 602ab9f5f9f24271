"""Tensors that the forward pass reads though nothing has written them since they were allocated."""

from __future__ import annotations

import math
import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import Tensor

from hyperhooks._torch.modules import non_persistent_buffers, own_tensors
from hyperhooks._torch.tensors import version_of
from hyperhooks.collector.context import Context
from hyperhooks.events import Detail, Event, FunctionCall, Hook, Mode, ModuleCall, Root, RootCall
from hyperhooks.events.compiled import CompiledCall
from hyperhooks.events.state import DataWatch, TensorsAllocated, TensorsCopied
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.state.slots import Slot, at, common_owner, listed, root_fact
from hyperhooks.tensors.fingerprints import Fingerprint, fingerprints_of
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import local
from hyperhooks.trace.ops import READS_ONLY_FIRST

CHECK = "uninitialized-tensor"
UNINITIALIZED = Code(
    CHECK,
    Severity.ERROR,
    "the model computes with leftover memory: zeros on one day, anything on another.",
    explains=(
        *("nonfinite-gradient", "nonfinite-loss", "nan-in-forward", "nan-in-backward"),
        *("zero-gradient", "update-rounds-away", "replicas-drift", "token-id-out-of-range"),
    ),
)
_WATCHED_CALLS = 32
_WATCHED_BACKWARDS = 4
_UPDATES_ITS_INPUT = re.compile(
    r"(batch|instance)_norm|(add\w*|sub|mul|div|lerp)_|__i(add|sub|mul|truediv)__"
)
_READS_NO_VALUE = re.compile(
    r"new_\w+|\w+_like|__set\w*|element_size|data_ptr|untyped_storage|is_\w+|_\w+[^_]"
)


@dataclass
class _Empty:
    """A tensor that nothing has been seen to write."""

    origin: tuple[str, str | None]
    """What allocated it, and the user's line."""
    stamp: tuple[int, ...]
    values: Fingerprint
    calls: int = 0
    data_taken: bool = False
    read: bool = False
    read_and_written: bool = False


def _stamp(tensor: Tensor | None) -> tuple[int, ...]:
    """It changes with every write but one through `.data`. Empty where it cannot be read."""
    if tensor is None:
        return ()
    try:
        shard = local(tensor, wait=False)
        return id(tensor), version_of(tensor), version_of(shard), shard.data_ptr()
    except RuntimeError:
        return ()


class UninitializedHook(Hook):
    checks = (CHECK,)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self, data: DataWatch) -> None:
        self._data = data
        self._empty: dict[Slot, _Empty] = {}
        self._watched: dict[int, Slot] = {}
        """Those of the model that is being called, by their tensor's id."""
        self._writes_raw_memory = False
        """Whether values have changed with no version counted and no `.data` taken, as in a broadcast."""
        self._sees_functions = True
        self._hidden: set[int] = set()
        self._allocations = 0
        self._backwards = 0

    def on_tensors_allocated(self, event: TensorsAllocated, context: Context) -> None:
        self._backwards = 0
        fingerprints = fingerprints_of(tensor for _, _, tensor in event.tensors)
        for (module, key, tensor), values in zip(event.tensors, fingerprints, strict=True):
            if values is not None and (stamp := _stamp(tensor)):
                self._allocations += 1
                self._data.start()
                self._empty[Slot.of(module, key)] = _Empty((event.means, event.source), stamp, values)

    def on_tensors_copied(self, event: TensorsCopied, context: Context) -> None:
        module = event.module
        if not self._empty:
            return
        own = self._empty if module is None else [Slot.of(module, k) for k in own_tensors(module)]
        slots = [slot for slot in own if slot in self._empty]
        if not event.done:
            self._drop_written(slots)
            return
        moved = [slot for slot in slots if _stamp(slot.tensor) != self._empty[slot].stamp]
        for slot, values in zip(moved, fingerprints_of(slot.tensor for slot in moved), strict=True):
            if values is None:
                del self._empty[slot]
            else:
                self._empty[slot].stamp, self._empty[slot].values = _stamp(slot.tensor), values

    def _drop_written(self, slots: list[Slot]) -> None:
        quiet = [slot for slot in slots if _stamp(slot.tensor) == self._empty[slot].stamp]
        fingerprints = dict(zip(quiet, fingerprints_of(slot.tensor for slot in quiet), strict=True))
        for slot in slots:
            now, empty, tensor = fingerprints.get(slot), self._empty[slot], slot.tensor
            empty.data_taken |= tensor is not None and self._data.was_taken(tensor)
            if not empty.read_and_written and (now is None or now.checksum != empty.values.checksum):
                self._writes_raw_memory |= now is not None and not empty.data_taken
                del self._empty[slot]
        if not self._empty:
            self._data.stop()

    def wants(self, step: int, mode: Mode) -> Detail:
        # It is asked before `on_root_call`, and so before the first look.
        due = any(
            empty.calls < _WATCHED_CALLS and not empty.read and _stamp(slot.tensor) == empty.stamp
            for slot, empty in self._empty.items()
        )
        return Detail.FUNCTIONS | Detail.MODULES | Detail.COMPILED if due else Detail.NONE

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if not self._empty:
            return
        call = event.call
        self._sees_functions = bool(call.detail & Detail.FUNCTIONS)
        slots = [slot for slot in self._empty if slot.owner_id in call.root.nodes]
        self._drop_written([slot for slot in slots if not self._empty[slot].calls])
        for slot in filter(self._empty.__contains__, slots):
            empty = self._empty[slot]
            empty.calls += 1
            empty.read |= bool(call.root.compiled) and not self._sees_functions
            self._watched[id(slot.tensor)] = slot

    def on_compiled_call(self, event: CompiledCall, context: Context) -> None:
        for slot in filter(self._empty.__contains__, self._watched.values()) if event.hidden else ():
            self._empty[slot].read = True  # no read can be seen there

    def on_module_call(self, event: ModuleCall, context: Context) -> None:
        # A sharded weight is read through a copy, and so is in no function's arguments.
        keys = ("weight", "bias") if self._sees_functions else tuple(own_tensors(event.module))
        for key in keys:
            if (empty := self._empty.get(Slot.of(event.module, key))) is not None:
                empty.read = True

    def on_function_call(self, event: FunctionCall, context: Context) -> None:
        name = getattr(event.function, "__name__", "")
        if _READS_NO_VALUE.fullmatch(name):
            return
        arguments = event.args[:1] if name in READS_ONLY_FIRST else (event.args, event.kwargs)
        for _, tensor in flatten(arguments):
            slot = self._watched.get(id(tensor))
            if slot is not None and slot in self._empty and slot.tensor is tensor:
                if _UPDATES_ITS_INPUT.fullmatch(name):
                    self._drop_written([slot])
                if (empty := self._empty.get(slot)) is not None:
                    empty.read = True
                    empty.read_and_written |= bool(_UPDATES_ITS_INPUT.fullmatch(name))

    def on_backward_end(self, event: Event, context: Context) -> None:
        if not self._empty:
            return
        names = {slot: name for slot in self._empty if (name := slot.name_in(context.run.roots))}
        self._drop_written(list(names))
        # A model that trains with no call of it seen runs inside a compiled function.
        trained = (root for root in context.run.roots if any(p.gradient is not None for p in root.parameters))
        self._hidden = {key for root in trained for key in root.nodes}
        read = {slot: names[slot] for slot in names if slot in self._empty and self._was_read(slot)}
        culprits = {slot.owner_id for slot in read if self._is_surely_wrong(slot, read)}
        wrong = {slot: name for slot, name in read.items() if slot.owner_id in culprits}
        if read:
            context.report(self._describe(wrong or read, bool(wrong), context.run.roots))
        self._backwards += 1
        for slot in list(self._empty):
            if slot in read or self._backwards >= _WATCHED_BACKWARDS:
                del self._empty[slot]
        self._watched.clear()
        if not self._empty:
            self._data.stop()

    def on_run_end(self, event: Event, context: Context) -> None:
        self.on_backward_end(event, context)
        if self._allocations:
            context.passed()
        context.skip("no parameter or buffer was given empty memory while the run was watched")

    def _was_read(self, slot: Slot) -> bool:
        empty, tensor = self._empty[slot], slot.tensor
        if tensor is not None and tensor.requires_grad and tensor.is_leaf:
            return empty.read or tensor.grad is not None
        return empty.read or (not empty.calls and slot.owner_id in self._hidden)

    def _is_surely_wrong(self, slot: Slot, unwritten: Collection[Slot]) -> bool:
        """A write that counts no version leaves no trace if the memory held those values already."""
        empty, owner = self._empty[slot], slot.owner()
        size = empty.values.norm / math.sqrt(empty.values.numel)
        if empty.values.constant != 0 and not 1e-8 < size < 1e4:
            return True  # nobody writes such values
        is_stored = owner is not None and slot.key not in non_persistent_buffers(owner)
        weight = slot._replace(key="weight")
        # A zero bias beside a weight that has been written is the usual start, however it came about.
        is_usual = slot.key == "bias" and not size and weight.tensor is not None and weight not in unwritten
        return not (empty.data_taken or (self._writes_raw_memory and is_stored) or is_usual)

    def _describe(self, slots: dict[Slot, str], is_sure: bool, roots: list[Root]) -> Finding:
        first = self._empty[next(iter(slots))]
        means, source = first.origin
        names = list(slots.values())
        message = (
            f"The forward pass reads {listed(names)}, which nothing has written "
            f"since {means}{at(source)} allocated the memory."
        )
        if not is_sure:
            message += (
                "\nThe script may have written the values that were there already, which leaves no trace."
            )
        owner = next(iter(slots)).owner()
        if owner is not None and next(iter(slots)).key in non_persistent_buffers(owner):
            fix = "no checkpoint holds a buffer with persistent=False. Compute it again after loading."
        else:
            fix = "load it from the checkpoint, or initialise it, as with its module's reset_parameters()."
        model = root_fact(slot.root_in(roots) for slot in slots)
        return UNINITIALIZED.finding(
            message,
            severity=Severity.ERROR if is_sure else Severity.INFO,
            phase="forward",
            owner_fqn=common_owner(names) or names[0],
            facts={"tensors": names[:40], "allocated_by": means, "source": source, **model},
            remediation=fix,
        )
