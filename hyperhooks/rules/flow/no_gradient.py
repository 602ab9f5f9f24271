from hyperhooks.rules import Blind, Facts, Skip, Verdict, Verdicts, Wait, found, rule
from hyperhooks.trace import LoopLog, Parameter, Trace
from hyperhooks.trace.flow import Cut, cuts_of, possible_originals, starving, why_unseen
from hyperhooks.trace.parts import describe, in_train_mode, listed, parts_of, witnesses

_TOO_SHORT = "the run was too short to tell why some parameters have no gradient"
_FIXES = {
    "detach": "remove the detach",
    "no_grad": "move the call out of no_grad",
    "reentrant checkpointing": "no input of the checkpoint requires grad. Pass use_reentrant=False, call "
    "enable_input_require_grads()",
}


@rule(
    "no-gradient",
    "error",
    phase="backward",
    explains=["zero-gradient", "tower-never-runs"],
    needs="gradients",
)
def gradient_is_cut(log: LoopLog, traces: list[Trace], final: bool) -> Verdicts:
    """A trainable parameter of an optimizer gets no gradient. The traced passes show whether the loss depends
    on it, and at which line its graph is cut. The finding comes after eight updates, or when the run ends, so
    a part may be detached for fewer on purpose.

    | Severity | When |
    | --- | --- |
    | Error | The cut is a `detach`, `.data`, `no_grad` or reentrant checkpointing. |
    | Error | No parameter at all gets a gradient. |
    | Warning | The cut is `argmax`, `item` or another operator with no derivative. |
    | Info | The part is in eval mode, began as a copy of a trained part, or only supplies a loss's target. |
    | Info | Its output is unused, as a pooler's often is. |
    | None | Its weights move all the same, as a momentum encoder's do. |

    Why it matters: this part stays as it is while the loss still falls.

    Bad:

        loss = F.cross_entropy(model.head(model.encoder(x).detach()), y)

    Good:

        loss = F.cross_entropy(model.head(model.encoder(x)), y)
    """
    suspects, fed = starving(log), log.fed
    if not (traces or log.backwards):
        yield Blind("the loop computes its gradients without backward()")
    elif not suspects:
        yield None if fed else Skip("no optimizer holds a trainable parameter of the model")
    else:
        ripe = [parameter for parameter in suspects if parameter.starved_updates >= 2]
        is_due = any(p.readings > 1 for p in ripe) and (final or all(p.starved_updates >= 8 for p in ripe))
        twins = possible_originals(suspects, fed)
        if not (final and is_due):
            unread = [p for own, others in twins.items() for p in (own, *others) if p.first_checksum is None]
            weights = [] if is_due else [*witnesses(suspects), *unread]
            yield Wait(_TOO_SHORT, trace=_needs_another_trace(log, traces, suspects), weights=weights)
        if is_due:
            copies = {
                own for own in twins for other in twins[own] if own.first_checksum == other.first_checksum
            }
            yield from _explain(ripe, fed, copies, traces, final)


def _needs_another_trace(log: LoopLog, traces: list[Trace], suspects: list[Parameter]) -> bool:
    """With several optimizers, a part may run one pass before it trains. A tower skips some batches."""
    traced = [trace for trace in traces if trace.traced]
    kinds, traced_kinds = ({frozenset(c.fields) for t in some for c in t.calls} for some in (traces, traced))
    return len(traced) <= min(len(log.optimizers), 3) or (
        kinds > traced_kinds and not all(p.ran for p in suspects)
    )


def _explain(
    starved: list[Parameter], fed: list[Parameter], copies: set[Parameter], traces: list[Trace], final: bool
) -> Verdicts:
    cuts, step = cuts_of(traces, starved), traces[0].step if traces else None
    if not (fed or cuts):
        message = f"Backward runs, but no gradient reaches {describe(starved)}, nor any other parameter."
        fix = "look for a loss that is rebuilt from NumPy or from numbers, and for a stray requires_grad_()."
        yield found(message, fix, about=starved, step=step)
        return
    if len(cuts) < len(starved) and (unseen := why_unseen(traces)):
        yield Blind(f"some parameters get no gradient, but {unseen}")
    by_cause: dict[str | None, list[Parameter]] = {}
    for part in parts_of(cuts, beside=fed):
        is_fixture = copies.intersection(part.parameters) or (
            in_train_mode(fed) and not in_train_mode(part.parameters)
        )
        for parameter in part.parameters:
            cut = cuts[parameter][0]
            by_cause.setdefault(None if is_fixture or cut.only_target else cut.how, []).append(parameter)
    for how, parameters in by_cause.items():
        if how or final:  # what is only worth knowing waits, since a later batch may settle it
            yield _cut_off(parameters, [cut for p in parameters for cut in cuts[p]], how is None, step)
    if final and (unused := [parameter for parameter in starved if parameter.ran and parameter not in cuts]):
        message = f"No gradient reaches {describe(unused)}: the output is computed, but not trained on."
        yield found(
            message,
            "if it should learn, use its output.",
            about=unused,
            severity="info",
            why_unsafe="",
            step=step,
        )


def _cut_off(parameters: list[Parameter], cuts: list[Cut], is_meant: bool, step: int | None) -> Verdict:
    first, places = cuts[0], {(cut.how, cut.op.site.own_line): cut for cut in reversed(cuts)}
    message = f"The loss depends on {describe(parameters)}, but no gradient gets there."
    message += f"\nThe graph is cut by {listed([*places.values()], 3)}."
    if is_meant:
        message += "\nThat may be meant: it is in eval mode, a copy of a trained part, or a loss's target."
    fix = _FIXES.get(first.how, f"{first.how} passes no gradient. Replace it")
    fix += ", or freeze the part with requires_grad_(False)."
    severity = "info" if is_meant else "warning" if first.has_no_derivative else "error"
    facts: Facts = {"source": first.op.site.source, "operator": first.how}
    return found(message, fix, about=parameters, severity=severity, step=step, **facts)
