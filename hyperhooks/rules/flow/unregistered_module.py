from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Verdicts, Wait, found, rule
from hyperhooks.trace import Model, Trace
from hyperhooks.trace.parts import at, listed


@rule(
    "unregistered-module",
    Severity.ERROR,
    "it is not trained, not saved, and not switched by eval() or moved by to().",
    phase="forward",
    explains=["param-not-in-optimizer", "dropout-in-evaluation"],
)
def module_is_outside_the_tree(model: Model, traces: list[Trace], final: bool) -> Verdicts:
    """Error. A module or parameter gets gradients, but is missing from the model's tree and from every
    optimizer. It is not trained or saved, and `eval()` and `to()` pass it by.

    It is found in a list, tuple, dict or plain object on the model, and behind `nn.Parameter(x).to(device)`.
    In an uncompiled model it is also found in a closure or global, and where `forward` makes a new layer on
    every call. A network that is in eval mode, such as a perceptual loss, is only an info, and a frozen one
    is no fault.

    Bad:

        model.heads = [nn.Linear(3, 3)]
        train(model, lambda: F.cross_entropy(model.heads[0](model(x)), y))

    Good:

        model.heads = nn.ModuleList([nn.Linear(3, 3)])
        train(model, lambda: F.cross_entropy(model.heads[0](model(x)), y))
    """
    seen = [trace for trace in traces if model in trace.strays]
    if not seen or any(
        t.traced and t.step > seen[-1].step and any(c.model is model for c in t.calls) for t in traces
    ):
        return
    if seen[-1].step - seen[0].step < 2 and not final:
        yield Wait("the run was too short to tell whether weights outside the model change", trace=True)
        return
    first = {stray.path: stray for trace in reversed(seen) for stray in trace.strays[model]}
    # Weights that move are updated by hand. A layer that is made anew with the same weights is a fixed filter.
    strays = [s for s in seen[-1].strays[model] if (s.checksum != first[s.path].checksum) == s.short_lived]
    # A teacher or a perceptual loss is often kept out of the tree on purpose.
    strays = [stray for stray in strays if not stray.in_eval_mode] or strays
    if not strays:
        return
    stray, names = strays[0], [f"{stray.path} ({stray.kind})" for stray in strays]
    if stray.short_lived:
        message = f"{model.name} makes a new {stray.kind} with new weights in every pass{at(stray.source)}."
        fix = "make it once, in __init__, as an attribute of the model."
    else:
        message = (
            f"{model.name} uses {listed(names)}{at(stray.source)}, whose weights get gradients but are missing "
            "from the model's tree and from every optimizer."
        )
        fix = "assign it to an attribute, or keep it in nn.ModuleList, nn.ModuleDict or nn.ParameterList."
    yield found(
        message,
        fix + " Call to() before nn.Parameter, not after it." * (stray.kind == "Parameter"),
        owner=stray.path.partition("[")[0],
        model=model,
        severity=Severity.INFO if stray.in_eval_mode else Severity.ERROR,
        members=names[:20],
        source=stray.source,
    )
