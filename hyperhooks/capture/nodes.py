"""Reads operators from the autograd graph, for code that ran while no function was traced."""

from __future__ import annotations

from bisect import bisect_right
from operator import itemgetter

from torch import Tensor

from hyperhooks._torch.autograd import (
    Node,
    is_custom,
    node_number,
    operand_nodes,
    operator_of,
    result_shape,
    saved_setting,
    saved_tensor,
)
from hyperhooks.capture.facts import read_targets
from hyperhooks.capture.values import plain, saved_integer
from hyperhooks.trace import Op
from hyperhooks.trace.ops import OPAQUE, Slice

_FUNCTION_NAMES = {
    **dict.fromkeys(("unsafe_view", "reshape_alias"), "view"),
    **dict.fromkeys(("slice", "index"), "getitem"),
    "to_copy": "to",
    "rsub": "sub",
    "safe_softmax": "softmax",
    "nll_loss2_d": "nll_loss",
    "native_layer_norm": "layer_norm",
    "native_dropout": "dropout",
    "linalg_vector_norm": "norm",
}


class NodeIndex:
    """The op behind each autograd node of one thread, by the node's number."""

    def __init__(self) -> None:
        self._spans: list[tuple[int, int, Op]] = []
        self._single: dict[int, Op] = {}

    def add_span(self, first: int, end: int, op: Op) -> None:
        """A traced function has made the nodes from `first` up to `end`."""
        self._spans.append((first, end, op))

    def add(self, node: Node, op: Op) -> None:
        self._single[node_number(node)] = op

    def get(self, node: Node) -> Op | None:
        number = node_number(node)
        index = bisect_right(self._spans, number, key=itemgetter(0)) - 1
        if index >= 0 and number < self._spans[index][1]:
            return self._spans[index][2]
        return self._single.get(number)


def _constant(shape: tuple[int, ...]) -> Op:
    return Op("constant", shape=shape, needs_grad=False, traced=False)


def _shape_before_expansion(tensor: Tensor) -> tuple[int, ...]:
    shape = [size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tuple(shape[1:] if shape[:1] == [1] else shape)


def op_of_node(node: Node, inputs: list[Op]) -> Op:
    """`inputs` are the operands that have a gradient. Constants are added where a rule needs their shapes."""
    name = operator_of(node)
    if is_custom(node):
        name = OPAQUE if name.startswith("CompiledFunction") else "function"
    op = Op(_FUNCTION_NAMES.get(name, name), inputs, result_shape(node) or (), traced=False)
    if op.name == "nll_loss":
        ignored = saved_integer(node, "ignore_index")
        read_targets(op, saved_tensor(node, "target"), ignored, saved_tensor(node, "weight"))
    elif name == "gather" and inputs and inputs[0].producer().name == "log_softmax":
        read_targets(op, saved_tensor(node, "index"), None)
    elif name == "slice" and op.shape:
        axis = saved_integer(node, "dim")
        if (size := saved_setting(node, "self_sym_sizes")[axis]) != op.shape[axis]:
            op.slices = (Slice(size, saved_integer(node, "start") % size, op.shape[axis]),)
    elif name in ("mse_loss", "smooth_l1_loss", "huber_loss"):
        op.inputs = [
            other.inputs[0] if other.name == "expand" and other.inputs else other for other in inputs
        ]
        if len(inputs) == 1 and (target := saved_tensor(node, "target")) is not None:
            op.inputs.append(_constant(_shape_before_expansion(target)))
    elif name == "mul" and len(inputs) == 1:
        operands = operand_nodes(node)
        other = saved_tensor(node, "self" if operands[0] is None else "other") if len(operands) == 2 else None
        op.inputs += [] if other is None else [_constant(tuple(other.shape))]
    elif name in ("pow", "abs") and inputs and inputs[0].name == "sub" and len(inputs[0].inputs) == 1:
        _infer_subtrahend(inputs[0], plain(saved_tensor(node, "self")))
    return op


def _infer_subtrahend(difference: Op, values: Tensor | None) -> None:
    """A subtraction saves no operand, but its result shows whether both were vectors."""
    first = difference.inputs[0].producer(frozenset({"expand"}))
    if (
        values is None
        or values.dim() != 2
        or len(values) != values.shape[1]
        or first.shape == difference.shape
    ):
        return
    rest = values - values[:1] - values[:, :1] + values[0, 0]
    if rest.abs().max() <= 1e-3 * values.abs().max():
        difference.inputs = [
            first,
            _constant(first.shape[:1] if len(first.shape) == 2 else (*first.shape, 1)),
        ]
