"""The targets of a pass's classification losses, and how they line up with its token ids."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyperhooks._torch.autograd import node_inputs, result_shape, saved_setting, saved_tensor
from hyperhooks.hooks.audit.data.evidence import graph
from hyperhooks.hooks.audit.data.evidence.graph import Node
from hyperhooks.hooks.audit.data.evidence.record import Pass, Place, Tokens
from hyperhooks.hooks.audit.data.evidence.tokens import config_of, token_inputs
from hyperhooks.hooks.audit.data.evidence.values import integers, plain

IGNORED = -100
_MOST_LOSSES = 16
_FEWEST_MATCHES = 6
_POSITION_KEEPING = graph.RESHAPES | {
    "LogSoftmax", "Softmax", "Transpose", "Permute", "Slice", "Addmm", "Mm", "NativeLayerNorm", "Div", "Tanh",
}  # fmt: skip


@dataclass
class Targets:
    values: np.ndarray
    counted: np.ndarray
    place: Place
    ignore_index: int | None = None
    slices: list[tuple[int, int, int]] = field(default_factory=list)
    """How the scores were cut on their way to the loss: size before, start, size after."""
    assumed: bool = False
    """The loss was not seen. These are the labels, shifted as transformers' causal models shift them."""
    gradient: Any = None
    """Of the unreduced loss, once backward has brought it."""
    weighted_out: bool = False
    """Some targets count for nothing only since their loss is multiplied by zero."""

    def settle(self) -> None:
        gradient, self.gradient = plain(self.gradient), None
        if gradient is not None and gradient.numel() == self.values.size:
            weighted = ((gradient != 0) & gradient.isfinite()).flatten().cpu().numpy()
            self.weighted_out = bool((self.counted & ~weighted).any())
            self.counted &= weighted


def read_targets(seen: Pass, nodes: list[Node]) -> list[Targets]:
    """Backward is about to run, and will show which unreduced losses count."""
    losses = [node for node in nodes if _is_class_loss(node)][:_MOST_LOSSES]
    return [targets for node in losses if (targets := _read_loss(seen, node)) is not None]


def _is_class_loss(node: Node) -> bool:
    if graph.kind(node) == "Gather":
        return graph.kind(graph.origin(node_inputs(node)[0])) == "LogSoftmax"
    return graph.kind(node) in ("NllLoss", "NllLoss2D")


def _read_loss(seen: Pass, node: Node) -> Targets | None:
    gathered = graph.kind(node) == "Gather"
    values = integers(saved_tensor(node, "index" if gathered else "target"))
    if values is None or not node_inputs(node):
        return None
    values = values.ravel()
    ignored = None if gathered else graph.signed(saved_setting(node, "ignore_index"))
    counted = values != ignored
    if not gathered and (weight := plain(saved_tensor(node, "weight"))) is not None:
        counted &= (weight != 0).cpu().numpy()[values.clip(0, len(weight) - 1)]
    place = seen.place_of(node) or Place(seen.source)
    targets = Targets(values, counted, place, ignored, _slices(node_inputs(node)[0]))
    if gathered or saved_setting(node, "reduction") == 0:
        node.register_prehook(lambda gradients: setattr(targets, "gradient", gradients[0]))
    return targets


def _slices(scores: Node) -> list[tuple[int, int, int]]:
    found = []
    for node in graph.chain(scores, _POSITION_KEEPING):
        if graph.kind(node) == "Slice" and (shape := result_shape(node)) is not None:
            dim = graph.signed(saved_setting(node, "dim"))
            before, start = (
                saved_setting(node, "self_sym_sizes")[dim],
                graph.signed(saved_setting(node, "start") or 0),
            )
            if before != shape[dim]:
                found.append((before, start % before, shape[dim]))
    return found


@dataclass
class Lineup:
    """Targets beside the ids that they were taken from, both as [row, position]."""

    tokens: Tokens
    targets: Targets
    ids: np.ndarray
    values: np.ndarray
    counted: np.ndarray
    offsets: list[int]
    """Each k for which the target in column t is the id in column t + k."""
    start: int | None
    """The position whose scores meet the first column; None if that is not known."""

    @property
    def shifts(self) -> list[int]:
        """How far ahead the model is asked to predict."""
        return [] if self.start is None else [offset - self.start for offset in self.offsets]

    @property
    def offset(self) -> int:
        return (self.start or 0) + 1 if 1 in self.shifts else self.offsets[0]


def lineups(seen: Pass) -> list[Lineup]:
    if "lineups" not in seen.derived:
        found = line_up(token_inputs(seen), seen.targets)
        seen.derived["lineups"] = found or line_up(token_inputs(seen), _assumed_targets(seen))
    return seen.derived["lineups"]


def line_up(inputs: list[Tokens], all_targets: list[Targets]) -> list[Lineup]:
    pairs = ((tokens, targets) for tokens in inputs for targets in all_targets)
    return [lineup for pair in pairs if (lineup := next(_candidates(*pair), None)) is not None]


def _assumed_targets(seen: Pass) -> list[Targets]:
    for call in seen.calls:
        config, labels = config_of(call.root), call.grids.get("labels")
        if config is None or labels is None or getattr(config, "is_encoder_decoder", False):
            continue
        values = call.grids.get("shift_labels", labels[:, 1:]).ravel()
        cut = [(labels.shape[1], 0, labels.shape[1] - 1)]
        return [Targets(values, values != IGNORED, Place(call.source), IGNORED, cut, assumed=True)]
    return []


def _candidates(tokens: Tokens, targets: Targets) -> Iterator[Lineup]:
    for ids in (tokens.ids, tokens.ids.T):
        rows, length = ids.shape
        if targets.values.size % rows or not targets.values.size:
            continue
        for order in ("C", "F"):
            values, counted = (
                item.reshape((rows, -1), order=order) for item in (targets.values, targets.counted)
            )
            start = _start(targets.slices, length, values.shape[1])
            # Virtual tokens and image features stand before the text.
            values, counted = values[:, -length:], counted[:, -length:]
            tried = range(start or 0, (start or 0) + 4)
            if offsets := [offset for offset in tried if _matches(ids, values, counted, offset)]:
                yield Lineup(tokens, targets, ids, values, counted, offsets, start)


def _start(slices: list[tuple[int, int, int]], length: int, width: int) -> int | None:
    start = 0
    for before, first, after in slices:
        if after == width:
            start, width = start + first, before
    return start if width == length else None


def _matches(ids: np.ndarray, values: np.ndarray, counted: np.ndarray, offset: int) -> bool:
    shifted = ids[:, offset : offset + values.shape[1]]
    width = shifted.shape[1]
    values, counted = values[:, :width], counted[:, :width]
    # A run of one id, such as padding, matches at any offset, and a row's last target may be in no input.
    telling = counted.copy()
    telling[:, 1:] &= values[:, 1:] != values[:, :-1]
    last = np.diff(counted, axis=1, append=False) & counted
    telling &= ~(last & (counted.sum(1, keepdims=True) > 2))
    total = telling.sum()
    return bool(total >= _FEWEST_MATCHES and (shifted == values)[telling].sum() >= 0.95 * total)


def target_name(seen: Pass, targets: Targets) -> str:
    """The field that the targets come from, as far as that can be told."""
    inputs = {tokens.name for tokens in token_inputs(seen)}
    wanted = set(targets.values[:256].tolist()) - {IGNORED}
    for call in seen.calls:
        if "labels" in call.fields or "labels" in call.grids:
            break
        for name, values in call.grids.items():
            if name not in inputs and len(wanted) > 2 and wanted <= set(values.ravel().tolist()):
                return name
    return "labels"
