from hyperhooks.names import in_words
from hyperhooks.rules import Facts, Verdict, found, rule
from hyperhooks.trace import Evaluation
from hyperhooks.trace.parts import at, listed

_WITH_DROPOUT: Facts = {
    "code": "dropout-in-evaluation",
    "why_unsafe": "scores are worse, and differ from call to call.",
}


@rule("evaluation-updates-batchnorm", "warning")
def evaluated_in_train_mode(evaluation: Evaluation) -> Verdict:
    """The trained model runs without grad, but in train mode, so batch norm takes its statistics from that
    data. It is a warning for one pass over a DataLoader whose dataset is not trained on, and otherwise an
    info. Statistics that were reset first, as by `update_bn`, are no fault. If the model has dropout, the one
    finding is `dropout-in-evaluation`.

    Why it matters: held-out data leaks into the model, and each score depends on the rest of its batch.

    Fix: call model.eval() before evaluating; no_grad() does not do that.

    Bad:

        model.dropout.p = 0.0
        validate(train(model))

    Good:

        model.dropout.p = 0.0
        validate(train(model).eval())
    """
    model, source = evaluation.model, evaluation.source
    dropouts = [layer.name or model.name for layer in evaluation.train_layers if layer.dropout]
    norms = [layer.name for layer in evaluation.train_layers if layer.running_mean]
    if not (dropouts or norms) or evaluation.statistics_were_reset:
        return None
    # Monte Carlo dropout goes over its data many times, and recalibration uses the training data. A loader
    # that reads ahead has no batch left for the last call.
    sure = evaluation.held_out_batches >= max(2, evaluation.calls - 1) and evaluation.loader_passes == 1
    effects = [f"dropout is on in {listed([*map(in_words, dropouts)], 3)}"] if dropouts else []
    effects += [f"batch norm updates its statistics in {listed([*map(in_words, norms)], 3)}"] if norms else []
    message = f"{model.name} runs without grad{at(source)}, but in train mode, so {', and '.join(effects)}."
    facts: Facts = {
        "dropout": dropouts[:20],
        "batch_norm": norms[:20],
        "source": source,
        "step": evaluation.step,
    }
    return found(message, model=model, sure=sure, **facts, **(_WITH_DROPOUT if dropouts else {}))
