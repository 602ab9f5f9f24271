import math
from collections.abc import Iterator

from hyperhooks.rules import Blind, Verdict, found, rule
from hyperhooks.trace import Op, Trace
from hyperhooks.trace.model import Shape
from hyperhooks.trace.ops import OPAQUE, RESHAPES
from hyperhooks.trace.reach import DISTANCES

_LIBRARY_LOSSES = frozenset(DISTANCES)
_PAIRINGS = _LIBRARY_LOSSES | {"sub", "mul", "div"}
# A deliberate sum over all pairs weights them, picks among them, or passes them through a hinge or a kernel.
_PLAIN = RESHAPES | _PAIRINGS | {"mean", "sum", "norm", "linalg_norm", "linalg_vector_norm", "pow", "square"}
_PLAIN |= {"abs", "neg", "sqrt", "add", "min", "minimum", "cosh", "log"}


@rule("loss-broadcast", "error", check="loss-shapes", explains=["loss-broadcast"], needs="calls")
def targets_broadcast(trace: Trace, traces: list[Trace]) -> Verdict:
    """Error. Prediction and target have equally many elements in different shapes, such as `(N, 1)` and
    `(N,)`, and broadcast to N times as many. A target that is `(N, N)` through an earlier broadcast counts
    too. Pairwise losses are no fault: those that weight the pairs, pick among them, pass them through a hinge
    or a kernel, or give each side its own new axis.

    Why it matters: every prediction is compared with every target, so the model learns only the batch's
    average.

    Fix: give both one shape, as with prediction.squeeze(-1) or target.view_as(prediction).

    Bad:

        loss = (model(x)[:, :1] - y).square().mean()

    Good:

        loss = (model(x)[:, 0] - y).square().mean()
    """
    # The autograd graph cannot tell torch's own expansion from the script's, so a traced loss has the say.
    has_traced_loss = any(op.traced and op.name in _PAIRINGS for other in traces for op in other.loss_ops)
    is_pairwise = any(op.name == "sub" and _pairs_with_itself(op) for op in trace.loss_ops)
    for op in _plainly_summed(trace):
        if op.name in _PAIRINGS and len(op.inputs) == 2 and (op.traced or not has_traced_loss):
            prediction, target = sorted(op.inputs, key=lambda operand: not operand.needs_grad)
            on_purpose = _pairs_with_itself(op) or (is_pairwise and op.name not in _LIBRARY_LOSSES)
            if not on_purpose and _is_mistake(op, prediction, target):
                return found(
                    f"A prediction of shape {prediction.shape} meets a target of shape {target.shape}, and "
                    f"they broadcast to {_result(op)}.\nThat happens in {trace.describe_loss(op)}.",
                    at=op,
                    model=trace.model_of(op),
                    source=trace.source_of(op),
                    prediction=prediction.shape,
                    target=target.shape,
                )
    makers = (op.producer(RESHAPES | {"div", "mul"}) for op in trace.losses)
    return Blind(trace.hidden) if trace.hidden and any(op.name == OPAQUE for op in makers) else None


def _result(op: Op) -> Shape:
    short, long = sorted((operand.shape for operand in op.inputs), key=len)
    return tuple(map(max, (1,) * (len(long) - len(short)) + short, long))


def _plainly_summed(trace: Trace) -> Iterator[Op]:
    """The ops that reach the loss through nothing but elementwise arithmetic and sums."""
    reached = set(trace.losses)
    for op in filter(reached.__contains__, trace.loss_ops):
        yield op
        constants = [other.shape for other in op.inputs if not other.needs_grad]
        weights_pairs = op.name == "mul" and len(op.shape) > 1 and op.shape in constants
        is_plain = op.name in _PLAIN and not weights_pairs and (op.name != "min" or len(op.inputs) == 2)
        if is_plain or all(math.prod(other.shape) <= 1 for other in op.inputs):
            reached.update(op.inputs)


def _pairs_with_itself(op: Op) -> bool:
    if len(op.inputs) != 2 or not all(operand.needs_grad for operand in op.inputs):
        return False
    first, second = op.inputs
    return first.producer() is second.producer() and math.prod(_result(op)) > math.prod(first.shape)


def _is_mistake(op: Op, prediction: Op, target: Op) -> bool:
    own, other, result = prediction.shape, target.shape, _result(op)
    is_library = op.name in _LIBRARY_LOSSES
    unsqueezed = prediction.inputs[:1] if prediction.name in ("unsqueeze", "getitem") else []
    has_new_axis = any(len(earlier.shape) < len(own) for earlier in unsqueezed)
    if math.prod(own) < 2 or (has_new_axis and (len(own) == len(other) or not op.traced)):
        return False
    if is_library and op.traced and other == result == (own[0], own[0]) and own[1:] == (1,):
        return own[0] > 7  # the target is itself a broadcast, as reward + gamma * next_value can be
    if not math.prod(own) == math.prod(other) < math.prod(result):
        return False
    if len(own) == len(other):
        return is_library and not target.needs_grad
    # Differences between two sets of scores are a ranking loss.
    return is_library or not target.needs_grad or op.name != "sub"
