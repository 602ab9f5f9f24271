"""Notes which layers were in eval mode in the calls that a backward pass has reached."""

from __future__ import annotations

from hyperhooks.capture.models import ModelRecords
from hyperhooks.events import BackwardEnd, Call, Root, RootCall
from hyperhooks.events.source import source_line
from hyperhooks.trace.loop import Forward

_MOST_CALLS = 256


class ForwardModes:
    def __init__(self, models: ModelRecords) -> None:
        self._models = models
        self._calls: dict[Call, Forward] = {}
        self._known: dict[tuple[Root, bool], Forward] = {}
        """By the mode of the called module. Reading those of all layers is too slow for every step."""

    def forget(self) -> None:
        self._known.clear()

    def note_call(self, event: RootCall) -> None:
        if len(self._calls) < _MOST_CALLS:
            self._calls[event.call] = self._forward(event.call.root, event.module.training)

    def _forward(self, root: Root, training: bool) -> Forward:
        if (root, training) not in self._known:
            in_eval, model = self._models.read_modes(root), self._models.model_of(root)
            self._known[root, training] = Forward(model, in_eval, source_line(own_code=True))
        return self._known[root, training]

    def reached_by(self, event: BackwardEnd, is_audited: bool) -> list[Forward]:
        if self._calls:
            noted, self._calls = self._calls, {}
            reached = (call for call in event.calls if call.reached)
            return [noted.get(call) or Forward(self._models.model_of(call.root)) for call in reached]
        if event.calls or not event.norms.parameters:
            return []
        # Inside a compiled function no call can be seen, or the model is known to validate with grad on.
        root = event.norms.parameters[0].root
        training = getattr(root.module, "training", True)
        return [self._forward(root, training)] if is_audited or not training else []
