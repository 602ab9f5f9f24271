"""What Dynamo holds while it traces, and the graph that it hands to a backend.

Reading must change nothing: to ask a lazy variable for anything, even its class through `isinstance`, would
add a guard and an input to the graph, and so would any comparison of a symbolic size.
"""

from __future__ import annotations

import inspect
import math
import operator
import sys
from typing import Any, NamedTuple

from torch import Tensor

from hyperhooks._torch.lookup import Name
from hyperhooks._torch.tensors import base_of, version_of

OUTPUT_GRAPH = "torch._dynamo.output_graph"
MODULE_VARIABLES = "torch._dynamo.variables.nn_module"
CALL_BACKEND = Name(f"{OUTPUT_GRAPH}.OutputGraph.call_user_compiler")
TRACE_MODULE_CALL = Name(f"{MODULE_VARIABLES}.UnspecializedNNModuleVariable.call_function")

# The functions in a graph, by name.
INLINED_BODIES = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap")
AUTOGRAD_FUNCTION = "autograd_function_apply"
DATA_ATTRIBUTE = "_get_data_attr"
SETS_GRAD_OR_AUTOCAST = frozenset(
    {
        *("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "set_autocast_enabled"),
        *("set_autocast_dtype", "set_autocast_cache_enabled"),
        *("autocast_increment_nesting", "autocast_decrement_nesting"),
    }
)
CHANGES_NO_VALUE = (
    *("_assert", "_check", "sym_constrain_range", "_log_api_usage_once", "_record_function"),
    *("_sdpa_kernel", "_backend_from_string", "_set_sdp_", "clear_autocast_cache"),
    *("register_hook", "retain_grad"),
)
"""Each is the start of a name."""
ACTS_ON_THE_RUN = (
    *("backward", "grad", "set_", "resize_", "resize_as_", "detach_", "record_stream", "share_memory_"),
    *("apply_", "map_", "setattr", "print"),
)
FOREIGN_PARTS = ("torch.distributed", "torch._dynamo", "torch._functorch", "torch._C._functorch")
"""Their functions talk to other ranks, call the user's code, or change the state of the thread."""

_CONTAINERS = ("_base_vt", "_dict_vt", "_tuple_vt", "_list_vt")
_CONSTANTS = (bool, int, float, str)
_MOST_DEPTH = 6


class Variable:
    """A value in the traced code that is, or may yet become, a node of the graph."""

    def __init__(self, variable: Any, tracer: Any) -> None:
        self._variable = variable
        self._node = _inside_body(self._read(), tracer)

    def _read(self) -> Any:
        return getattr(vars(self._variable.unwrap()).get("proxy"), "node", None)

    @property
    def node(self) -> Any:
        return self._node or self._read()


def _inside_body(node: Any, tracer: Any) -> Any:
    """For a result of checkpointed code, the node that made it. Dynamo may replace those that pick it out."""
    while getattr(node, "target", None) is operator.getitem:
        call, index = node.args
        if getattr(getattr(call, "target", None), "__name__", None) not in INLINED_BODIES:
            break
        body = tracer.output.nn_modules[call.args[0].target].graph
        node = body.find_nodes(op="output")[0].args[0][index]
    return node


def contents_of(variable: Any, tracer: Any, depth: int = 0) -> Any:
    """What a traced variable holds, as tuples and dicts of constants and `Variable`s."""
    variable = variable.unwrap()
    fields = vars(variable)
    if "proxy" in fields or not variable.is_realized():
        return Variable(variable, tracer)
    if type(fields.get("value")) in _CONSTANTS:
        return fields["value"]
    if depth > _MOST_DEPTH:
        return None
    holder = next((fields[name] for name in _CONTAINERS if fields.get(name) is not None), variable)
    items, kind = vars(holder.unwrap()).get("items"), fields.get("value_type") or fields.get("tuple_cls")
    if isinstance(items, dict):
        items = {vars(key.vt.unwrap()).get("value"): item for key, item in items.items()}
    elif isinstance(items, list) and hasattr(kind, "_fields"):
        items = dict(zip(getattr(kind, "_fields", ()), items, strict=False))
    elif items is None and hasattr(kind, "__dataclass_fields__"):
        items = tracer.output.side_effects.store_attr_mutations.get(variable)
    if isinstance(items, dict):
        return {key: contents_of(item, tracer, depth + 1) for key, item in items.items()}
    return tuple(contents_of(item, tracer, depth + 1) for item in items) if isinstance(items, list) else None


def source_of(variable: Any) -> str | None:
    """How the compiled frame reaches it, such as `L['self']._modules['head']`."""
    if variable.source is None:
        return None
    name = variable.source.name
    return str(name() if callable(name) else name)  # a method in torch 2.8


def last_node(tracer: Any) -> Any:
    """Of the graph or subgraph that is being traced. In an empty one, a node that marks its start."""
    graph = tracer.output.graph
    return next(iter(reversed(graph.nodes)), graph)


def traced_frames(tracer: Any) -> tuple[tuple[str, int], ...]:
    """The file and line of each frame that is being traced, innermost first."""
    found = []
    while tracer is not None:
        found.append((tracer.f_code.co_filename, tracer.lineno))
        tracer = getattr(tracer, "parent", None)
    return tuple(found)


def is_stored_elsewhere(output_graph: Any) -> bool:
    """Whether the backend's result is exported or serialized, so that nothing may stand in for it."""
    return bool(output_graph.export) or getattr(output_graph, "package", None) is not None


def traced_code(output_graph: Any) -> tuple[Any, str]:
    """The code of the frame that is being compiled, and the name of its Python module."""
    return output_graph.root_tx.f_code, str(output_graph.root_tx.f_globals.get("__name__"))


class Backend(NamedTuple):
    is_inductor: bool
    has_eager_draws: bool
    records_cuda_graphs: bool


def backend_of(output_graph: Any) -> Backend:
    backend = inspect.unwrap(getattr(output_graph, "compiler_fn", object))
    ddp_splitter = getattr(backend, "__self__", None)
    backend = inspect.unwrap(getattr(ddp_splitter, "backend_compile_fn", backend))
    name = getattr(backend, "compiler_name", None) or getattr(backend, "__name__", None)
    if name != "inductor":
        return Backend(False, True, name == "cudagraphs")
    options, defaults = getattr(backend, "config", {}), sys.modules.get("torch._inductor.config")

    def is_set(option: str) -> bool:
        return bool(options.get(option, getattr(defaults, option, False)))

    return Backend(True, is_set("fallback_random"), is_set("triton.cudagraphs"))


def example_of(node: Any) -> Any:
    """The fake tensor or symbol that stood for a node's result."""
    return node.meta.get("example_value")


def is_number_in_tensor(node: Any) -> bool:
    """With dynamic shapes, a Python float enters the graph as a tensor."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_written(node: Any) -> bool:
    """Whether the graph may write to this input. A write through `.data` leaves no trace in the version."""
    example = example_of(node)
    return isinstance(example, Tensor) and (
        version_of(example) > 0
        or any(getattr(user.target, "__name__", "") == DATA_ATTRIBUTE for user in node.users)
    )


def usual_numel(example: Tensor) -> int:
    """In the call that was traced. A size that depends on values counts as 1."""
    sizes: Any = () if example.is_nested else example.shape
    return math.prod(size if type(size) is int else size.node.hint or 1 for size in sizes)


def owner_of_memory(example: Tensor) -> Tensor:
    base = base_of(example)
    return example if base is None else base
