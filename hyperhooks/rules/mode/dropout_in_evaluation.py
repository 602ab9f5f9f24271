from hyperhooks.rules import Blind, Facts, Verdicts, found, rule
from hyperhooks.trace import Trace


@rule("dropout-in-evaluation", "error")
def dropout_ignores_eval_mode(eval_trace: Trace) -> Verdicts:
    """Error. A dropout operator runs inside a module in eval mode. The first two evaluation calls of a model,
    or of each part that the loop calls, are checked. The check is blind if code that cannot be seen draws
    random numbers. Dropout layers that are left in train mode, as for Monte Carlo dropout, give an info. A
    whole validation in train mode gives a warning, as described under `evaluation-updates-batchnorm`.

    Why it matters: scores and predictions are worse, and differ from call to call.

    Fix: pass training=self.training to F.dropout, and a dropout_p of 0.0 to scaled_dot_product_attention
    unless self.training. Or use an nn.Dropout that is an attribute of the module.

    Bad:

        model.forward = lambda x: model.head(F.dropout(model.encoder(x), 0.1))
        validate(train(model).eval())

    Good:

        model.forward = lambda x: model.head(F.dropout(model.encoder(x), 0.1, training=model.training))
        validate(train(model).eval())
    """
    if eval_trace.drew_random_numbers and not eval_trace.is_complete:
        yield Blind(f"an evaluation draws random numbers, but {eval_trace.hidden or 'none was traced'}")
    reported = set()  # a layer's line runs again in every copy of the layer
    for op in eval_trace.ops:
        if not (op.dropout and op.dropout.active and (model := op.site.model)):
            continue
        # A dropout module that is missing from the tree never hears of eval().
        layer = model.layers.get((op.site.module or "").partition("<")[0].rstrip("."))
        if layer is None or (layer.training and model.layers[""].training) or layer.training in reported:
            continue
        reported.add(layer.training)
        place: Facts = {
            "owner": layer.name,
            "model": model,
            "at": op,
            "source": op.site.line,
            "rate": op.dropout.rate,
        }
        if layer.training:
            message = f"{layer} is in train mode while the model is evaluated, as for Monte Carlo dropout."
            yield found(message, "if that is not meant, call model.eval() last.", severity="info", **place)
        else:
            yield found(f"{layer} is in eval mode, but {op.name} at {op.site.line} drops values.", **place)
