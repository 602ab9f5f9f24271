"""Do the samples of a batch stay apart?"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, Root
from hyperhooks.events.model import is_under
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.attention import Mixer
from hyperhooks.hooks.audit.data.evidence.feed import Feed
from hyperhooks.hooks.audit.data.evidence.record import Pass
from hyperhooks.hooks.audit.data.evidence.targets import lineups
from hyperhooks.hooks.audit.data.evidence.values import is_dense
from hyperhooks.hooks.audit.data.evidence.watch import COMPILED, PassCheck, Watch

ACROSS_BATCH = Code(
    "attention-across-batch",
    Severity.ERROR,
    "a sample's output depends on the other samples in its batch, and its own positions never meet.",
    explains=("attention-across-batch", "attention-mask-wrong"),
)


def _has_sequence_first_layer(root: Root) -> bool:
    layers = (torch.nn.MultiheadAttention, torch.nn.RNNBase)
    return any(isinstance(module, layers) and not module.batch_first for _, module in root.named_modules())


def _input_of(seen: Pass) -> Tensor | None:
    tensors = (value for call in seen.calls[:1] for value in (*call.args, *call.fields.values()))
    return next((value for value in tensors if is_dense(value) and value.dim() > 1), None)


def _count_samples(seen: Pass, feed: Feed, given: Tensor) -> int | None:
    """By the loader, by the loss, or by the axis along which positions are encoded."""
    axes = given.shape[:2]
    if feed.samples is not None and feed.samples in axes:
        # The model is given the whole batch, perhaps less one position.
        sizes = [math.prod(shape) for shape in feed.shapes.values() if feed.samples in shape[:2]]
        if any(abs(size - given.numel()) <= feed.samples for size in sizes):
            return feed.samples
    counts = {targets.values.size for targets in seen.targets}
    output = seen.last_output
    if not counts and 0 < len(output) < 3 and sorted(output) != sorted(axes):
        counts = {output[0]}
    if len(counts) == 1 and (count := counts.pop()) in axes and 1 not in axes:
        return count if any(mixer.rows > 1 for mixer in seen.mixers) else None
    return axes[0] if axes[1] in seen.position_counts and axes[0] not in seen.position_counts else None


def _mixes(seen: Pass, feed: Feed, mixer: Mixer, given: Tensor, samples: int) -> bool:
    if mixer.length != samples or samples < 2:
        return False
    if mixer.rows != samples and _has_order(seen, mixer):
        return False
    batch_first = getattr(mixer.place.module_object, "batch_first", None)
    if batch_first is None:
        # Scores between the samples are what a contrastive loss is made of.
        return mixer.place.function != "softmax" and mixer.rows > 1 and mixer.rows % samples != 0
    if mixer.rows == 1:
        # A batch can be one sequence on purpose: a set, as in SAINT, or the frames of a recording.
        return not batch_first and (feed.shuffled or not mixer.recurrent)
    if mixer.rows % samples:
        return True
    # The other axis could hold the samples too, so what counts is whether they were moved there.
    if len(given) != samples or batch_first != mixer.batch_axis_moved:
        return False
    if mixer.rows != samples:
        return not batch_first or mixer.rows == given.shape[1]
    return not batch_first and feed.stacked and given.is_contiguous() and not _was_transposed(seen, feed)


def _has_order(seen: Pass, mixer: Mixer) -> bool:
    """Whether a causal mask, or targets that look ahead, show that the mixed axis is time."""
    ahead = (lineup.ids.shape for lineup in lineups(seen) if 0 not in lineup.offsets)
    return (mixer.one_way and not mixer.recurrent) or (mixer.rows, mixer.length) in ahead


def _was_transposed(seen: Pass, feed: Feed) -> bool:
    """Whether the ids that were looked up are the batch's own, turned round by `.T`."""
    given = [*feed.grids.values(), *(values for call in seen.calls[:1] for values in call.grids.values())]
    return any(np.array_equal(tokens.ids, values.T) for tokens in seen.lookups[:1] for values in given)


class AcrossBatch(PassCheck):
    checks = ("samples-apart",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._looked = False

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        if not self._looked and any(_has_sequence_first_layer(call.root) for call in seen.calls[:1]):
            self.watch.look_inside(seen)
        if not seen.watched:
            if not self._looked:
                context.blind(COMPILED if seen.compiled else "the model's functions were not seen")
            return
        self._looked = True
        feed, given = self.watch.feed, _input_of(seen)
        samples = None if given is None else _count_samples(seen, feed, given)
        faulty = [mixer for mixer in seen.mixers if mixer.scrambled]
        if not seen.mixers:
            context.skip("no attention or recurrent layer was seen")
        elif given is None or samples is None:
            context.blind("neither a loader nor the loss shows which axis counts the samples")
        else:
            context.passed()
            faulty += [mixer for mixer in seen.mixers if _mixes(seen, feed, mixer, given, samples)]
        if faulty:
            self._report(faulty[0], context)

    def _report(self, mixer: Mixer, context: Context) -> None:
        place = mixer.place
        severity = Severity.ERROR
        if mixer.scrambled:
            cause = "Its input was reshaped where it had to be transposed."
            fix = "use transpose(0, 1) in place of view or reshape."
        elif mixer.rows == 1:
            cause = "It gets the whole batch as one sequence."
            severity = Severity.WARNING  # a few methods, such as BatchFormer, do just this on purpose
            fix = "give it samples, positions and features as three axes, with batch_first=True."
        elif getattr(place.module_object, "batch_first", None) is False:
            cause = "batch_first is False, but its input has the samples first."
            fix = "set batch_first=True, or transpose the input."
        else:
            cause = "Its input has the samples on the axis of positions."
            fix = "put the samples first; with batch_first=True, do not transpose."
        finding = ACROSS_BATCH.finding(
            f"The {place} mixes the samples of a batch.\n{cause}",
            severity=severity,
            phase="forward",
            owner_fqn=place.module,
            facts={
                "length": mixer.length,
                "rows": mixer.rows,
                "operator": place.function,
                "layers": _owners(mixer),
                "source": place.source,
            },
            remediation=fix,
        )
        context.report(finding)


def _owners(mixer: Mixer) -> list[str]:
    """The classes of the modules around it: `batch_first` is an argument of one of them."""
    root, name = mixer.place.root, mixer.place.module or ""
    return [
        type(module).__name__
        for other, module in (root.named_modules() if root else ())
        if is_under(name, other)
    ]
