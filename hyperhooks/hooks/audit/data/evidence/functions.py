"""Notes what the checks need from the torch functions that a pass calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperhooks._torch.autograd import next_node_number, saved_setting
from hyperhooks._torch.tensors import base_of
from hyperhooks.events import FunctionCall
from hyperhooks.events.source import source_line
from hyperhooks.hooks.audit.data.evidence import attention, graph
from hyperhooks.hooks.audit.data.evidence.attention import Mixer
from hyperhooks.hooks.audit.data.evidence.record import Pass, Place, Tokens
from hyperhooks.hooks.audit.data.evidence.values import grid, holds_probabilities, integers, is_dense
from hyperhooks.tensors.unwrap import storage_of

_MOST_LOOKUPS = 16
_MOST_MIXERS = 24
_MIXERS_PER_LOOKUP = 4

_SCORED = frozenset({"cross_entropy", "log_softmax"})
_PLACED = _SCORED | {
    "softmax", "sigmoid", "nll_loss", "binary_cross_entropy_with_logits", "gather",
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss",
}  # fmt: skip
_ARITHMETIC = frozenset({"sub", "__sub__", "__rsub__", "mul", "__mul__", "div", "__truediv__", "add"})
_SHIFTS = frozenset({"cat", "concat", "roll", "pad", "narrow", "flip", "__getitem__", "__setitem__"})
_SWAPS = frozenset(
    {"transpose", "permute", "t", "movedim", "moveaxis", "swapaxes", "swapdims", "einsum", "stack"}
)


def argument(event: FunctionCall, index: int, name: str, default: Any = None) -> Any:
    return event.args[index] if index < len(event.args) else event.kwargs.get(name, default)


def place_of_call(event: FunctionCall, function: str) -> Place:
    shapes = tuple(tuple(value.shape) for value in event.args[:2] if is_dense(value))
    own, nearest = source_line(own_code=True), source_line()
    return Place(own or nearest, function, event.root, event.name, shapes, direct=own in (None, nearest))


def _tensors(event: FunctionCall) -> list[Tensor]:
    values = [*event.args, *event.kwargs.values()]
    values += [item for value in values if type(value) in (list, tuple) for item in value[:256]]
    return [value for value in values if isinstance(value, Tensor)]


def read_function(seen: Pass, event: FunctionCall) -> None:
    name = getattr(event.function, "__name__", "")
    place = None
    if name in _PLACED or (name in _ARITHMETIC and _may_be_mistaken(event.args)):
        place = place_of_call(event, name)
        if name in _SCORED and event.args:
            place.probabilities = holds_probabilities(event.args[0], 1 if name == "cross_entropy" else -1)
    seen.mark(next_node_number(), place)
    seen.modules.add(event.name)
    if seen.unused:
        used = _tensors(event)
        for field in [f for f, value in seen.unused.items() if _is_among(value, used)]:
            del seen.unused[field]
    if name in _SHIFTS:
        _note_shift(seen, event)
    elif name in _SWAPS and _moves_first_axis(name, event):
        seen.axis_movers.add(event.name)
    elif name == "add" and not seen.mixers:
        _note_positions(seen, event)
    elif name == "embedding":
        _note_lookup(seen, event)
    elif name in _MIXERS and _has_room(seen) and (mixer := _MIXERS[name](event, name)) is not None:
        seen.mixers.append(mixer)
        # With `batch_first`, attention transposes by itself.
        mixer.batch_axis_moved = bool(seen.axis_movers - {other.place.module for other in seen.mixers})


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    storage = storage_of(tensor)
    return any(
        other is tensor or (is_dense(other) and storage_of(other) is storage is not None) for other in others
    )


def _may_be_mistaken(args: tuple[Any, ...]) -> bool:
    """Whether two operands have equally many elements in different shapes."""
    if len(args) < 2 or not (is_dense(args[0]) and is_dense(args[1])):
        return False
    return args[0].shape != args[1].shape and args[0].numel() == args[1].numel()


def _has_room(seen: Pass) -> bool:
    """Later layers repeat the first ones, until new ids are looked up."""
    since = seen.lookups[-1].first_mixer if seen.lookups else 0
    return len(seen.mixers) < min(_MOST_MIXERS, since + _MIXERS_PER_LOOKUP)


def _note_positions(seen: Pass, event: FunctionCall) -> None:
    """A learnt table that is added to every sample alike has one row for each position."""
    if len(event.args) < 2 or not all(map(is_dense, event.args[:2])):
        return
    features, table = event.args[:2]
    learnt = any(isinstance(tensor, torch.nn.Parameter) for tensor in (table, base_of(table)))
    if (
        learnt
        and features.dim() == 3
        and table.shape[-2:] == features.shape[1:]
        and table.shape[:-2] in ((), (1,))
    ):
        seen.position_counts.add(features.shape[1])


def _note_lookup(seen: Pass, event: FunctionCall) -> None:
    given, table = argument(event, 0, "input"), argument(event, 1, "weight")
    if not seen.mixers and is_dense(given) and given.dim() and given.numel() == given.shape[-1] > 2:
        places = integers(given)
        if places is not None and (places.ravel() == np.arange(places.size)).all():
            seen.position_counts.add(places.size)
    if len(seen.lookups) >= _MOST_LOOKUPS or (ids := grid(given)) is None or table.dim() != 2:
        return
    name = field_with(seen, ids)
    padding = argument(event, 2, "padding_idx")
    seen.lookups.append(
        Tokens(
            name or f"the input of {event.name or 'the embedding'}",
            ids,
            name is not None,
            event.root,
            event.name,
            padding if isinstance(padding, int) and padding >= 0 else None,
            table.shape[1],
            len(seen.mixers),
        )
    )


def field_with(seen: Pass, ids: np.ndarray) -> str | None:
    """The field that these ids are, or are the start of."""
    for call in reversed(seen.calls):
        for name, values in sorted(call.grids.items(), key=lambda item: item[0] == "labels"):
            if any(np.array_equal(part, ids) for part in (values, values[:, :-1], values.T)):
                return name
    return None


def _note_shift(seen: Pass, event: FunctionCall) -> None:
    for tokens in seen.lookups:
        if tokens.first_mixer == len(seen.mixers):
            sizes = sorted((*tokens.ids.shape, tokens.width))
            tokens.moved |= any(is_dense(item) and sorted(item.shape) == sizes for item in _tensors(event))


def _moves_first_axis(name: str, event: FunctionCall) -> bool:
    if not event.args or isinstance(event.args[0], torch.nn.Parameter):
        return False
    axes = [*event.args[1:], *event.kwargs.values()]
    axes = [axis for item in axes for axis in (item if isinstance(item, (list, tuple)) else [item])]
    if name in ("t", "einsum") or not axes:
        return True
    if name == "stack":
        return axes[0] == 0
    first = (0, -event.args[0].dim())
    return axes[0] not in first if name == "permute" else any(axis in first for axis in axes)


def _from_softmax(event: FunctionCall, name: str) -> Mixer | None:
    scores = argument(event, 0, "input")
    if not is_dense(scores) or scores.dim() not in (3, 4) or not 1 < scores.shape[-1] == scores.shape[-2]:
        return None
    if argument(event, 1, "dim") not in (-1, scores.dim() - 1):
        return None
    queries = attention.sample_queries(scores.shape[-1])
    visible = attention.visible_by_scores(scores, queries)
    return Mixer(scores.shape[0], scores.shape[-1], visible, queries, place_of_call(event, name))


def _from_fused_attention(event: FunctionCall, name: str) -> Mixer | None:
    query, key = argument(event, 0, "query"), argument(event, 1, "key")
    if (
        not (is_dense(query) and is_dense(key))
        or query.dim() not in (3, 4)
        or query.shape[-2] != key.shape[-2]
    ):
        return None
    rows, length = query.shape[0], query.shape[-2]
    mask, causal = argument(event, 3, "attn_mask"), bool(argument(event, 5, "is_causal"))
    if type(mask) is Tensor and query.dim() == mask.dim() == 3:
        mask = mask[:, None]
    queries = attention.sample_queries(length)
    visible = attention.visible_by_masks(rows, length, queries, causal, [] if mask is None else [mask], False)
    return Mixer(rows, length, visible, queries, place_of_call(event, name), one_way=causal)


def _from_multi_head(event: FunctionCall, name: str) -> Mixer | None:
    query, key = argument(event, 0, "query"), argument(event, 1, "key")
    if not (is_dense(query) and is_dense(key)) or query.shape[0] != key.shape[0]:
        return None
    length, rows = query.shape[0], query.shape[1] if query.dim() == 3 else 1
    padding, order = argument(event, 14, "key_padding_mask"), argument(event, 16, "attn_mask")
    masks = []
    if padding is not None:
        masks.append(padding[..., None, None, :])
    if order is not None:
        masks.append(order[:: argument(event, 4, "num_heads"), None] if order.dim() == 3 else order)
    queries = attention.sample_queries(length)
    visible = attention.visible_by_masks(rows, length, queries, False, masks, True)
    place = place_of_call(event, "attention")
    return Mixer(
        rows, length, visible, queries, place, one_way=order is not None, scrambled=_scrambled(query)
    )


def _scrambled(query: Tensor) -> bool:
    node = query.grad_fn
    if node is None or query.dim() != 3 or query.shape[0] == query.shape[1] or 1 in query.shape:
        return False
    swapped = (query.shape[1], query.shape[0], query.shape[2])
    return graph.kind(node) == "View" and tuple(saved_setting(node, "self_sym_sizes")) == swapped


def _from_recurrence(event: FunctionCall, name: str) -> Mixer | None:
    # A packed sequence has its batch sizes among the arguments, and no `batch_first`.
    if len(event.args) != 9 or not is_dense(event.args[0]) or event.args[0].dim() != 3:
        return None
    both_ways, batch_first = event.args[7:]
    rows, length = event.args[0].shape[:2] if batch_first else event.args[0].shape[1::-1]
    place = place_of_call(event, name)
    return Mixer(rows, length, None, np.arange(0), place, recurrent=True, one_way=not both_ways)


_MIXERS: dict[str, Callable[[FunctionCall, str], Mixer | None]] = {
    "softmax": _from_softmax,
    "scaled_dot_product_attention": _from_fused_attention,
    "multi_head_attention_forward": _from_multi_head,
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _from_recurrence),
}
