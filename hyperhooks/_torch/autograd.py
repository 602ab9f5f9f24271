"""The autograd engine, and the nodes of its graph."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.lookup import Name, Unavailable, attribute, declare, function, is_available, query

Node = Any

RUN_BACKWARD = Name("torch.autograd._engine_run_backward")
_ENGINE = Name("torch.autograd.Variable._execution_engine")

set_grad_enabled = function("torch._C._set_grad_enabled", torch.set_grad_enabled)
next_node_number = query("torch.autograd._get_sequence_nr")
"""Each thread numbers the nodes that it makes, counting up."""
running_node = query("torch._C._current_autograd_node")
backward_task = query("torch._C._current_graph_task_id")
"""-1 outside backward. A backward inside another has a number of its own."""
keeps_graph = function("torch._C._autograd._get_current_graph_task_keep_graph")

NODE_NUMBER = Name("torch._C._functions.MulBackward0._sequence_nr")
_number = attribute("torch._C._functions.MulBackward0._sequence_nr")
_metadata = attribute("torch.autograd.graph.Node._input_metadata")
_SAVED = declare("torch.autograd.graph.Node._saved_").rpartition(".")[2]
_RAW_SAVED = declare("torch.autograd.graph.Node._raw_saved_").rpartition(".")[2]
_PRODUCT_OPERAND = Name(f"torch._C._functions.MulBackward0.{_RAW_SAVED}self")
_UNPACK_HOOK = Name("torch._C._autograd.SavedTensor.unpack_hook")
SHOWS_UNPACK_HOOKS = _UNPACK_HOOK.exists()
_packed_data = function("torch._C._autograd.SavedTensor.data")
READS_WITHOUT_UNPACKING = is_available(_packed_data)
"""An older torch can only unpack a saved tensor, and under checkpointing that would run the recompute."""


def _in_backward_by_task() -> bool:
    return bool(backward_task() != -1)


def _in_backward_by_node() -> bool:
    return running_node() is not None


in_backward = _in_backward_by_task if is_available(backward_task) else _in_backward_by_node


def running_function() -> FrameType | None:
    """The frame of the innermost `forward` of an `autograd.Function` that is running."""
    frame = sys._getframe(1)
    while (caller := frame.f_back) is not None:
        if caller.f_code.co_name == "apply" and caller.f_globals is vars(torch.autograd.function):
            return frame if frame.f_code.co_name != "backward" else None
        if frame.f_code.co_name == "forward" and frame.f_code.co_varnames[:1] == ("ctx",):
            return frame  # in torch 2.16 `apply` is native, and has no frame
        frame = caller
    return None


# `autograd.Function.forward` turns forward-mode grad off too, which `no_grad` does not.
is_outside_function = query("torch._C._is_fwd_grad_enabled", lambda: running_function() is None)


def in_function_forward() -> bool:
    """Whether an `autograd.Function` is running forward, as in the first pass of reentrant checkpointing."""
    return not (is_outside_function() or torch.is_inference_mode_enabled())


def is_checkpointing() -> bool:
    """Whether the running `autograd.Function` only runs ordinary code now, and again in backward."""
    frame = running_function()
    return frame is not None and "checkpoint" in str(frame.f_globals.get("__name__"))


def after_this_backward(callback: Callable[[], None]) -> None:
    _ENGINE.get().queue_callback(callback)


def node_inputs(node: Node) -> list[Node]:
    return [earlier for earlier, _ in node.next_functions if earlier is not None]


def operand_nodes(node: Node) -> list[Node | None]:
    """One for each operand, in order: None if it needs no gradient."""
    return [earlier for earlier, _ in node.next_functions]


def is_leaf_node(node: Node) -> bool:
    """Whether it only accumulates the gradient of its `variable`."""
    return type(node).__name__ == "AccumulateGrad"


def nearest_first(
    outputs: Iterable[Node | None], enters: Callable[[Node], bool] | None = None, most: float = math.inf
) -> Iterator[Node]:
    """These nodes and those that feed them, breadth first.

    It goes on behind a node only if it `enters` it, and behind the nearest `most` of them.
    """
    found = dict.fromkeys(node for node in outputs if node is not None)
    queue = list(found)
    for node in queue:
        yield node
        if most > 0 and node.next_functions and (enters is None or enters(node)):
            most -= 1
            for earlier in node_inputs(node):
                if earlier not in found:
                    found[earlier] = None
                    queue.append(earlier)


def nodes_behind(
    outputs: Iterable[Node | None], enters: Callable[[Node], bool] | None = None, most: float = math.inf
) -> list[Node]:
    """The nodes of `nearest_first`, with leaves first and the rest in the order of the forward pass."""
    nodes = nearest_first(outputs, enters, most)
    return sorted(nodes, key=lambda node: -1 if is_leaf_node(node) else node_number(node))


@cache
def _operator_name(class_name: str) -> str:
    return re.sub("(?<=[a-z0-9])(?=[A-Z])", "_", re.sub(r"Backward\d*$", "", class_name)).lower()


def operator_of(node: Node) -> str:
    """`log_softmax` for a LogSoftmaxBackward0. An `autograd.Function` keeps its class's name."""
    return type(node).__name__ if is_custom(node) else _operator_name(type(node).__name__)


