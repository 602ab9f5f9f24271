"""The base class of every check and recorder."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import cached_property

from hyperhooks.events.detail import Detail
from hyperhooks.events.loop import Mode

DETAIL_OF_HANDLER = {
    "on_module_call": Detail.MODULES,
    "on_module_return": Detail.MODULES,
    "on_output_gradient": Detail.OUTPUT_GRADIENTS,
    "on_function_call": Detail.FUNCTIONS,
    "on_function_return": Detail.FUNCTIONS,
    "on_operator": Detail.OPERATORS,
    "on_compiled_call": Detail.COMPILED,
}


class Hook:
    """Define `on_<event>(self, event, context)` for each event that you want, such as `on_module_return`.

    Handlers run without grad, and what they return is ignored. One that raises turns its hook off.
    """

    checks: Sequence[str] = ()
    """The checks that this hook decides. One that it never decides ends as skipped."""
    modes: Collection[Mode] = (Mode.TRAIN,)
    """The passes that this hook hears of."""
    optional: Collection[str] = ()
    """Handlers that it can do without. If torch cannot give another's event, its checks are skipped."""

    def wants(self, step: int, mode: Mode) -> Detail:
        """The costly events that this hook needs in the coming call: by default, all that it handles."""
        return self._handled

    @cached_property
    def _handled(self) -> Detail:
        wanted = Detail.NONE
        for handler, detail in DETAIL_OF_HANDLER.items():
            if getattr(self, handler, None):
                wanted |= detail
        return wanted
