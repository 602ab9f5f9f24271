import numpy as np

from hyperhooks.names import ancestors
from hyperhooks.rules import Blind, Verdict, found, not_seen, rule
from hyperhooks.trace import Attention, Field, Op, Trace
from hyperhooks.trace.axes import count_samples, has_moved_first_axis
from hyperhooks.trace.labels import alignments
from hyperhooks.trace.tokens import looked_up

_CODE = "attention-across-batch"


@rule(_CODE, "error", check="samples-apart", explains=[_CODE, "attention-mask-wrong"])
def samples_see_each_other(trace: Trace) -> Verdict:
    """Error. An attention or recurrent layer runs along the axis of the samples. Usually `batch_first` is
    left False and the input is `(batch, position, feature)`. It is a warning if the layer gets the whole
    batch as one sequence, which a few methods do on purpose. The samples' axis is told by the DataLoader's
    batch, the loss's targets, or the position encoding. With none of them the check is blind.

    Why it matters: a sample's output depends on the other samples in its batch, and its own positions never
    meet.

    Fix: give the layer samples, positions and features, with batch_first=True. To swap axes use transpose,
    never view or reshape.

    Bad:

        model = nn.Sequential(nn.Embedding(40, 8), nn.TransformerEncoderLayer(8, 2, 8))
        train(model, lambda: F.cross_entropy(model(ids).mean(1), ids[:, 0] % 8))

    Good:

        model = nn.Sequential(nn.Embedding(40, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
        train(model, lambda: F.cross_entropy(model(ids).mean(1), ids[:, 0] % 8))
    """
    if not trace.attentions:
        return not_seen(trace, "no attention or recurrent layer was seen")
    given = next((item for item in trace.fields if len(item.shape) > 1), None)
    samples = given and count_samples(trace, given)
    for op, attention in trace.attentions:
        if _was_reshaped(op):
            cause = "Its input was reshaped where it had to be transposed."
        elif not (given and samples and _mixes(trace, op, attention, given, samples)):
            continue
        elif attention.rows == 1:
            cause = "It gets the whole batch as one sequence."
        elif op.site.layer and op.site.layer.batch_first is False:
            cause = "batch_first is False, but its input has the samples first."
        else:
            cause = "Its input has the samples on the axis of positions."
        layers = op.site.model.layers if op.site.model else {}
        return found(
            f"The {op} mixes the samples of a batch.\n{cause}",
            at=op,
            severity="warning" if attention.rows == 1 else "error",
            length=attention.length,
            rows=attention.rows,
            layers=[layers[name].kind for name in ancestors(op.site.module or "") if name in layers],
        )
    return None if samples else Blind("neither a loader nor the loss shows which axis counts the samples")


def _was_reshaped(op: Op) -> bool:
    query = op.inputs[0]
    if op.name != "multi_head_attention_forward" or query.name not in ("view", "reshape") or 1 in query.shape:
        return False
    return query.shape != query.inputs[0].shape == (*query.shape[1::-1], *query.shape[2:])


def _mixes(trace: Trace, op: Op, attention: Attention, given: Field, samples: int) -> bool:
    rows, batch_first = attention.rows, op.site.layer and op.site.layer.batch_first
    if attention.length != samples or samples < 2:
        return False
    # A causal mask, or targets that look ahead, show that the mixed axis is time.
    ahead = (alignment.ids.shape for alignment in alignments(trace) if 0 not in alignment.offsets)
    if rows != samples and ((attention.one_way and not attention.recurrent) or (rows, samples) in ahead):
        return False
    if batch_first is None:
        # Scores between the samples are what a contrastive loss is made of.
        return op.name != "softmax" and rows > 1 and rows % samples != 0
    if rows == 1:
        # A batch can be one sequence on purpose: a set, as in SAINT, or the frames of a recording.
        return not batch_first and (trace.batch.shuffled or not attention.recurrent)
    if rows % samples:
        return True
    # The other axis could hold the samples too, so what counts is whether they were moved there.
    if given.shape[0] != samples or batch_first != has_moved_first_axis(trace, op):
        return False
    if rows != samples:
        return not batch_first or rows == given.shape[1]
    matrices = [item.values for item in (*trace.batch.fields.values(), *trace.fields)]
    was_turned = any(np.array_equal(tokens.ids.T, ids) for tokens in looked_up(trace)[:1] for ids in matrices)
    return not batch_first and trace.batch.stacked and given.contiguous and not was_turned
