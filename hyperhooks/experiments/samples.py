"""Change the other samples: no output may depend both on one sample and on the rest of its batch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import RESHAPES, Op, Value, ancestors
from hyperhooks.experiments.lab.laboratory import Lab, Skip
from hyperhooks.experiments.lab.masks import paddings_of
from hyperhooks.experiments.lab.narrowing import Crossing, at, crossing
from hyperhooks.experiments.lab.numbers import changed_at
from hyperhooks.experiments.lab.replay import Changes
from hyperhooks.experiments.lab.sequences import shifts_of
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity

SAMPLES_MIXED = Code(
    "samples-mixed",
    Severity.ERROR,
    "a prediction depends on which samples share its batch, so it changes with batch size and order.",
    explains=("sees-the-future", "padding-changes-output"),
)
_BY_INDEX = ("getitem", "index", "scatter", "gather", "embedding", "take", "segment")
_ALONG_A_SEQUENCE = (
    *("rnn", "lstm", "gru", "attention", "conv"),
    *("matmul", "mm", "einsum", "cdist", "cum", "add"),
)
_REORDER = ("getitem", "index_select", "gather")
_MOST_CONTENTS = 2


def run(lab: Lab, tape: Tape) -> list[Finding]:
    base = Baseline.of(lab, tape)
    results = [_judge(base, content) for content in base.contents[:_MOST_CONTENTS]]
    if all(result is None for result in results):
        raise Skip("no input has an axis of several samples")
    return [finding for result in results for finding in result or ()][:1]


def _judge(base: Baseline, content: Value) -> list[Finding] | None:
    """Change one sample, then all the others, and look for outputs that move both times.

    Where it is not known which axis counts the samples, one that is kept apart is enough. None if no axis
    could be tried.
    """
    axes, is_known = _possible_axes(base, content)
    mixed = []
    for axis in axes:
        size = content.shape[axis]
        one = torch.arange(size) == size // 2
        changes = _changes(base, content, axis, one)
        own, others = base.run(changes), base.run(_changes(base, content, axis, ~one))
        reached, shared = {}, []
        for output in base.outputs:
            by_own, by_others = base.moved(own, output), base.moved(others, output)
            if by_own is not None and by_others is not None and by_own.any():
                reached[output] = by_own
                if (by_own & by_others).any() or _is_scattered(by_own, content.shape, size):
                    shared.append(output)
        if reached and not shared:
            misplaced = [
                output for output, moved in reached.items() if _is_misplaced(base, output, moved, one)
            ]
            paths = (crossing(base, changes, output, one).path for output in misplaced[:1])
            return [_mixed(path[0].op, size) for path in paths if path[0].op]
        mixed += [(changes, output, one) for output in shared[-1:]]
    if not mixed:
        return None
    changes, output, one = mixed[0]
    # Without an axis for a sequence beside it, the first axis may itself be a sequence or a set.
    may_be_one_sample = not is_known and len(content.shape) <= 1 + content.is_float
    return _findings(base, crossing(base, changes, output, one), content.shape, len(one), may_be_one_sample)


def _possible_axes(base: Baseline, content: Value) -> tuple[list[int], bool]:
    """Those that may count the samples, and whether that is known."""
    shape = content.shape
    sequences = [*shifts_of(base), *paddings_of(base)]
    known = [
        it.row_axis for it in sequences if it.source.shape == shape and content in ancestors([it.source])
    ]
    known += [axis for axis in [base.lab.loading.axis_of_samples(content)] if axis is not None]
    # The last axis of floats holds features, and the second of an image its channels.
    takers = [layer for value, layer in base.entries if value is content]
    is_image = len(shape) > 3 or any(layer.name.startswith("conv") for layer in takers)
    axes = known[:1] or [0, 1][: max(1, len(shape) - content.is_float)]
    if not shape or any(shape[axis] == 1 for axis in (axes[:1] if is_image else axes)):
        return [], False
    lengths = [length for output in base.outputs for length in output.shape[:-1] or output.shape]
    axes = [axis for axis in axes if shape[axis] > 1 and any(not it % shape[axis] for it in lengths)]
    return axes, bool(known)


def _changes(base: Baseline, content: Value, axis: int, rows: Tensor) -> Changes:
    """Ids that the model looks for, such as those of padding and of images, stay: shapes depend on them."""
    tensor = content.tensor.cpu()
    where = rows.view([-1 if dim == axis else 1 for dim in range(tensor.dim())]).expand_as(tensor)
    if content.is_float:
        return {content.key: changed_at(where & (tensor != 0))}
    compared = (item for op in base.graph.ops if op.name in ("eq", "ne") for item in op.args)
    ids = tensor.unique()
    ordinary = ids[~torch.isin(ids, torch.tensor([0, *(item for item in compared if type(item) is int)]))]
    ordinary = ordinary if len(ordinary) > 1 else ids
    return {content.key: changed_at(where & torch.isin(tensor, ordinary), ordinary)}


def _is_scattered(moved: Tensor, inputs: tuple[int, ...], size: int) -> bool:
    """An output that is laid out like the input has one sample's results in several samples' places."""
    if moved.dim() < 3 or len(inputs) < 2 or sorted(moved.shape[:2]) != sorted(inputs[:2]):
        return False
    axes = [axis for axis, length in enumerate(moved.shape) if length == size]
    return all(moved.movedim(axis, 0).flatten(1).any(1).sum() > 1 for axis in axes)


def _is_misplaced(base: Baseline, output: Value, moved: Tensor, one: Tensor) -> bool:
    """The model has put the rows in another order, and nobody has done so with the targets."""
    for score in base.scores:
        sources = ancestors([score.target])
        reorders = (it for it in sources if it.op and len(it.inputs) > 1 and it.inputs[0].shape == it.shape)
        is_as_given = score.target in base.tape.constants and not any(
            it.op.name in _REORDER for it in reorders if it.op
        )
        if score.prediction is output and is_as_given and moved.dim() == 2 and len(moved) == len(one):
            rows = moved.any(1).cpu()
            return bool(rows.sum() == 1 and not rows[one].any())
    return False


def _findings(
    base: Baseline, found: Crossing, layout: tuple[int, ...], size: int, may_be_one_sample: bool
) -> list[Finding]:
    op = found.op
    if _has_graph(found, size):
        raise Skip("the samples are linked by a graph or by indices")
    in_layers = not {value.key for value in base.inside}.isdisjoint(it.key for it in op.outputs.values())
    is_wrong_pool = found.is_pooling and in_layers and size in op.inputs[0].shape and not may_be_one_sample
    if (found.is_statistic and not is_wrong_pool) or found.is_routed:
        message = f"Samples influence each other through a batch statistic or a learned choice: {op}."
        return [SAMPLES_MIXED.finding(message, severity=Severity.INFO, explains=(), why_unsafe="", **at(op))]
    shape = found.path[-1].shape
    is_pairwise = shape[0] == size * size or (shape[:2] == (size, size) and math.prod(shape[2:]) == 1)
    is_rolled = op.name == "roll" and op.argument(2, "dims") == 0
    is_scrambled = op.name in RESHAPES and (
        in_layers or sorted(op.outputs[""].shape[:2]) == sorted(layout[:2])
    )
    is_loss_code = not (in_layers or _spoils_predictions(base, found, size))
    if not is_scrambled and (is_rolled or is_loss_code or (is_pairwise and not shifts_of(base))):
        return []  # the outputs or the loss are about pairs of samples
    if may_be_one_sample and any(part in op.name for part in _ALONG_A_SEQUENCE):
        raise Skip("the input may be one sequence or set, and not a batch")
    return [_mixed(op, size)]


def _spoils_predictions(base: Baseline, found: Crossing, size: int) -> bool:
    """After its last layer, a module takes the wrong axis on the way to one prediction for each sample."""
    op, output = found.op, found.path[-1]
    is_scored = output.shape[:1] == (size,) and any(it.prediction.key == output.key for it in base.scores)
    if not (op.kind and is_scored):
        return False
    # Scores of a ranked list have no axis of classes, and those of pairs have the samples twice.
    others = op.inputs[0].shape[1:]
    has_classes = math.prod(others) > 1 and all(length % size for length in others)
    return op.name in RESHAPES or (op.name in ("softmax", "log_softmax") and has_classes)


def _mixed(op: Op, size: int) -> Finding:
    return SAMPLES_MIXED.finding(
        f"Changing one of the {size} samples of a batch changes the outputs for others.\n"
        f"They first mix in {op}.",
        remediation="check which axis that step takes for the batch: transpose before a reshape, set "
        "`batch_first` to match the input, give `dim` to what works along an axis, and undo a sort.",
        **at(op),
    )


def _has_graph(found: Crossing, size: int) -> bool:
    """Whether indices, a sparse tensor or an adjacency matrix link the samples on the way."""
    for place, value in enumerate(found.path):
        name = value.op.name if value.op else ""
        for other in [item for item in value.inputs if item not in found.path and not item.is_weight]:
            is_index = not other.is_float and other.shape != () and any(part in name for part in _BY_INDEX)
            is_sparse = other.data is not None and other.data.layout is not torch.strided
            is_adjacency = not other.learned and other.shape == (size, size) and not name.startswith("embed")
            if is_sparse or is_adjacency or (is_index and place <= found.place):
                return True
    return False
