"""Watches torch's pipeline schedules, which reduce and scale gradients after backward."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from hyperhooks.events import GradientsReduced
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def install(runtime: Runtime) -> None:
    updates, run = runtime.updates, runtime.run

    def before(*_: Any, **__: Any) -> int:
        run.in_schedule = run.is_pipelined = True
        return run.backwards

    def failed(_: int) -> None:
        run.in_schedule = False

    def after(backwards: int, _: Any) -> None:
        run.in_schedule = False
        if run.backwards > backwards:
            norms = updates.measure_all()
            runtime.emit(GradientsReduced(*runtime.steps.stamp(), norms))
            updates.await_update(norms)

    def patch(schedules: Any) -> None:
        for kind in (schedules.PipelineScheduleSingle, schedules.PipelineScheduleMulti):
            observe(runtime, kind, "step", before, after, failed)

    when_imported(runtime, {"torch.distributed.pipelining.schedules": patch}, GradientsReduced)
