from hyperhooks.rules import Blind, Skip, Verdict, Wait, found, rule
from hyperhooks.trace import LoopLog, Trace
from hyperhooks.trace.flow import feeding_loss, starving, why_unseen
from hyperhooks.trace.parts import describe, listed, members, parts_of


@rule("tower-never-runs", "warning", phase="forward", needs="gradients")
def tower_never_runs(log: LoopLog, traces: list[Trace], final: bool) -> Verdict:
    """A trainable part has not run in eight updates. It is a warning if the model is also given an image,
    audio or video field on which the loss does not depend. Otherwise it is an info, since the batches may
    just not have needed the part. Numbered parts, such as experts and dropped layers, are left out.

    Why it matters: the model learns without this input, and the tower stays as it is.

    Fix: see that the input is in the batch, and that forward reads it and calls the tower with it.

    Bad:

        fusion.forward = lambda text, image: fusion.words(text) + 0 * len(image / 255)
        train(fusion, lambda batch: fusion(**batch).square().mean(), DataLoader(examples, 4))

    Good:

        train(fusion, lambda batch: fusion(**batch).square().mean(), DataLoader(examples, 4))
    """
    idle = parts_of(parameter for parameter in starving(log) if not parameter.ran)
    if not log.fed or not (towers := members(part for part in idle if part.is_tower)):
        return None if log.fed else Skip("no parameter of the model had a gradient")
    if unseen := why_unseen(traces):
        return Blind(f"some parameters get no gradient, but {unseen}")
    # An item of a tuple may be a target that this model has no use for.
    inputs = [
        (t, op, op.given.name) for t in traces if t.traced for op in t.ops if op.given and op.given.is_signal
    ]
    unused = {name for _, _, name in inputs if not name.startswith(("batch.", "args."))}
    unused -= {name for trace, op, name in inputs if op in feeding_loss(trace)}
    if min(parameter.starved_updates for parameter in towers) < (2 if final else 8) or not (unused or final):
        return Wait("the run was too short to tell why some parameters have no gradient")
    message = f"No pass has run the trainable {describe(towers)}"
    if not unused:
        message += ". The batches so far may not have needed it."
        return found(message, about=towers, severity="info", why_unsafe="")
    message += f", though the model is given {listed(sorted(unused))}, on which the loss does not depend."
    return found(message, about=towers, fields=sorted(unused))
