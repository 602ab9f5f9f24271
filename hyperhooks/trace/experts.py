"""Finds the routers of mixture-of-experts layers, by what they do and what stands beside them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from hyperhooks.names import ancestors
from hyperhooks.trace.flow import feeding_loss
from hyperhooks.trace.graph import Trace
from hyperhooks.trace.model import Parameter
from hyperhooks.trace.ops import MATRIX_LAYERS, RESHAPES, Op
from hyperhooks.trace.units import weight_of

CHOOSES = frozenset({"topk", "max", "argmax"})
_KEEPS_SCORES = RESHAPES | {"softmax", "log_softmax", "sigmoid", "add", "mul", "div", "masked_fill", "detach"}


def router_of(choice: Op) -> Parameter | None:
    """The weight of the layer that made the scores."""
    layer = choice.inputs[0].producer(_KEEPS_SCORES) if choice.inputs else choice
    return weight_of(layer) if layer.name in MATRIX_LAYERS else None


def experts_of(choice: Op) -> str | None:
    """Where it picks along the last axis among as many experts as lie near its router: their name.

    They are the numbered children of a module, or the first axis of one fused tensor.
    """
    scores = choice.inputs[0].shape if choice.inputs else ()
    picks_last = choice.shape[: len(scores) - 1] == scores[:-1] and choice.shape != scores
    router = router_of(choice) if len(scores) > 1 and scores[-1] > 1 and picks_last else None
    if router is None or (model := router.model) is None:
        return None
    count, own = scores[-1], ancestors(router.layer_name)
    fused = [p.layer_name or p.name for p in model.parameters if len(p.shape) == 3 and p.shape[0] == count]
    lasts = (name.rpartition(".") for name in model.layers if name.endswith(f".{count - 1}"))
    lists = [name for name, _, _ in lasts if f"{name}.{count}" not in model.layers and name not in own]
    for home in reversed(own[-4:]):
        if near := [name for name in (*fused, *lists) if home in ancestors(name)[-3:]]:
            return near[0]
    return None


@dataclass
class Routing:
    choice: Op
    experts: str
    tokens: np.ndarray
    """For each expert."""

    @property
    def per_token(self) -> int:
        """How many experts each token goes to."""
        return self.choice.shape[-1] if self.choice.name == "topk" else 1


def routings_in(traces: Iterable[Trace]) -> dict[Parameter, Routing]:
    """By the router's weight, with the tokens of all these passes. A choice that is only logged is none."""
    found: dict[Parameter, Routing] = {}
    for trace in traces:
        for op in trace.ops:
            if op.expert_tokens is None or op not in feeding_loss(trace) or not (router := router_of(op)):
                continue
            if router not in found:
                found[router] = Routing(op, experts_of(op) or "", np.zeros_like(op.expert_tokens))
            if op.site == found[router].choice.site:
                found[router].tokens += op.expert_tokens
    return found
