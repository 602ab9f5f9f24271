from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.trace import Loader

_REPEATS = 4
Fault = tuple[str, str, str] | None
"""A severity, a message and a fix."""


@rule("repeated-batches", "error", check="distinct-batches", explains=["repeated-batches"])
def batches_repeat(loader: Loader) -> Verdict:
    """Training gets the same batches again while the DataLoader has others. Full-batch training, overfitting
    one batch, several passes over a batch, and samplers that repeat by design are no fault. Batches that come
    from no DataLoader are not checked.

    | Severity | Evidence |
    | --- | --- |
    | Error | Every worker yields the same batches. |
    | Error | `next(iter(loader))` gives the first batch on every step, from one loader or a new one. |
    | Error | The loader moves on, and the model gets an old batch. |
    | Warning | Eight batches in a row are equal. |
    | Info | Every pass ends after one batch, as a loop with a `break` does. |

    Why it matters: the model sees far less data than the step count suggests, and overfits to it.

    Bad:

        x, y = next(iter(loader))
        loss = F.cross_entropy(model(x), y)

    Good:

        train(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), loader)
    """
    if not all(draw.fingerprint for draw in loader.draws):
        return Skip("the batches hold no tensors whose values vary")
    if len(loader.draws) < _REPEATS or not _is_trained_on(loader):
        return Skip("too few batches from a DataLoader were trained on")
    if (fault := _repeats_in_one_pass(loader) or _restarts(loader) or _goes_stale(loader)) is None:
        return None
    (severity, message, fix), source = fault, loader.draws[-1].source
    message += f"\nThe DataLoader over {loader.dataset} is read at {source}."
    return found(
        message, fix, owner=loader.dataset, severity=severity, num_workers=loader.workers, source=source
    )


def _is_trained_on(loader: Loader) -> bool:
    """A fixed validation batch repeats too. The loop may change a batch before the model gets it."""
    if any(draw.fingerprint & given for draw in loader.draws for given in loader.model_inputs):
        return True
    recent = loader.model_inputs[-_REPEATS:]
    is_likely = loader.is_only_source or (all(recent) and len(set(recent)) < len(recent))
    return is_likely and not any(draw.evaluated for draw in loader.draws[-_REPEATS:])


def _repeats_in_one_pass(loader: Loader) -> Fault:
    start = max((index for index, draw in enumerate(loader.draws) if draw.position == 0), default=0)
    batches, workers = [draw.fingerprint for draw in loader.draws[start:]], max(loader.workers, 1)
    rounds = [
        set(batches[index : index + workers]) for index in range(0, len(batches) - workers + 1, workers)
    ]
    if loader.may_repeat or any(len(group) > 1 for group in rounds):
        return None
    if workers > 1 and len(set().union(*rounds)) >= (3 if workers == 2 else 2):
        message = (
            f"Every batch comes {workers} times, since each worker yields the same (num_workers={workers})."
        )
        return (
            "error",
            message,
            "split the stream by get_worker_info(), and seed each worker's generators apart.",
        )
    has_enough_values = sum(size for size, *_ in batches[0]) >= 8
    if len(batches) >= 2 * max(_REPEATS, workers) and len(set(batches)) == 1 and has_enough_values:
        fix = (
            "see whether the dataset ignores its index, restarts its source, or resets a seed for each batch."
        )
        # With no batching, the dataset may be handing out the whole data set each time.
        return (
            "warning" if loader.batches_itself else "info",
            f"{len(batches)} batches in a row were equal.",
            fix,
        )
    return None


def _restarts(loader: Loader) -> Fault:
    starts = [draw for draw in loader.draws if draw.position == 0][-_REPEATS:]
    if len(starts) < _REPEATS or len({draw.fingerprint for draw in starts}) > 1:
        return None
    drawn = 1 + max(draw.position for draw in loader.draws[loader.draws.index(starts[0]) :])
    # Accelerate's loader reads one batch ahead.
    if drawn > 2 or loader.length <= drawn or not all(draw.asked_by_script for draw in starts):
        return None
    return (
        "error" if sum(draw.one_off for draw in loader.draws) >= _REPEATS - 1 else "info",
        "The loader's iterator is started anew for every step, so only its first batch is trained on.",
        "call iter(loader) once, outside the loop, and next() on that iterator.",
    )


def _goes_stale(loader: Loader) -> Fault:
    given, recent = loader.model_inputs[-_REPEATS:], {draw.fingerprint for draw in loader.draws[-_REPEATS:]}
    fed = {draw.fingerprint for draw in loader.draws if draw.fingerprint & given[-1]}
    if given.count(given[-1]) < _REPEATS or len(recent) < _REPEATS or not fed or fed & recent:
        return None
    message = "The loader hands out new batches, but the model is given one old batch every time."
    return "error", message, "call the model with the loop's own batch, and not with an older variable."
