import math
from collections.abc import Iterator

from hyperhooks.rules import Facts, Skip, Verdict, found, not_seen, rule
from hyperhooks.trace import Backward, Clipping, LoopLog, Op, Trace, Update
from hyperhooks.trace.loop import Row
from hyperhooks.trace.ops import LOSS_SUFFIXES, RESHAPES


@rule("accumulation-not-averaged", "warning", check="accumulation", needs="norms")
def micro_batches_are_not_averaged(update: Update, log: LoopLog, traces: list[Trace]) -> Verdict:
    """Warning. A trainer declares gradient accumulation, but each micro-batch's mean loss reaches backward
    undivided, or divided by their number twice. With transformers' Trainer, the usual cause is a `forward` or
    a `compute_loss` that is handed `num_items_in_batch` and ignores it.

    Why it matters: the gradient and the logged loss are off by that factor, so clipping and the rate do not
    mean what they would without accumulation.

    Fix: have the loss divided once: by num_items_in_batch where the Trainer passes it, and otherwise by the
    trainer or accelerator.backward alone.

    Bad:

        accumulate(model, lambda accelerator, loss: loss.backward())

    Good:

        accumulate(model, lambda accelerator, loss: accelerator.backward(loss))
    """
    rows = log.audited_rows(update)
    passes = [row for row in rows if isinstance(row, Backward)]
    if (count := log.accumulation or 1) == 1 or len(passes) != count:
        return Skip("no trainer declares gradient accumulation")
    if log.engine_averages:
        return Skip("DeepSpeed averages the micro-batches itself")
    trace = next((trace for trace in traces if trace.traced), traces[-1] if traces else Trace())
    terms = [term for loss in trace.losses for term in _means(loss, bool(passes[-1].scale))]
    if not terms:
        return not_seen(trace, "the loss is no mean with a constant weight")
    mean, divisors = min(terms, key=lambda term: math.prod(term[1]))
    is_summed, is_twice = math.prod(divisors) <= 1, divisors.count(count) == 2
    if not (is_summed or is_twice) or _rescaled_later(update, passes[-1], rows):
        return None
    how = "are summed, and not averaged" if is_summed else f"are divided by {count} twice"
    message = f"The trainer declares an accumulation of {count} micro-batches, but their losses {how}: the "
    message += f"gradient is {count} times too {'large' if is_summed else 'small'}.\n"
    message += f"Each is the mean from {trace.describe_loss(mean)}."
    facts: Facts = {"source": trace.source_of(mean), "accumulation": count}
    return found(message, owner="loss", **facts)


def _means(op: Op, scaled: bool, divisors: tuple[float, ...] = ()) -> Iterator[tuple[Op, tuple[float, ...]]]:
    """The means that add up to this number, each with what it is divided by. None, if a sum is among them."""
    terms = [other for other in op.inputs if other.needs_grad]
    numbers = [value for value in op.settings.values() if type(value) in (int, float) and value]
    if op.name in ("mul", "div") and len(terms) == 1 and numbers:
        yield from _means(terms[0], scaled, (*divisors, abs(numbers[0]) ** (1 if op.name == "div" else -1)))
    elif op.name == "mul" and len(terms) == 1 and scaled:
        yield from _means(terms[0], False, divisors)
    elif op.name in (*RESHAPES, "add", "sub", "neg") and not op.shape:
        parts = [list(_means(term, scaled, divisors)) for term in terms]
        yield from (item for items in parts for item in items if all(parts))
    elif _is_mean(op):
        yield op, divisors


def _is_mean(op: Op) -> bool:
    if op.name == "mean":
        return bool(op.inputs) and math.prod(op.inputs[0].shape) > 1
    return op.name.endswith(LOSS_SUFFIXES) and op.settings.get("reduction", "mean") in ("mean", "batchmean")


def _rescaled_later(update: Update, last: Backward, rows: list[Row]) -> bool:
    """Whether the loop itself scales the gradients between backward and the update."""
    made = math.hypot(*last.after[update.optimizer])
    made /= 1 if update.unscales_itself else last.scale or 1
    made *= math.prod(row.factor for row in rows if isinstance(row, Clipping))
    return update.before is None or not math.isclose(math.hypot(*update.before), made, rel_tol=0.2)
