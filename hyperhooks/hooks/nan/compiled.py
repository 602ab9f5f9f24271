"""Plays a tape that has compiled graphs on it, and holds the result against the real tensors.

Compiled code is not the graph's own arithmetic: it fuses, simplifies, and may have bugs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.modes import no_dispatch
from hyperhooks.collector.context import Context
from hyperhooks.events.graphs import Values
from hyperhooks.events.source import first_line
from hyperhooks.hooks.nan.causes import Cause, NoOrigin, Origin
from hyperhooks.hooks.nan.entries import Entry, Kept, Link, Segment
from hyperhooks.hooks.nan.fused import FusingSandbox
from hyperhooks.hooks.nan.pieces import Piece
from hyperhooks.hooks.nan.playback import Playback
from hyperhooks.hooks.nan.tracer import Birth, Taint
from hyperhooks.hooks.nan.values import address_of, count_bad, is_unchanged
from hyperhooks.tensors.autocast import autocast_restored
from hyperhooks.tensors.unwrap import readable, unobserved

_CONTRADICTED = "the real run has finite values where this puts bad ones"
_NOT_AGAIN = (
    "it did not come again when the compiled graph was run operator by operator, so suspect the compiler"
)


class InCompiledCode(NoOrigin):
    """The origin is, or may be, in a model's graph."""


def find_origin(segment: Segment, earlier: Sequence[Segment], context: Context) -> Origin | None:
    """None if it lies in eager code that is not on the tape."""
    playback = _GraphPlayback(spares_overflows=False)
    origin = playback.find(segment, earlier, context)
    if playback.met_fusible_overflow and (origin is None or origin.cause is Cause.OVERFLOW):
        other = _GraphPlayback(spares_overflows=True).find(segment, earlier, context)
        if other is not None and (origin is None or other.cause is not Cause.OVERFLOW):
            return _doubted(
                other, "float16 overflows before that, but only where its operators are not fused"
            )
    if origin is None and (reason := playback.why_not_found(segment)):
        raise InCompiledCode(reason)
    return origin


def _doubted(origin: Origin, reason: str) -> Origin:
    detail = f"This is not sure, since the code is compiled: {reason}."
    return replace(origin, detail=detail, is_exact=False, is_guess=True, in_compiled_code=True)


