"""Makes a tape's torch calls again under the tracer, on copies. None of the user's code runs."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.hooks.nan.causes import Cause, Origin
from hyperhooks.hooks.nan.entries import Entry, Kept, Link, Segment
from hyperhooks.hooks.nan.player import Player
from hyperhooks.hooks.nan.values import is_unchanged
from hyperhooks.hooks.nan.weights import spare_host_bytes
from hyperhooks.tensors.origins import ByStorage
from hyperhooks.tensors.sandbox import Sandbox
from hyperhooks.tensors.unwrap import PLAIN_TYPES, readable, storage_of, unobserved


class Playback(Player):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()
        self._sandbox = sandbox
        self._room, self._differentiates = 0, False
        self._held: ByStorage[bool] = ByStorage()

    def find(self, segment: Segment, earlier: Sequence[Segment], context: Context) -> Origin | None:
        origin = super().find(segment, earlier, context)
        return None if origin is not None and origin.cause is Cause.UNTRACED else origin

    @contextlib.contextmanager
    def _safely(self, segment: Segment, context: Context) -> Iterator[None]:
        self._room = spare_host_bytes()
        functions = (entry.function for entry in segment.entries)
        self._differentiates = not segment.bad_loss or any(item is torch.autograd.grad for item in functions)
        pack = self._save if self._differentiates else lambda tensor: None
        saving = torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved)
        with context.aside(self), self._sandbox.on(), saving:
            yield

    def _save(self, tensor: Tensor) -> Tensor:
        # A device that runs out of memory raises, but the host would kill us.
        storage = storage_of(tensor) if tensor.is_cpu else None
        if storage is not None and not (self._sandbox.is_shared(tensor) or self._held.get(tensor)):
            self._held.set(tensor, True)
            self._room -= storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
            if self._room < 0:
                raise MemoryError("its activations do not fit into memory")
        return tensor.detach()

    def _free(self, size: int) -> None:
        self._room += size

    def _plays(self, entry: Entry) -> bool:
        return entry.model is None and entry.site.operator != "register_hook"

    def _set_random_state(self, device: torch.device, state: Tensor) -> None:
        self._sandbox.generator(device).set_state(state)

    def _value(self, item: Any, path: str) -> Any:
        if isinstance(item, Link) and item.untaped and item not in self._made:
            real = item.tensor() if item.held is None else item.held
            if real is not None and is_unchanged(real, item.version):
                self._made[item] = self._model_output(real)
        return super()._value(item, path)

    def _model_output(self, real: Tensor) -> Tensor:
        """The loss code starts from it. Labelled as from outside, it is never taken for an origin."""
        learns = real.is_floating_point()
        leaf = self._copy(
            Kept(real, copied=False, version=None, address=0, requires_grad=learns, computed=False)
        )
        if not learns:
            return leaf
        leaf.register_post_accumulate_grad_hook(self._take_gradient)
        return leaf.clone()

    def _memory_for(self, kept: Kept) -> Tensor:
        return kept.value.clone() if kept.copied or kept.path else self._values_of(kept.value)

    def _copy(self, kept: Kept) -> Tensor:
        _require_plain(kept.value)
        return super()._copy(kept)

    def _values_of(self, weight: Tensor) -> Tensor:
        _require_plain(weight)
        self._sandbox.share(weight)
        return weight.data


def _require_plain(tensor: Tensor) -> None:
    """A subclass's methods are the user's code, and a tensor whose memory was freed must not be read."""
    with unobserved():
        if type(tensor) not in PLAIN_TYPES or readable(tensor) is None:
            raise TypeError("a tensor cannot be read")
