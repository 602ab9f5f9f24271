import numpy as np

from hyperhooks.rules import Verdicts, Wait, found, not_seen, rule
from hyperhooks.trace import Op, Trace

_BATCHES_TO_CLEAR = 6


def _ctc_losses(trace: Trace) -> list[Op]:
    return [op for op in trace.loss_ops if op.name == "ctc_loss" and "frames" in op.sampled]


@rule("blank-among-targets", "error", check="ctc-targets")
def blank_is_a_label(trace: Trace, traces: list[Trace], final: bool) -> Verdicts:
    """Error. The targets of a CTC loss hold its blank index, within their stated lengths. Either the alphabet
    keeps its blank elsewhere, or the lengths count the padding.

    Why it matters: the model cannot emit that label, and decoding drops or invents letters.

    Fix: give the loss the alphabet's own blank index, and lengths without the padding.

    Bad:

        loss = F.ctc_loss(model(x).log_softmax(1)[:, None], torch.tensor([[1, 0, 1]]), [8], [3])

    Good:

        loss = F.ctc_loss(model(x).log_softmax(1)[:, None], torch.tensor([[1, 0, 1]]), [8], [3], blank=2)
    """
    if not _ctc_losses(trace):
        yield not_seen(trace, "no CTC loss was seen")
    for loss in _ctc_losses(trace):
        target, blank = loss.sampled["target"], loss.setting(4, "blank", 0)
        last = loss.inputs[0].shape[-1] - 1
        is_last_spare = blank != last and last not in target
        if count := int((target == blank).sum()):
            message = f"{count:,} of {target.size:,} target labels equal the blank index, {blank}, of "
            message += f"{trace.describe_loss(loss)}."
            if is_last_spare:
                message += f"\nThe last class, {last}, is no target, so it may be the alphabet's blank."
            yield found(message, owner="target", blank=blank, source=trace.source_of(loss))
        elif is_last_spare and len(traces) < _BATCHES_TO_CLEAR and not final:
            yield Wait("the last class may be the blank, and one batch need not hold every label", trace=True)


@rule("target-out-of-reach", "warning", check="ctc-targets", explains=["zero-gradient", "nonfinite-loss"])
def fewer_frames_than_labels(trace: Trace) -> Verdicts:
    """Warning. Most samples give a CTC loss fewer frames than their targets have labels.

    Why it matters: no alignment exists, so their loss is infinite, or 0 under `zero_infinity`.

    Fix: downsample the input less, or use shorter targets.

    Bad:

        scores, target = model(x).log_softmax(1).view(2, 4, 3), torch.tensor([[1, 2, 1]] * 4)
        loss = F.ctc_loss(scores, target, [2] * 4, [3, 3, 3, 1], zero_infinity=True)

    Good:

        scores, target = model(x).log_softmax(1).view(4, 2, 3), torch.tensor([[1, 2, 1]] * 2)
        loss = F.ctc_loss(scores, target, [4] * 2, [3, 1], zero_infinity=True)
    """
    if not _ctc_losses(trace):
        yield not_seen(trace, "no CTC loss was seen")
    for loss in _ctc_losses(trace):
        frames, lengths = loss.sampled["frames"], loss.sampled["lengths"]
        if (count := int(np.sum(frames < lengths))) >= max(3, len(frames) / 2):
            message = f"{count} of {len(frames)} samples have fewer frames than labels in "
            message += f"{trace.describe_loss(loss)}: at most {frames.max()} for up to {lengths.max()}."
            yield found(message, owner="input_lengths", source=trace.source_of(loss))
