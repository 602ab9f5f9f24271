"""Plays a tape forward and backward under the tracer. `playback` and `rerun` are its two kinds."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hyperhooks._torch.modes import no_dispatch
from hyperhooks.collector.context import Context
from hyperhooks.events import Hook, RunState
from hyperhooks.events.keepers import KEEPERS
from hyperhooks.events.operators import Operator, called_from
from hyperhooks.events.source import first_line
from hyperhooks.hooks.nan.causes import NoOrigin, Origin, origin_of
from hyperhooks.hooks.nan.entries import Entry, Kept, Link, Segment, rebuild
from hyperhooks.hooks.nan.tracer import Taint, Tracer
from hyperhooks.hooks.nan.values import is_unchanged
from hyperhooks.tensors.autocast import autocast_as, autocast_restored
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import PLAIN_TYPES, unobserved

_STAND_IN = "_hyperhooks_stand_in"


def why_unplayable(run: RunState, only_loss_code: bool = False) -> str | None:
    for root in run.roots:
        classes = {kind.__name__ for _, module in root.named_modules() for kind in type(module).__mro__}
        tensors = [param.tensor for param in root.parameters]
        keepers = {KEEPERS[id(tensor)] for tensor in tensors if id(tensor) in KEEPERS}
        names = {type(tensor).__name__ for tensor in tensors}
        if (
            "FullyShardedDataParallel" in root.wrappers
            or not (only_loss_code or all(keeper.is_replayable for keeper in keepers))
            or "FSDPModule" in classes
            or {"DTensor", "FlatParameter"} & names
        ):
            return "the model is sharded, so a replay would start collectives"
        if any(t is not None and t.requires_grad and type(t) not in PLAIN_TYPES for t in tensors):
            return "the model trains tensors of a special class, which a replay might change"
    return None


def is_stand_in(tensor: Tensor) -> bool:
    return hasattr(tensor, _STAND_IN)


class Player(Hook):
    """Plays entries forward and backward. A subclass says which entries, and how the run is kept safe."""

    operator_lines = operator_inputs = True

    def __init__(self) -> None:
        self._tracer = Tracer()
        self._made: dict[Link | Kept, Tensor] = {}
        self._stand_ins: dict[int, Parameter] = {}
        self._in_gradients: list[Taint] = []
        self._has_gap = self._has_guessed_gradients = False

    def _safely(self, segment: Segment, context: Context) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def _plays(self, entry: Entry) -> bool:
        raise NotImplementedError

    def _set_random_state(self, device: torch.device, state: Tensor) -> None:
        raise NotImplementedError

    def on_operator(self, event: Operator, context: Context) -> None:
        self._tracer.see(event)

    def find(self, segment: Segment, earlier: Sequence[Segment], context: Context) -> Origin | None:
        if not segment.entries:
            raise NoOrigin("no call of the model was seen, or its inputs were too large to keep")
        if any(k.path and not (k.copied or is_unchanged(k.value, k.version)) for k in segment.kept):
            raise NoOrigin("the step's inputs have since been changed in place")
        try:
            with self._safely(segment, context), autocast_as(()), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for played in (*earlier, segment):
                    self._forward(played)
                taint = self._follow(segment)
                with no_dispatch():
                    return None if taint is None else origin_of(taint, context.run)
        except Exception as error:
            raise NoOrigin(f"the replay failed: {first_line(error)}") from None

    def _follow(self, segment: Segment) -> Taint | None:
        """What has made the loss bad or, by playing backward, the gradients. None if the tape does not."""
        seeds = [self._made[seed] for seed in segment.seeds if seed is not None and seed in self._made]
        exits = self._exits()
        in_loss = next(filter(None, map(self._tracer.taint_of, seeds)), None)
        whole = bool(seeds) and not self._has_gap
        if segment.bad_loss:
            if in_loss is not None and not in_loss.crossed_gap:
                return in_loss
            if whole and in_loss is None:
                return None
            # The tape has a gap, such as an `autograd.Function`. What went into the gap still tells.
            taints = filter(None, map(self._tracer.taint_of, exits))
            return next((taint for taint in taints if not (taint.may_be_mask or taint.crossed_gap)), None)
        if in_loss is not None:
            return None
        if not (whole and all(seed.requires_grad for seed in seeds)):
            # A gradient that is infinite at a pole is so for any gradient in place of the true one.
            others = [item for item in exits if item.requires_grad and self._tracer.taint_of(item) is None]
            self._has_guessed_gradients = bool(others)
            seeds += others
        seeds = [seed for seed in seeds if seed.requires_grad]
        known = {id(self._made.get(seed)): seed.gradient for seed in segment.seeds if isinstance(seed, Link)}
        with unobserved():
            gradients = [
                torch.ones_like(seed) if known.get(id(seed)) is None else known[id(seed)] for seed in seeds
            ]
        if seeds:
            torch.autograd.backward(seeds, gradients, inputs=self._only_leaves())
        born = [taint for taint in self._in_gradients if not taint.crossed_gap]
        return min(born, key=self._rank, default=None)

    def _exits(self) -> list[Tensor]:
        """The results that went on into code that is not on the tape."""
        return [tensor for key, tensor in self._made.items() if isinstance(key, Link) and key.escapes]

    def _rank(self, taint: Taint) -> Any:
        return taint.birth.order

    def _only_leaves(self) -> list[Parameter] | None:
        """Those to which backward is limited. None for all."""
        return None

    def _forward(self, segment: Segment) -> None:
        done_after: dict[int, list[Link]] = defaultdict(list)
        for index, entry in enumerate(segment.entries):
            if self._plays(entry):
                results = self._results(entry)
                for slot, link in entry.results:
                    if slot in results and (link.shape is None or results[slot].shape == link.shape):
                        # A mode of the user's may have chosen the device.
                        self._made[link] = results[slot].to(link.device)
                        if not (link.escapes or link in segment.seeds):
                            done_after[link.last_use].append(link)
            for link in done_after.pop(index, ()):
                self._made.pop(link, None)

    def _results(self, entry: Entry) -> dict[str, Tensor]:
        function: Any = entry.function if entry.model is None else entry.model()
        try:
            args = [rebuild(item, self._value) for item in entry.args]
            kwargs = rebuild(entry.kwargs, self._value)
            for device, state in entry.random_states.items():
                self._set_random_state(device, state)
            place = called_from(sys._getframe(), entry.site)
            with torch.set_grad_enabled(entry.grad_enabled), autocast_as(entry.autocast), place:
                result = function(*args, **kwargs) if entry.graph is None else self._call_graph(entry, args)
                return dict(flatten(result))
        except Exception as error:
            if entry.model is not None:
                raise
            self._note_failure(entry, error)
            return {}  # it may be mere logging; if not, the loss will be missing

    def _call_graph(self, entry: Entry, args: list[Any]) -> Any:
        assert entry.graph is not None
        with autocast_restored():
            return entry.graph.play(args, entry.site, None)

    def _note_failure(self, entry: Entry, error: Exception) -> None:
        pass

    def _value(self, item: Any, path: str) -> Any:
        if isinstance(item, Kept) and item not in self._made:
            self._made[item] = self._made[item.link] if item.link in self._made else self._copy(item)
        if isinstance(item, (Link, Kept)):
            return self._made[item]
        if isinstance(item, torch.Generator):
            return item.clone_state()
        return self._stand_in(item) if isinstance(item, Tensor) else item

    def _copy(self, kept: Kept) -> Tensor:
        with no_dispatch():
            tensor = self._memory_for(kept).requires_grad_(kept.requires_grad)
            if kept.computed:
                self._has_gap = True
                tensor.register_post_accumulate_grad_hook(self._take_gradient)
                tensor = tensor.clone()  # no leaf, so it may be changed in place
        self._tracer.label(tensor, kept)
        return tensor

    def _memory_for(self, kept: Kept) -> Tensor:
        return kept.value.detach().clone()

    def _stand_in(self, weight: Tensor) -> Tensor:
        """A new leaf carries none of the hooks that step optimizers or wake DDP."""
        if id(weight) not in self._stand_ins:
            with unobserved():
                stand_in = Parameter(self._values_of(weight), weight.requires_grad)
            self._stand_ins[id(weight)] = stand_in
            setattr(stand_in, _STAND_IN, True)
            if weight.requires_grad:
                stand_in.register_post_accumulate_grad_hook(self._take_gradient)
        return self._stand_ins[id(weight)]

    def _values_of(self, weight: Tensor) -> Tensor:
        return weight.data

    def _take_gradient(self, leaf: Tensor) -> None:
        if leaf.grad is not None and (taint := self._tracer.taint_of(leaf.grad)) is not None:
            self._in_gradients.append(taint)
        leaf.grad = None  # so that a replay needs no room for a second set
