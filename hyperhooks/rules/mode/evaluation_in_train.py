from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace.loop import Evaluation
from hyperhooks.trace.parts import at, listed

_DROPOUT = {
    "code": "dropout-in-evaluation",
    "why_unsafe": "scores and predictions are worse, and differ from call to call.",
}


@rule(
    "evaluation-updates-batchnorm",
    Severity.WARNING,
    "held-out data leaks into the model, and each score depends on the rest of its batch.",
    phase="evaluation",
)
def evaluated_in_train_mode(evaluation: Evaluation) -> Verdicts:
    """The trained model runs without grad, but in train mode, so batch norm takes its statistics from that
    data. `no_grad()` does not stop that. Call `model.eval()` first.

    It is a warning for one pass over a DataLoader whose dataset is not trained on, and otherwise an info.
    Statistics that were reset first, as by `update_bn`, are no fault. If the model has dropout, the one
    finding is `dropout-in-evaluation`.

    Bad:

        model.dropout.p = 0.0
        validate(train(model))

    Good:

        model.dropout.p = 0.0
        validate(train(model).eval())
    """
    model = evaluation.model
    layers = [model.layers[name] for name in evaluation.train_layers if name in model.layers]
    dropouts = [layer.name or model.name for layer in layers if layer.dropout]
    norms = [layer.name for layer in layers if layer.running_mean]
    if not (dropouts or norms) or evaluation.statistics_were_reset:
        return
    # Monte Carlo dropout goes over its data many times, and recalibration uses the training data. A loader
    # that reads ahead has no batch left for the last call.
    is_sure = evaluation.held_out_batches >= max(2, evaluation.calls - 1) and evaluation.loader_passes == 1
    effects = [f"dropout is on in {listed(dropouts, 3)}"] * bool(dropouts)
    effects += [f"batch norm updates its statistics in {listed(norms, 3)}"] * bool(norms)
    yield Skip("the model runs in train mode without grad, which may be meant")
    yield found(
        f"{model.name} runs without grad{at(evaluation.source)}, but in train mode, so {', and '.join(effects)}.",
        "call model.eval() before evaluating; no_grad() does not do that.",
        model=model,
        severity=Severity.WARNING if is_sure else Severity.INFO,
        instead={"step": evaluation.step, **(_DROPOUT if dropouts else {})},
        dropout=dropouts[:20],
        batch_norm=norms[:20],
        source=evaluation.source,
    )
