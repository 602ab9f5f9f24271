from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Verdicts, found, rule
from hyperhooks.trace import Trace


@rule(
    "dropout-in-evaluation",
    Severity.ERROR,
    "scores and predictions are worse, and differ from call to call.",
    phase="evaluation",
)
def dropout_ignores_eval_mode(eval_trace: Trace) -> Verdicts:
    """Error. A dropout operator runs inside a module in eval mode, so scores are worse and differ from call to
    call. `F.dropout` and `scaled_dot_product_attention` know nothing of `eval()` unless they are told.

    The first two evaluation calls of a model, or of each part that the loop calls, are checked. The check is
    blind if compiled code draws random numbers. Dropout layers that are left in train mode, as for Monte
    Carlo dropout, give an info. A whole validation in train mode gives a warning: see
    [evaluation-updates-batchnorm](#evaluation-updates-batchnorm).

    Bad:

        model.forward = lambda x: model.head(F.dropout(model.encoder(x), 0.1))
        validate(train(model).eval())

    Good:

        model.forward = lambda x: model.head(F.dropout(model.encoder(x), 0.1, training=model.training))
        validate(train(model).eval())
    """
    if eval_trace.drew_random_numbers and (eval_trace.hidden or not eval_trace.traced):
        yield Blind(
            f"an evaluation draws random numbers, but {eval_trace.hidden or 'none that followed could be traced'}"
        )
    reported = set()  # a layer's line runs again in every copy of the layer
    for op in eval_trace.ops:
        if not (op.dropout and op.dropout.active and (model := op.site.model)):
            continue
        # A dropout module that is missing from the tree never hears of eval().
        layer = model.layers.get((op.site.module or "").partition("<")[0].rstrip("."))
        if layer is None or (layer.training and model.layers[""].training) or layer.training in reported:
            continue
        reported.add(layer.training)
        if layer.training:
            message = f"{layer} is in train mode while the model is evaluated, as for Monte Carlo dropout."
            fix = "if that is not meant, call model.eval() after the layer is added."
        else:
            message = f"{layer} is in eval mode, but {op.name} at {op.site.line} drops values at a rate of {op.dropout.rate:g}."
            fix = "pass training=self.training, or use an nn.Dropout that is an attribute of the module."
            if "attention" in op.name:
                fix = "pass a dropout_p of 0.0 unless self.training: this function knows nothing of eval()."
        severity = Severity.INFO if layer.training else Severity.ERROR
        yield found(
            message,
            fix,
            owner=layer.name,
            model=model,
            at=op,
            severity=severity,
            source=op.site.line,
            rate=op.dropout.rate,
        )
