"""What values a prediction can take at all, and whether every term of a loss counts."""

from __future__ import annotations

import math
from typing import NamedTuple

from hyperhooks.trace.graph import Trace
from hyperhooks.trace.ops import REORDERS, Op

DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_KEEPS_RANGE = REORDERS | {"mean", *(f"{kind}_pool{n}d" for kind in ("avg", "adaptive_avg") for n in "123")}
_RANGES = {
    **dict.fromkeys(("sigmoid", "hardsigmoid", "softmax"), (0.0, 1.0)),
    **dict.fromkeys(("tanh", "softsign", "cosine_similarity"), (-1.0, 1.0)),
    **dict.fromkeys(("relu", "softplus", "exp"), (0.0, math.inf)),
    **dict.fromkeys(("log_softmax", "log_sigmoid", "logsigmoid"), (-math.inf, 0.0)),
    "relu6": (0.0, 6.0),
    "gelu": (-0.17, math.inf),
    "silu": (-0.28, math.inf),
    "mish": (-0.31, math.inf),
}
_SELECTS = ("mul", "where", "getitem", "masked_fill", "masked_select", "setitem", "nanmean", "index_select")


class Reach(NamedTuple):
    low: float
    high: float
    op: Op
    """The activation that sets these limits."""

    def squashed(self) -> Reach:
        """The range after a sigmoid."""
        return Reach((1 + math.tanh(self.low / 2)) / 2, (1 + math.tanh(self.high / 2)) / 2, self.op)


def reach_of(prediction: Op) -> Reach | None:
    """The range of values that a prediction can take. None if nothing is known to limit it."""
    op = prediction.producer(_KEEPS_RANGE)
    if op.name == "sigmoid" and op.inputs and (inner := reach_of(op.inputs[0])):
        return inner.squashed()
    if op.name == "hardtanh" and op.traced:
        return Reach(op.setting(1, "min_val", -1.0), op.setting(2, "max_val", 1.0), op)
    is_product = op.name in ("matmul", "mm", "linear") and len(op.inputs) == 2
    if is_product and all(side.producer().name == "normalize" for side in op.inputs):
        return Reach(-1.0, 1.0, Op("product of unit vectors", site=op.site))
    return Reach(*_RANGES[op.name], op) if op.name in _RANGES else None


def users_of(trace: Trace, op: Op) -> list[Op]:
    """The operators between `op` and the loss, in their order."""
    on_the_way, found = set(trace.loss_ops), {op: None}
    for other in trace.ops:
        if other in on_the_way and any(item in found for item in other.inputs):
            found[other] = None
    return list(found)[1:]


def may_be_masked(trace: Trace, loss: Op) -> bool:
    """Whether the script may leave terms out, as it would those of a value that marks a missing target."""
    if loss.name.startswith("binary") and any(len(weights.shape) > 1 for weights in loss.inputs[2:]):
        return True
    for op in users_of(trace, loss):
        has_terms = any(other.needs_grad and math.prod(other.shape) > 1 for other in op.inputs)
        if has_terms and op.name in _SELECTS and any(not other.needs_grad for other in op.inputs):
            return True
    return False


def field_like(trace: Trace, target: Op) -> str:
    """The field of the batch that a target seems to be, as far as its shape tells."""
    if given := next((op.given for op in target.chain(REORDERS) if op.given), None):
        return given.name
    inputs = [item.shape for item in trace.fields]
    alike = [item for item in trace.batch.fields.values() if math.prod(item.shape) == math.prod(target.shape)]
    alike = [item for item in alike if item.shape not in inputs]
    return alike[0].name if len(alike) == 1 else "target"
