"""The running code's variables by name, for state that no model or optimizer leads to."""

from __future__ import annotations

from typing import Any

from hyperhooks.events.source import frames, is_library
from hyperhooks.objects import class_name
from hyperhooks.runtime.stack import variables


def variables_in_scope() -> dict[str, Any]:
    """Those of the user's own code, innermost first, and then each library's `self`, named by its class."""
    own: dict[str, Any] = {}
    receivers: dict[str, Any] = {}
    for frame in frames():
        if is_library(frame.f_code.co_filename):
            if frame.f_code.co_varnames[:1] == ("self",):
                receiver = variables(frame).get("self")
                receivers.setdefault(class_name(receiver), receiver)
            continue
        for name, value in [*variables(frame).items(), *dict.items(frame.f_globals)]:
            if type(name) is str and name[:2] != "__" and own.setdefault(name, value) is not value:
                own.setdefault(f"{frame.f_code.co_name}.{name}", value)
    return own | {name: value for name, value in receivers.items() if name not in own}
