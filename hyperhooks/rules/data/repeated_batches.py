from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Loader

_REPEATS = 4


@rule(
    "repeated-batches",
    Severity.ERROR,
    "the model sees far less data than the step count suggests, and overfits to it.",
    check="distinct-batches",
    phase="data",
    explains=["repeated-batches"],
)
def batches_repeat(loader: Loader) -> Verdicts:
    """Training gets the same batches again while the DataLoader has others.

    | Severity | Evidence |
    | --- | --- |
    | Error | Every worker yields the same batches. |
    | Error | `next(iter(loader))` gives the first batch on every step, from one loader or a new one. |
    | Error | The loader moves on, and the model gets an old batch. |
    | Warning | Eight batches in a row are equal. |
    | Info | Every pass ends after one batch, as a loop with a `break` does. |

    Full-batch training, overfitting one batch, several passes over a batch, and samplers that repeat by
    design are no fault. Batches that come from no DataLoader are not checked.

    Bad:

        loss = F.cross_entropy(model((batch := next(iter(loader)))[0]), batch[1])

    Good:

        train(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), loader)
    """
    draws, inputs = loader.draws, loader.model_inputs[-_REPEATS:]
    if not all(draw.fingerprint for draw in draws):
        yield Skip("the batches hold no tensors whose values vary")
    elif len(draws) < _REPEATS or not _is_trained_on(loader):
        yield Skip("too few batches from a DataLoader were trained on")
    elif (
        fault := _in_one_pass(loader)
        or _restarts(loader)
        or (len(inputs) == _REPEATS and _goes_stale(loader))
    ):
        yield found(
            f"{fault[0]}\nThe DataLoader over {loader.dataset} is read at {draws[-1].source}.",
            fault[1],
            owner=loader.dataset,
            severity=fault[2],
            num_workers=loader.workers,
            source=draws[-1].source,
        )


def _is_trained_on(loader: Loader) -> bool:
    """A fixed validation batch repeats too. The loop may change a batch before the model gets it."""
    if any(draw.fingerprint & given for draw in loader.draws for given in loader.model_inputs):
        return True
    recent = loader.model_inputs[-_REPEATS:]
    inputs_repeat = all(recent) and len(set(recent)) < len(recent)
    return not any(draw.evaluated for draw in loader.draws[-_REPEATS:]) and (
        inputs_repeat or loader.is_only_source
    )


def _in_one_pass(loader: Loader) -> tuple[str, str, Severity] | None:
    start = max((index for index, draw in enumerate(loader.draws) if draw.position == 0), default=0)
    batches, workers = (
        [draw.fingerprint for draw in loader.draws[start:] if not loader.may_repeat],
        loader.workers,
    )
    rounds = (
        [set(batches[i : i + workers]) for i in range(0, len(batches) - workers + 1, workers)]
        if workers > 1
        else []
    )
    if all(len(group) == 1 for group in rounds) and len(set().union(*rounds)) >= (3 if workers == 2 else 2):
        return (
            f"Every batch comes {workers} times, since each worker yields the same data (num_workers={workers}).",
            "split the stream by torch.utils.data.get_worker_info(), and seed each worker's generators apart.",
            Severity.ERROR,
        )
    if (
        len(batches) >= 2 * max(_REPEATS, workers)
        and len(set(batches)) == 1
        and sum(entry[0] for entry in batches[0]) >= 8
    ):
        return (
            f"The last {len(batches)} batches have all been the same.",
            "see whether the dataset ignores its index, restarts its source, or resets a seed for each batch.",
            # With no batching, the dataset may be handing out the whole data set each time.
            Severity.WARNING if loader.batches_itself else Severity.INFO,
        )
    return None


def _restarts(loader: Loader) -> tuple[str, str, Severity] | None:
    starts = [draw for draw in loader.draws if draw.position == 0][-_REPEATS:]
    if len(starts) < _REPEATS or len({draw.fingerprint for draw in starts}) > 1:
        return None
    drawn = 1 + max(draw.position for draw in loader.draws[loader.draws.index(starts[0]) :])
    # Accelerate's loader reads one batch ahead.
    if drawn > 2 or loader.length <= drawn or not all(draw.asked_by_script for draw in starts):
        return None
    return (
        "The loader's iterator is started anew for every step, so only its first batch is trained on.",
        "call iter(loader) once, outside the loop, and next() on that iterator.",
        Severity.ERROR if sum(draw.one_off for draw in loader.draws) >= _REPEATS - 1 else Severity.INFO,
    )


def _goes_stale(loader: Loader) -> tuple[str, str, Severity] | None:
    given, recent = (
        set(loader.model_inputs[-_REPEATS:]),
        {draw.fingerprint for draw in loader.draws[-_REPEATS:]},
    )
    if len(given) > 1 or len(recent) < _REPEATS:
        return None
    fed = {draw.fingerprint for draw in loader.draws if draw.fingerprint & loader.model_inputs[-1]}
    if not fed or fed & recent:
        return None
    return (
        "The loader hands out new batches, but the model is given one old batch every time.",
        "call the model with the loop's own batch, and not with an older variable.",
        Severity.ERROR,
    )
