"""The ways to a bad micro-batch's origin, in the order in which they are tried."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from torch import Tensor

from hyperhooks._torch import Unavailable
from hyperhooks.collector.context import Context
from hyperhooks.events import RunState
from hyperhooks.hooks.nan import causes, compiled, graph
from hyperhooks.hooks.nan.causes import Cause, NoOrigin, Origin
from hyperhooks.hooks.nan.entries import Link, Segment
from hyperhooks.hooks.nan.graph import Sighting
from hyperhooks.hooks.nan.playback import Playback
from hyperhooks.hooks.nan.player import why_unplayable
from hyperhooks.hooks.nan.rerun import Rerun
from hyperhooks.hooks.nan.tape import Tape
from hyperhooks.tensors.sandbox import Sandbox

_GOES_ON = "the run goes on, so its code was not run again"


class Search:
    traces_every_step = False

    def __init__(self, tape: Tape | None = None) -> None:
        self.tape = tape or Tape()

    def see_loss(self, segment: Segment, loss: Tensor) -> None:
        """The loss is bad, and backward has not yet freed its graph."""
        for entry in segment.entries if segment.graphs else ():
            for _, link in entry.results if entry.graph is not None else ():
                if (real := link.tensor()) is not None:
                    link.held = real.detach()  # for the playback to be compared with
        with contextlib.suppress(Unavailable):
            segment.clue = graph.before_backward(loss, segment.calls)

    def see_gradients(self, segment: Segment, run: RunState) -> None:
        """The loss is finite and gradients are not. The graph's outline lasts as long as the loss does."""
        links = (link for link in reversed(segment.known.values()) if isinstance(link, Link))
        alive = (tensor for link in links if (tensor := link.tensor()) is not None and tensor.requires_grad)
        loss = next((tensor for tensor in alive if tensor.numel() == 1), None)
        # A reduction over ranks makes every rank's graph look guilty.
        if loss is not None and segment.norms is not None and run.world_size == 1:
            with contextlib.suppress(Unavailable):
                segment.clue = graph.after_backward(loss, segment.norms, segment.calls)

    def end_step(self, carry: bool) -> None:
        self.tape.end_step(carry)

    def without_harm(self, segment: Segment | None, context: Context, unsafe: str = "") -> Origin:
        """All that can be found without running the user's code."""
        reason = unsafe or ("the micro-batch that went bad is not known" if segment is None else "")
        in_compiled_code = False
        if segment is not None and not reason:
            try:
                if origin := self._by_playback(segment, context):
                    return origin
            except NoOrigin as error:
                reason, in_compiled_code = str(error), isinstance(error, compiled.InCompiledCode)
        if segment is not None and segment.clue is None and not segment.bad_loss:
            self.see_gradients(segment, context.run)
        sighting = segment.clue if segment is not None and isinstance(segment.clue, Sighting) else None
        origin = causes.origin_at_sight(segment, sighting, context.run, reason or _GOES_ON)
        return replace(origin, in_compiled_code=in_compiled_code)

    def _by_playback(self, segment: Segment, context: Context) -> Origin | None:
        only_loss_code = not (segment.graphs or any(entry.inside for entry in segment.entries))
        if reason := why_unplayable(context.run, only_loss_code):
            snapshot = segment.bad_forward if segment.bad_loss else segment.bad_backward
            if snapshot and (origin := compiled.find_origin(snapshot.as_segment(segment.loss), (), context)):
                return origin
            raise NoOrigin(segment.unplayable or reason)
        if segment.graphs:
            return compiled.find_origin(segment, self.tape.needed_by(segment), context)
        return Playback(Sandbox()).find(segment, self.tape.needed_by(segment), context)

    def by_rerun(
        self, segment: Segment, known: Origin, weights: dict[int, Tensor], context: Context
    ) -> Origin:
        """`weights` are those of the bad step, where an update has changed them since."""
        try:
            if obstacle := why_unplayable(context.run):
                raise NoOrigin(known.detail or obstacle)
            if origin := Rerun(weights).find(segment, self.tape.needed_by(segment), context):
                return origin
            reason = "it did not come again in a replay" + ", which runs uncompiled" * bool(segment.graphs)
        except NoOrigin as error:
            reason = str(error)
        return replace(known, detail=reason) if known.cause is Cause.UNKNOWN else known
