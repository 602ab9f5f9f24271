"""Watches Dynamo once the script imports it: the graphs that it makes, and the edges of compiled code."""

from __future__ import annotations

import contextlib
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

from hyperhooks._torch import Unavailable
from hyperhooks._torch.autograd import in_backward
from hyperhooks._torch.dynamo import MODULE_VARIABLES, OUTPUT_GRAPH
from hyperhooks._torch.tracing import DYNAMO, ENTER_COMPILED_CODE
from hyperhooks.runtime.compiled.regions import watch_backends, watch_module_calls
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_UNSEEN = "compiled code ran no graph that was seen: it was compiled before `attach`, or fell back to eager"


def _watch_edges(runtime: Runtime) -> None:
    """torch sets its frame callback on the way in, and puts it back from the same frame on the way out."""
    calls = runtime.calls
    entered: FrameType | None = None
    graphs_before = 0

    def at_edge(callback: Any) -> None:
        nonlocal entered, graphs_before
        if entered is None and (callback is None or in_backward()):
            return
        frame: Any = sys._getframe()
        while frame.f_globals["__name__"].startswith("hyperhooks."):
            frame = frame.f_back
        if frame is entered:
            entered = None
            calls.set_in_compiled_code(False)
            if calls.graphs_run == graphs_before:
                calls.tell_hidden(_UNSEEN)
        elif entered is None or not _is_running(entered, frame):
            entered, graphs_before = None if callback is None else frame, calls.graphs_run
            calls.set_in_compiled_code(entered is not None)

    observe(runtime, *ENTER_COMPILED_CODE.place(), at_edge)
    calls.sees_edges = True


def _is_running(outer: FrameType, frame: FrameType | None) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is outer


def install(runtime: Runtime) -> None:
    def patch(watch: Any) -> Any:
        def on_import(_: Any) -> None:
            with contextlib.suppress(Unavailable):  # the checks then say that compiled code was not seen
                watch(runtime)

        return on_import

    watches = {DYNAMO: _watch_edges, OUTPUT_GRAPH: watch_backends, MODULE_VARIABLES: watch_module_calls}
    when_imported(runtime, {name: patch(watch) for name, watch in watches.items()})
