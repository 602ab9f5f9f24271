from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.rules.learning.causes import has_metric_scores
from hyperhooks.trace import Curve, LoopLog
from hyperhooks.trace.ops import MATRIX_LAYERS
from hyperhooks.trace.starts import starts_untrained
from hyperhooks.trace.units import weight_of


@rule("first-loss-too-high", "warning", phase="forward", explains=["loss-diverges"], gives_way=True)
def first_loss_is_far_above_chance(start: Curve, log: LoopLog) -> Verdict:
    """Warning. An untrained model's first loss is far above that of an output of zeros: three times, and by
    4, for cross-entropy, and a hundred times for a regression. It is an info if the model has been trained
    before, since it may be sure of other labels, and if its weights are usual and the script scales the
    scores, as in metric learning.

    Why it matters: the first steps are spent on shrinking the outputs, and their huge gradients can kill
    units.

    Fix: start the last layer with smaller weights. A head that is tied to an embedding needs a standard
    deviation near 0.02, and `nn.Embedding` starts at 1.

    Bad:

        nn.init.normal_(model.head.weight, std=30)
        train(model)

    Good:

        nn.init.normal_(model.head.weight, std=0.02)
        train(model)
    """
    if not start.first_fits:
        return Skip("the first loss is of no kind whose chance level is known")
    fit = max(start.first_fits, key=lambda fit: fit.loss - fit.blank)
    limit = max(3 * fit.blank, fit.blank + 4) if fit.is_classification else max(100 * fit.blank, 100)
    if fit.loss < limit:
        return None
    message = f"The first {fit.name} is {fit.loss:.3g} for each element, and zeros would get {fit.blank:.3g}."
    trace = log.first_trace
    layers = [op for op in trace.loss_ops if op.name in MATRIX_LAYERS] if trace else []
    head = next(filter(None, map(weight_of, layers)), None)
    # Against the spread that keeps a signal's size. A table that is only looked up has no such spread.
    used = {weight_of(op) for op in (trace.ops if trace else ()) if op.name in MATRIX_LAYERS - {"embedding"}}
    gains = {p: p.start.rms * (p.size / p.shape[0]) ** 0.5 for p in start.trained if p in used and p.start}
    large = [parameter for parameter, gain in gains.items() if gain > 2.5]
    if culprit := head if head in large else max(large, key=gains.__getitem__, default=None):
        message += f"\nThe weights of {culprit.name} start {gains[culprit]:.0f} times as large as 1 / √fan-in"
        message += f", and {len(large) - 1} other matrices are large too." if large[1:] else "."
    else:
        message += (
            "\nNo layer starts with large weights, so look at the inputs' scale, a sum or a temperature."
        )
    culprit = culprit or head or next((p for p in start.trained if p.model), None)
    # No training leaves every matrix that large, whatever the biases look like.
    is_untrained = starts_untrained(culprit.model if culprit else None) or (
        len(gains) > 1 and min(gains.values()) > 4
    )
    sure = is_untrained and not log.first_step and start is log.curves[0]
    sure = sure and (bool(large) or not has_metric_scores(log))
    return found(
        message,
        about=[culprit] if culprit else [],
        sure=sure,
        step=fit.step,
        loss=fit.loss,
        chance=fit.blank,
    )
