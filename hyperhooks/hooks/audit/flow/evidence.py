"""Traces a few passes, to learn why some parameters have no gradient."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from hyperhooks.events import Detail, Mode, Param, RootCall, RootReturn
from hyperhooks.hooks.audit.flow.trace import Cut, Origin, Trace
from hyperhooks.hooks.modalities import USUAL_MODALITY_FIELDS, is_given
from hyperhooks.tensors.nested import flatten, is_tensor

_MOST_PASSES = 16
_MOST_CALLS = 64
"""In one pass. A validation may come between two training passes."""
_COMPILED = "the model is compiled; run its first steps with TORCHDYNAMO_DISABLE=1 to learn why"
_FUSED = "tracing would take a MultiheadAttention in eval mode off its fused path, and so change the result"


def _is_modality(name: str, value: object) -> bool:
    is_signal = is_tensor(value) and value.is_floating_point() and value.dim() >= 3
    return name in USUAL_MODALITY_FIELDS or (is_signal and not name.startswith(("batch.", "args.")))


class Evidence:
    def __init__(self) -> None:
        self.cuts: dict[Param, list[Cut]] = {}
        """Of parameters whose values reached the loss all the same."""
        self.ran: set[Param] = set()
        self.traced: set[Param] = set()
        self.given_inputs: set[str] = set()
        self.used_inputs: set[str] = set()
        self.blind_spot: str | None = None
        self.trace: Trace | None = None
        self._passes_left = self._passes_traced = self._calls = 0
        self._kinds_traced: set[frozenset[str]] = set()
        self._kinds_seen: set[frozenset[str]] = set()
        """Kinds of batch, each as the fields that it gives."""
        self._saw_training = False
        self._unseen_since = Origin()

    def wants(self) -> Detail:
        return Detail.MODULES | Detail.FUNCTIONS if self.trace and self._calls < _MOST_CALLS else Detail.NONE

    def ask_for(self, passes: int) -> None:
        self._passes_left, self._passes_traced = passes, 0

    def plan(self, suspects: Sequence[Param]) -> None:
        """Decide, when a backward pass ends, whether to trace the next pass."""
        # A tower runs only on batches that have its input.
        owed = self._kinds_seen - self._kinds_traced and not self.ran.issuperset(suspects)
        if not (suspects and (self._passes_left > 0 or owed) and self._passes_traced < _MOST_PASSES):
            self.trace = None
        elif self.trace is None:
            self.trace = Trace(suspects)
        self._calls, self._saw_training, self._unseen_since = 0, False, Origin()

    def note_call(self, event: RootCall) -> None:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            return
        fields = {name: value for name, value in event.fields.items() if is_given(value)}
        if event.mode is Mode.TRAIN:
            self._kinds_seen.add(frozenset(fields))
        if (trace := self.trace) is None:
            return
        if event.mode is Mode.TRAIN:
            self._kinds_traced.add(frozenset(fields))
        self._bridge(event, trace)
        if event.call.detail & Detail.FUNCTIONS:
            for name, value in fields.items() if event.mode is Mode.TRAIN and not event.call.name else ():
                if _is_modality(name, value):
                    trace.mark_input(name, value)
        elif event.mode is Mode.TRAIN or event.module.training:
            self.blind_spot = _COMPILED if event.call.root.compiled else _FUSED

    def _bridge(self, event: RootCall, trace: Trace) -> None:
        """Code that runs before the first training call cannot be seen, even if it follows a tower's call.

        So a new float that enters that call is taken to come from what ran under `no_grad` before it.
        """
        if self._saw_training:
            return
        self._saw_training = event.mode is Mode.TRAIN
        arguments = [tensor for _, tensor in flatten((event.args, event.kwargs))]
        if not self._saw_training:
            # These are the batch, or were made of it.
            for _, tensor in flatten((arguments, event.fields)):
                trace.mark(tensor, Origin())
        elif self._unseen_since.severed:
            for tensor in arguments:
                if tensor.is_floating_point() and trace.find(tensor) is None:
                    trace.mark(tensor, self._unseen_since)

    def note_return(self, event: RootReturn) -> None:
        if (trace := self.trace) is None:
            return
        if event.mode is Mode.EVAL and event.module.training:
            self._unseen_since.add(trace.origin_of(tensor for _, tensor in flatten(event.output)))

    def note_loss(self, outputs: Sequence[object]) -> None:
        if (trace := self.trace) is None:
            return
        self._passes_left -= 1
        self._passes_traced += 1
        if not self._calls:
            self.blind_spot = _COMPILED
            return
        origin = trace.origin_of(tensor for tensor in outputs if isinstance(tensor, Tensor))
        origin.add(trace.escaped)
        self._collect(trace, origin)
        self._use_inputs(trace, origin)
        self.traced.update(trace.parameters)

    def _collect(self, trace: Trace, origin: Origin) -> None:
        self.ran.update(trace.members(trace.ran))
        for cut, bits in origin.severed.items():
            for param in trace.members(bits):
                if cut not in (cuts := self.cuts.setdefault(param, [])):
                    cuts.append(cut)

    def _use_inputs(self, trace: Trace, origin: Origin) -> None:
        self.given_inputs.update(trace.input_names)
        self.used_inputs.update(
            name for bit, name in enumerate(trace.input_names) if origin.inputs >> bit & 1
        )
