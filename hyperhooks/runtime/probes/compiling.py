"""Stands down before anything is compiled, where Dynamo cannot be told to leave our wrappers alone."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from hyperhooks._torch import Unavailable
from hyperhooks._torch.tracing import skip_frames
from hyperhooks.findings import Lapse
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def install(runtime: Runtime) -> None:
    try:
        skip_frames(lambda: None, "SKIP")
    except Unavailable as error:
        reason = f"{error}, and without it a compiled run cannot be watched"
    else:
        return

    def stand_down(*args: Any, **kwargs: Any) -> None:
        runtime.stand_down(reason)
        runtime.collector.tell_once(reason, f"{reason}. All checks are skipped.")
        runtime.collector.add_lapse("runtime", Lapse("unseen", reason))
        runtime.open_record()
        runtime.stop()

    def look_for_compiled_models() -> None:
        if any(root.compiled for root in runtime.run.roots):
            stand_down()

    observe(runtime, torch, "compile", stand_down)
    runtime.steps.before_first_step.append(look_for_compiled_models)
