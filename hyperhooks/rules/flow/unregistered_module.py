from hyperhooks.rules import Verdict, Wait, found, rule
from hyperhooks.trace import Model, Trace
from hyperhooks.trace.parts import at, listed


@rule(
    "unregistered-module",
    "error",
    phase="forward",
    explains=["param-not-in-optimizer", "dropout-in-evaluation"],
)
def module_is_outside_the_tree(model: Model, traces: list[Trace], final: bool) -> Verdict:
    """Error. A module or parameter gets gradients, but is missing from the model's tree and from every
    optimizer. It is found in a list, tuple, dict or plain object on the model, and behind
    `nn.Parameter(x).to(device)`. It is also found in a closure or global, and where an uncompiled
    `forward` makes a new layer on every call. A network that is in eval mode, such as a perceptual loss, is
    only an info, and a frozen one is no fault.

    Why it matters: it is not trained, not saved, and not switched by eval() or moved by to().

    Fix: make it once, as an attribute of the model, or in nn.ModuleList, nn.ModuleDict or nn.ParameterList.
    Call to() before nn.Parameter, not after it.

    Bad:

        model.heads = [nn.Linear(3, 3)]
        train(model, lambda: F.cross_entropy(model.heads[0](model(x)), y))

    Good:

        model.heads = nn.ModuleList([nn.Linear(3, 3)])
        train(model, lambda: F.cross_entropy(model.heads[0](model(x)), y))
    """
    seen = [trace for trace in traces if model in trace.strays]
    later = (trace for trace in traces if trace.traced and seen and trace.step > seen[-1].step)
    if not seen or any(call.model is model for trace in later for call in trace.calls):
        return None
    if seen[-1].step - seen[0].step < 2 and not final:
        return Wait("the run was too short to tell whether weights outside the model change", trace=True)
    first = {stray.path: stray.checksum for trace in reversed(seen) for stray in trace.strays[model]}
    # Weights that move are updated by hand. A layer that is made anew with equal weights is a fixed filter.
    strays = [
        stray
        for stray in seen[-1].strays[model]
        if (stray.checksum != first[stray.path]) == stray.short_lived
    ]
    if not (strays := [stray for stray in strays if not stray.in_eval_mode] or strays):
        return None
    stray, names = strays[0], [f"{stray.path} ({stray.kind})" for stray in strays]
    if stray.short_lived:
        message = f"{model.name} makes a new {stray.kind} with new weights in every pass{at(stray.source)}."
    else:
        message = f"{model.name} uses {listed(names)}{at(stray.source)}, whose weights get gradients but are "
        message += "missing from the model's tree and from every optimizer."
    owner, sure = stray.path.partition("[")[0], not stray.in_eval_mode
    return found(message, owner=owner, model=model, sure=sure, members=names[:20], source=stray.source)