def node_number(node: Node) -> int:
    return int(_number(node)())


def result_shape(node: Node, number: int = 0) -> tuple[int, ...] | None:
    try:
        return tuple(_metadata(node)[number].shape)
    except (IndexError, RuntimeError):  # no such result, or a nested one
        return None
    except Unavailable:
        if is_custom(node):  # these may lack it
            return None
        raise


def is_custom(node: Node) -> bool:
    """Whether it stands for an `autograd.Function`, as a compiled graph's does."""
    return isinstance(node, torch.autograd.function.FunctionCtx)


def _field(node: Node, name: str) -> Any:
    try:
        return getattr(node, name)
    except AttributeError:
        raise Unavailable(f"torch._C._functions.{type(node).__name__}.{name}") from None


def saved_setting(node: Node, name: str) -> Any:
    """A number or a size that the node has saved, such as `dim`."""
    return _field(node, _SAVED + name)


@dataclass
class HookedNodes:
    """Which nodes may have been made under saved-tensor hooks. torch 2.8 does not tell, so a probe does."""

    followed: bool = False
    depth: int = 0
    end: int = 0
    """The number of the first node after the latest block of hooks."""


HOOKED_NODES = HookedNodes()


def _may_have_hook(node: Node, raw: Any) -> bool:
    if SHOWS_UNPACK_HOOKS:
        return raw.unpack_hook is not None
    if not HOOKED_NODES.followed:
        raise Unavailable(_UNPACK_HOOK.path)
    return HOOKED_NODES.depth > 0 or node_number(node) < HOOKED_NODES.end


def saved_tensor(node: Node, name: str) -> Tensor | None:
    """None if it is freed, or if reading it would run a hook, as for a recompute or a reload."""
    try:
        raw = _field(node, _RAW_SAVED + name)
        if isinstance(raw, tuple) or _may_have_hook(node, raw):
            return None
        tensor: Tensor | None = _field(node, _SAVED + name)
    except RuntimeError:
        return None
    return tensor


@cache
def saved_names(kind: type) -> list[str]:
    """Of the tensors that nodes of this class save."""
    _PRODUCT_OPERAND.get()  # or nodes would seem to save nothing
    return [name.removeprefix(_RAW_SAVED) for name in dir(kind) if name.startswith(_RAW_SAVED)]


def held_tensors(node: Node) -> Iterator[Tensor]:
    """All whose memory the node keeps. See `READS_WITHOUT_UNPACKING`."""
    kind: type = type(node)
    for name in saved_names(kind):
        unpacked = "saved_tensors" if is_custom(node) else _SAVED + name
        value = _field(node, _RAW_SAVED + name if READS_WITHOUT_UNPACKING else unpacked)
        for item in value if isinstance(value, (tuple, list)) else [value]:
            data = item.data if READS_WITHOUT_UNPACKING and item is not None else item
            if isinstance(data, Tensor):
                yield data
