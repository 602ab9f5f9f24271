"""The base of checks that look closely at the first steps, and then sleep until the run changes."""

from __future__ import annotations

from hyperhooks.collector.context import Context
from hyperhooks.events import Hook, RunState, StepStart, Wake

PASSED_OVER = "the script made many short-lived models or optimizers, and only some of them were checked"


class DeepCheck(Hook):
    steps = 4
    """How many updates it watches after a wake."""
    passes = 256
    """The same in backward passes, since a run may never update."""
    wakes_on = frozenset({"start", "model", "optimizer", "unfreeze"})

    def __init__(self) -> None:
        self._has_woken = False
        self._last_step = self._last_pass = 0

    def begin(self, event: Wake, context: Context) -> None:
        """A spell of watching starts."""

    def rest(self, context: Context) -> None:
        """It is over, or a wake was none of this check's business."""
        context.sleep()

    def is_watching(self, run: RunState) -> bool:
        return run.steps < self._last_step and run.backwards < self._last_pass

    def on_wake(self, event: Wake, context: Context) -> None:
        run = context.run
        if (event.reasons & self.wakes_on and not event.routine) or not self._has_woken:
            self._has_woken = True
            self._last_step, self._last_pass = run.steps + self.steps, run.backwards + self.passes
            self.begin(event, context)
        elif event.reasons & self.wakes_on:
            context.withdraw(PASSED_OVER)
        self.rest_if_done(context)

    def on_step_start(self, event: StepStart, context: Context) -> None:
        self.rest_if_done(context)

    def rest_if_done(self, context: Context) -> bool:
        done = not self.is_watching(context.run)
        if done:
            self.rest(context)
        return done


def hidden_gradients(run: RunState) -> str | None:
    """Why `.grad` says nothing true about this run, if it does not."""
    return next(filter(None, (root.hidden_gradients for root in run.roots)), None)
