"""`hyperhooks.save`. It imports nothing until a run is watched, so the call can stay in the code."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from hyperhooks.wiring.session import Session


def save(name: str, tensor: Any) -> None:
    """Record the statistics and values of a tensor, array or number, or of the tensors in a container.

    It does nothing when hyperhooks is off, and nothing inside compiled code.
    """
    torch = sys.modules.get("torch")
    if torch is None or torch.compiler.is_compiling():
        return
    session = getattr(sys.modules.get("hyperhooks.wiring.session"), "_current", None)
    if session is not None and session.runtime.listens() and not session.runtime.replaying:
        session.runtime.shield(_record, session, str(name), tensor)


def _record(session: Session, name: str, value: Any) -> None:
    import torch

    from hyperhooks._torch.autograd import in_backward
    from hyperhooks._torch.tracing import is_being_traced
    from hyperhooks.events import Mode
    from hyperhooks.events.operators import Save
    from hyperhooks.hooks.dumps.saved import SaveHook
    from hyperhooks.hooks.dumps.values import Values
    from hyperhooks.wiring.place import rank_and_world_size

    runtime, settings = session.runtime, session.settings
    if is_being_traced() or (in_backward() and torch.is_grad_enabled()):  # a checkpoint's recompute
        return
    if not runtime.dispatcher.subscribers[Save.handler, Mode.TRAIN]:
        runtime.dispatcher.add(SaveHook(settings, Values("saved", settings.disk_budget_mb)))
    if not runtime.steps.started:
        session.run.rank, session.run.world_size = rank_and_world_size()
    runtime.open_record()
    runtime.emit(Save(*runtime.steps.stamp(), name, value))
