from __future__ import annotations

import math

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, found, rule
from hyperhooks.trace import Field, Op, Trace
from hyperhooks.trace.labels import alignments
from hyperhooks.trace.ops import Attention
from hyperhooks.trace.parts import ancestors
from hyperhooks.trace.tokens import looked_up

_SWAPS = ("transpose", "permute", "t", "T", "movedim", "moveaxis", "swapaxes", "swapdims", "einsum", "stack")


@rule(
    "attention-across-batch",
    Severity.ERROR,
    "a sample's output depends on the other samples in its batch, and its own positions never meet.",
    check="samples-apart",
    phase="forward",
    explains=["attention-across-batch", "attention-mask-wrong"],
)
def samples_see_each_other(trace: Trace) -> Verdicts:
    """Error. An attention or recurrent layer runs along the axis of the samples, so samples see each other
    and a sample's own positions never meet. Usually `batch_first` is left False and the input is
    `(batch, position, feature)`. Set `batch_first=True`, or transpose; `view` does not transpose.

    It is a warning if the layer gets the whole batch as one sequence, which a few methods do on purpose. The
    samples' axis is told by the DataLoader's batch, the loss's targets, or the position encoding. With none
    of them the check is blind.

    Bad:

        model = nn.Sequential(nn.Embedding(40, 8), nn.TransformerEncoderLayer(8, 2, 8))
        train(model, lambda: F.cross_entropy(model(ids).mean(1), ids[:, 0] % 8))

    Good:

        model = nn.Sequential(nn.Embedding(40, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
        train(model, lambda: F.cross_entropy(model(ids).mean(1), ids[:, 0] % 8))
    """
    given = next((item for item in trace.fields if len(item.shape or ()) > 1), None)
    samples = given and _count_samples(trace, given)
    for op in trace.attention_ops:
        assert op.attention is not None
        if _was_reshaped(op):
            cause, fix = (
                "Its input was reshaped where it had to be transposed.",
                "use transpose(0, 1) in place of view.",
            )
        elif not (given and samples and _mixes(trace, op, op.attention, given, samples)):
            continue
        elif op.attention.rows == 1:
            cause = "It gets the whole batch as one sequence."
            fix = "give it samples, positions and features as three axes, with batch_first=True."
        elif op.site.layer and op.site.layer.batch_first is False:
            cause, fix = (
                "batch_first is False, but its input has the samples first.",
                "set batch_first=True, or transpose.",
            )
        else:
            cause, fix = (
                "Its input has the samples on the axis of positions.",
                "with batch_first=True, do not transpose.",
            )
        layers = op.site.model.layers if op.site.model else {}
        yield found(
            f"The {op} mixes the samples of a batch.\n{cause}",
            fix,
            at=op,
            severity=Severity.WARNING if op.attention.rows == 1 else Severity.ERROR,
            length=op.attention.length,
            rows=op.attention.rows,
            layers=[layers[name].kind for name in ancestors(op.site.module or "") if name in layers],
        )
        return
    if not trace.attention_ops:
        yield Blind(trace.hidden) if trace.hidden else Skip("no attention or recurrent layer was seen")
    elif not samples:
        yield Blind("neither a loader nor the loss shows which axis counts the samples")


def _was_reshaped(op: Op) -> bool:
    query = op.inputs[0]
    if (
        op.name != "multi_head_attention_forward"
        or query.name not in ("view", "reshape")
        or len(query.shape) != 3
    ):
        return False
    length, rows, width = query.shape
    return length != rows and 1 not in query.shape and query.inputs[0].shape == (rows, length, width)


def _count_samples(trace: Trace, given: Field) -> int | None:
    """By the loader, by the loss, or by the axis along which positions are encoded."""
    shape, samples = given.shape or (), trace.batch.samples
    axes, shapes = shape[:2], [item.shape or () for item in trace.batch.fields.values()]
    # The model is given the whole batch, perhaps less one position.
    if samples in axes and any(
        samples in s[:2] and abs(math.prod(s) - math.prod(shape)) <= (samples or 0) for s in shapes
    ):
        return samples
    counts = {op.targets.values.size for op in trace.class_losses if op.targets}
    output = next(iter(trace.calls[-1].output_shapes), ())
    if not counts and 0 < len(output) < 3 and sorted(output) != sorted(axes):
        counts = {output[0]}
    if len(counts) == 1 and (count := counts.pop()) in axes and 1 not in axes:
        return count if any(op.attention and op.attention.rows > 1 for op in trace.attention_ops) else None
    lengths = _position_counts(trace)
    return axes[0] if axes[1] in lengths and axes[0] not in lengths else None


def _position_counts(trace: Trace) -> set[int]:
    """The lengths of the position encodings that are looked up or added before the first attention."""
    counts = set()
    for op in trace.ops[: trace.ops.index(trace.attention_ops[0])] if trace.attention_ops else ():
        if op.lookup and (ids := op.lookup.ids) is not None and ids.size > 2 and ids.size == ids.shape[-1]:
            counts |= {ids.size} if (ids.ravel() == np.arange(ids.size)).all() else set()
        elif op.name == "add" and len(op.inputs) == 2 and len(op.shape) == 3:
            table = op.inputs[1]
            if table.producer().name == "parameter" and table.shape in (op.shape[1:], (1, *op.shape[1:])):
                counts.add(op.shape[1])
    return counts


def _mixes(trace: Trace, op: Op, attention: Attention, given: Field, samples: int) -> bool:
    rows, shape = attention.rows, given.shape or ()
    if attention.length != samples or samples < 2:
        return False
    # A causal mask, or targets that look ahead, show that the mixed axis is time.
    ahead = (alignment.ids.shape for alignment in alignments(trace) if 0 not in alignment.offsets)
    if rows != samples and ((attention.one_way and not attention.recurrent) or (rows, samples) in ahead):
        return False
    batch_first = op.site.layer and op.site.layer.batch_first
    if batch_first is None:
        # Scores between the samples are what a contrastive loss is made of.
        return op.name != "softmax" and rows > 1 and rows % samples != 0
    if rows == 1:
        # A batch can be one sequence on purpose: a set, as in SAINT, or the frames of a recording.
        return not batch_first and (trace.batch.shuffled or not attention.recurrent)
    if rows % samples:
        return True
    # The other axis could hold the samples too, so what counts is whether they were moved there.
    if shape[0] != samples or batch_first != _has_moved_first_axis(trace, op):
        return False
    if rows != samples:
        return not batch_first or rows == shape[1]
    matrices = [
        item.matrix for item in (*trace.batch.fields.values(), *trace.fields) if item.matrix is not None
    ]
    was_turned = any(
        np.array_equal(tokens.ids, values.T) for tokens in looked_up(trace)[:1] for values in matrices
    )
    return not batch_first and trace.batch.stacked and given.contiguous and not was_turned


def _has_moved_first_axis(trace: Trace, attention: Op) -> bool:
    layers = {
        op.site.module for op in trace.attention_ops
    }  # with `batch_first`, these transpose by themselves
    for op in trace.ops[: trace.ops.index(attention)]:
        if (
            op.name in _SWAPS
            and op.site.module not in layers
            and op.inputs
            and op.inputs[0].name != "parameter"
        ):
            axes = [
                axis for item in op.settings.values() for axis in (item if type(item) is tuple else [item])
            ]
            first = (0, -len(op.shape))
            if (
                op.name == "einsum"
                or not axes
                or (axes[0] not in first if op.name == "permute" else set(axes) & set(first))
            ):
                return True
    return False