class _GraphPlayback(Playback):
    def __init__(self, spares_overflows: bool) -> None:
        self._fusing = FusingSandbox(spares_overflows)
        super().__init__(self._fusing)
        self._failure = ""
        self._has_missed_bad_output = False
        self._contradicted: set[Birth] = set()
        self._sound_weights: set[int] = set()
        self._with_sound_gradient: set[int] = set()
        """The ids of these weights' stand-ins."""

    @property
    def met_fusible_overflow(self) -> bool:
        return self._fusing.met_fusible_overflow

    def find(self, segment: Segment, earlier: Sequence[Segment], context: Context) -> Origin | None:
        norms = segment.norms.by_parameter if segment.norms is not None and segment.norms.readable else {}
        self._sound_weights = {id(param.tensor) for param, norm in norms.items() if math.isfinite(norm)}
        try:
            with autocast_restored():
                origin = super().find(segment, earlier, context)
        except NoOrigin as error:
            if segment.has_compiled_model:
                raise InCompiledCode(segment.unplayable or str(error)) from None
            raise
        if origin is None or origin.taint is None:
            return None
        doubt = self._doubt(origin.cause, origin.taint, segment)
        return _doubted(origin, doubt) if doubt else origin

    def _doubt(self, cause: Cause, taint: Taint, segment: Segment) -> str:
        if taint.birth in self._contradicted:
            return _CONTRADICTED
        changed = (buffer for buffer, version in segment.buffers if not is_unchanged(buffer, version))
        if cause is Cause.WEIGHT and taint.address in set(map(address_of, changed)):
            return "the buffer has been written to since the graph read it"
        if cause is Cause.OVERFLOW and taint.birth.place.node is not None and self._has_guessed_gradients:
            return "the gradient that came into the graph is not known"
        return ""

    def why_not_found(self, segment: Segment) -> str:
        """Empty if the model's graphs have been cleared, and it has eager code that may be to blame."""
        if not segment.has_compiled_model:
            return ""
        if reason := segment.unplayable or self._failure:
            return reason
        if self._has_missed_bad_output:
            return _NOT_AGAIN
        if _has_untaped_model_code(segment):
            return ""
        if self._has_gap or None in segment.seeds:
            return "the compiled graph does not make it, and some of the loss code was not recorded"
        return _NOT_AGAIN + ("" if segment.bad_loss else ", or a gradient hook")

    def _follow(self, segment: Segment) -> Taint | None:
        self._has_gap |= any(link.untaped for entry in segment.entries for _, link in entry.results)
        return super()._follow(segment)

    def _exits(self) -> list[Tensor]:
        """A NaN that one block hands on may do no harm. The last block's is nearest to the loss."""
        return super()._exits()[::-1]

    def _results(self, entry: Entry) -> dict[str, Tensor]:
        results = super()._results(entry)
        for slot, link in entry.results if entry.graph is not None else ():
            if slot in results:
                self._compare(results[slot], link)
        return results

    def _call_graph(self, entry: Entry, args: list[Any]) -> Any:
        assert entry.graph is not None
        self._fusing.fuses = entry.graph.by_inductor
        self._fusing.draws_as_inductor = not entry.graph.has_eager_draws
        try:
            with autocast_restored():
                return entry.graph.play(args, entry.site, self._in_piece if self._differentiates else None)
        finally:
            self._fusing.fuses = self._fusing.draws_as_inductor = False

    def _note_failure(self, entry: Entry, error: Exception) -> None:
        if entry.graph is not None and entry.graph.root is not None:
            self._failure = self._failure or f"the replay failed: {first_line(error)}"

    def _in_piece(self, steps: Callable[[Values], Values], given: Values) -> Values:
        return Piece(steps, self._fusing, self._save, self._unseen_copy).run(given)

    def _unseen_copy(self, tensor: Tensor) -> Tensor:
        with no_dispatch():
            copy = tensor.clone()
        self._tracer.pass_on(tensor, copy)
        return copy

    def _compare(self, played: Tensor, link: Link) -> None:
        taint = self._tracer.taint_of(played)
        with unobserved():
            real = link.tensor() if link.held is None else link.held
            values = None if real is None or not is_unchanged(real, link.version) else readable(real)
            if values is None or values.shape != played.shape or values.layout is not torch.strided:
                return
            if taint is None:
                self._has_missed_bad_output |= any(count_bad(values)) and not any(count_bad(played))
            elif bool((values.isfinite() & ~played.isfinite()).any()):
                self._contradicted.add(taint.birth)

    def _stand_in(self, weight: Tensor) -> Tensor:
        stand_in = super()._stand_in(weight)
        if id(weight) in self._sound_weights:
            self._with_sound_gradient.add(id(stand_in))
        return stand_in

    def _take_gradient(self, leaf: Tensor) -> None:
        if id(leaf) in self._with_sound_gradient:
            if leaf.grad is not None and (taint := self._tracer.taint_of(leaf.grad)) is not None:
                self._contradicted.add(taint.birth)
            leaf.grad = None
        super()._take_gradient(leaf)

    def _rank(self, taint: Taint) -> tuple[bool, int]:
        return taint.birth in self._contradicted, taint.birth.order


def _has_untaped_model_code(segment: Segment) -> bool:
    def is_from_eager_code(kept: Kept) -> bool:
        return not kept.path and (kept.computed or any(count_bad(kept.value)))

    links = (link for entry in segment.entries for _, link in entry.results)
    return any(link.untaped for link in links) or any(map(is_from_eager_code, segment.kept))
