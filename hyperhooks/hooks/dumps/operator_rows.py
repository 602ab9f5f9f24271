"""How an operator's rows are named."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from hyperhooks.config import Settings
from hyperhooks.events.operators import Operator
from hyperhooks.hooks.stats import name_filter
from hyperhooks.tensors.nested import flatten

Place = tuple[str, str, int, str, str | None]
"""Name, root, call, parent module and source line."""


class OperatorNames:
    """`module/operator`, and in backward `module/Node.operator`. Each name counts its own calls, so an
    extra operator renumbers nothing but its namesakes in the same module.
    """

    def __init__(self, settings: Settings) -> None:
        self._chooses = name_filter(settings.names)
        self._unwanted = {"forward": True, "backward": False, "both": None}[settings.direction]
        self._step = self._micro = -1
        self._names: dict[tuple[str, str | None, str, str], str] = {}
        self._calls: dict[tuple[str, str], int] = {}

    def place(self, event: Operator) -> Place | None:
        """None for an operator that the settings do not choose. Call it once for each event."""
        step, micro, site = event.step, event.micro, event.site
        if site is None:
            return None
        root, module, forward, lines = site
        key = (module, event.node, event.operator, forward)
        name = self._names.get(key)
        if name is None:
            name = self._names[key] = self._name(*key)
        if not name:
            return None
        if step != self._step or micro != self._micro:
            self._step, self._micro, self._calls = step, micro, {}
        counted = (root.name, name)
        call = self._calls[counted] = self._calls.get(counted, -1) + 1
        return name, counted[0], call, module, lines.nearest

    def _name(self, module: str, node: str | None, operator: str, forward: str) -> str:
        """Empty if it is not chosen. A pattern for a forward operator chooses its backward too."""
        name = f"{module}/{operator}" if node is None else f"{module}/{node}.{operator}"
        chosen = self._chooses is None or self._chooses(name) or self._chooses(f"{module}/{forward}")
        return name if chosen and (node is not None) is not self._unwanted else ""


def operator_tensors(event: Operator, inputs: bool, outputs: bool) -> list[tuple[str, str, Tensor]]:
    """The kind and slot of each tensor that an operator took or made."""
    kind = "output" if event.node is None else "grad_output"
    result: Any = event.result
    found = []
    if inputs:
        earlier = {id(tensor): copy for tensor, copy in event.overwritten if copy is not None}
        for slot, tensor in (*flatten(event.args), *flatten(event.kwargs)):
            found.append(("input", slot, earlier.get(id(tensor), tensor)))
    if outputs:
        made = [tensor for tensor, _ in event.overwritten] if result is None else result
        found += [(kind, slot, tensor) for slot, tensor in flatten(made)]
    return found
