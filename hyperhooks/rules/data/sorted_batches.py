import numpy as np

from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.rules.schedule import FIRST_PASSES
from hyperhooks.trace import Trace

_FEWEST_SAMPLES, _SAMPLES_TO_PROVE = 8, 128


def _labels(trace: Trace) -> tuple[str, np.ndarray] | None:
    """The loader's field that has one class for each sample. A contrastive loss makes its own labels."""
    for targets in (op.targets.values for op in trace.class_losses if op.targets):
        for item in trace.batch.fields.values():
            if len(targets) >= _FEWEST_SAMPLES and np.array_equal(item.values, targets):
                return item.name, targets
    return None


@rule("batches-sorted-by-label", "warning", check="labels-mixed", phase="data", needs="calls")
def each_batch_has_one_class(traces: list[Trace], final: bool) -> Verdict:
    """Warning. A loader does not shuffle, and batch after batch holds samples of a single class. With two
    classes it is an info until both have come, since one may just be rare.

    Why it matters: the model learns to predict the latest class, and forgets the others.

    Fix: pass shuffle=True to the DataLoader, or shuffle a stream before it is batched.

    Bad:

        train(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), DataLoader(by_class, 16))

    Good:

        train(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), DataLoader(by_class, 16, True))
    """
    traces = [trace for trace in traces if _labels(trace)]
    batches = list(filter(None, map(_labels, traces)))
    if not batches:
        return Skip("no loader was seen to give eight or more class labels at a time")
    name, labels = batches[0][0], np.concatenate([values for _, values in batches])
    changes = int(np.count_nonzero(np.diff(labels)))
    if traces[-1].batch.shuffled or changes > min(len(set(labels.tolist())) - 1, len(batches)):
        return None
    if len(batches) < FIRST_PASSES or len(labels) < _SAMPLES_TO_PROVE:
        reason = "too few batches were seen to tell whether their classes mix"
        return Skip(reason) if final else Wait(reason)
    loss = traces[-1].class_losses[0]
    classes = loss.inputs[0].shape[-1] if loss.inputs and loss.inputs[0].shape else 0
    order = ", then ".join(f"class {label}" for label in list(dict.fromkeys(labels.tolist()))[:3])
    message = f"The {len(labels):,} samples of {len(batches)} batches in a row come sorted by `{name}`: "
    message += f"all of {order}. The loader does not shuffle."
    sure = classes > 2 or min(np.bincount(labels.clip(0, 1), minlength=2)) >= _FEWEST_SAMPLES
    return found(message, owner=name, sure=bool(sure), source=traces[-1].source, step=traces[0].step)
