from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import LoopLog, Parameter, Trace
from hyperhooks.trace.flow import Cut, cuts_of, starving
from hyperhooks.trace.parts import (
    about,
    describe,
    in_train_mode,
    listed,
    members,
    parts_of,
    unmoved,
    witnesses,
)

_TOO_SHORT = "the run was too short to tell why some parameters have no gradient"
_FREEZE = "or freeze the part with requires_grad_(False)."
_FIXES = {
    "detach": f"remove the detach, {_FREEZE}",
    "no_grad": f"move the call out of no_grad, {_FREEZE}",
    "reentrant checkpointing": "no input of the checkpoint requires grad. Pass use_reentrant=False, or call "
    "enable_input_require_grads().",
}


@rule(
    "no-gradient",
    Severity.ERROR,
    "this part stays as it is while the loss still falls.",
    phase="backward",
    explains=["zero-gradient", "tower-never-runs"],
    needs="gradients",
)
def gradient_is_cut(log: LoopLog, traces: list[Trace], final: bool) -> Verdicts:
    """A trainable parameter of an optimizer gets no gradient, so it stays as it is while the loss still falls.
    The traced passes show whether the loss depends on it, and at which line its graph is cut. The finding
    comes after eight updates, or when the run ends, so a part may be detached for fewer on purpose.

    | Severity | When |
    | --- | --- |
    | Error | The cut is a `detach`, `.data`, `no_grad` or reentrant checkpointing. Or nothing gets a gradient. |
    | Warning | It is `argmax`, `item` or another operator with no derivative. |
    | Info | The part is in eval mode, began as a copy of a trained part, or only supplies a loss's target. |
    | Info | Its output is unused, as a pooler's often is. |
    | None | Its weights move all the same, as a momentum encoder's do. |

    A cut inside compiled code cannot be seen, so there the check is blind.

    Bad:

        loss = F.cross_entropy(model.head(model.encoder(x).detach()), y)

    Good:

        loss = F.cross_entropy(model.head(model.encoder(x)), y)
    """
    if not traces and not log.backwards:
        yield Blind("the loop computes its gradients without backward()")
        return
    fed = [parameter for parameter in log.parameters if parameter.first_gradient is not None]
    suspects = members(unmoved(starving(log)))
    if not suspects:
        yield from [Skip("no optimizer holds a trainable parameter of the model")] * (not fed)
        return
    ripe = [parameter for parameter in suspects if parameter.starved_updates >= 2]
    is_due = bool(ripe) and (final or all(parameter.starved_updates >= 8 for parameter in ripe))
    twins = _twins(suspects, fed)
    if not final:
        # With several optimizers, a part may run in the pass before the one that trains it. A tower runs
        # only on batches that have its input.
        kinds = [
            {frozenset(call.fields) for t in traces if t.traced == traced for call in t.calls}
            for traced in (False, True)
        ]
        owed = sum(t.traced for t in traces) < min(len(log.optimizers) + 1, 4) or (
            kinds[0] - kinds[1] and not all(p.ran for p in suspects)
        )
        unread = [
            p for p in (*twins, *(twin for own in twins.values() for twin in own)) if p.first_checksum is None
        ]
        yield Wait(_TOO_SHORT, trace=bool(owed), weights=[] if is_due else [*witnesses(suspects), *unread])
    if not is_due or not any(parameter.readings > 1 for parameter in ripe):
        yield from [Blind(_TOO_SHORT)] * final
        return
    cuts, when = cuts_of(traces, ripe), {"step": traces[0].step} if traces else {}
    if not fed and not cuts:
        yield found(
            f"Backward runs, but no gradient reaches {describe(ripe)}, nor any other parameter.",
            "the loss is not connected to the model. Look for a tensor that is rebuilt from NumPy or from "
            "numbers, and for a requires_grad_() that silenced an error.",
            instead=when,
            **about(ripe),
        )
        return
    if hidden := next((trace.hidden for trace in traces if trace.hidden and len(cuts) < len(ripe)), None):
        yield Blind(f"some parameters get no gradient, but {hidden}")
    copies = {
        p
        for p, others in twins.items()
        if any(p.first_checksum == o.first_checksum is not None for o in others)
    }
    by_cause: dict[str | None, list[Parameter]] = {}
    for part in parts_of(cuts, beside=fed):
        is_fixture = (in_train_mode(fed) and not in_train_mode(part.parameters)) or not copies.isdisjoint(
            part.parameters
        )
        for parameter in part.parameters:
            cut = cuts[parameter][0]
            by_cause.setdefault(None if is_fixture or cut.only_target else cut.how, []).append(parameter)
    for how, parameters in by_cause.items():
        own = [cut for parameter in parameters for cut in cuts[parameter]]
        facts = {**about(parameters), "source": own[0].op.site.source, "operator": own[0].how}
        if how is not None:
            yield found(
                f"The loss depends on {describe(parameters)}, but no gradient gets there.\nThe graph is cut by {_words(own)}.",
                _FIXES.get(how, f"{how} passes no gradient. Replace it, {_FREEZE}"),
                severity=Severity.WARNING if own[0].has_no_derivative else Severity.ERROR,
                instead=when,
                **facts,
            )
        elif final:  # a later batch may still settle it
            yield found(
                f"The way to {describe(parameters)} is cut by {_words(own)}.\n"
                "That may be meant: it is in eval mode, a copy of a trained part, or only the target of a loss.",
                "freeze it with requires_grad_(False) if it should not learn.",
                severity=Severity.INFO,
                instead=when,
                **facts,
            )
    if final and (unused := [parameter for parameter in ripe if parameter.ran and parameter not in cuts]):
        yield found(
            f"No gradient reaches {describe(unused)}: the output is computed, but not trained on.",
            "if it should learn, use its output.",
            severity=Severity.INFO,
            instead={**when, "why_unsafe": ""},
            **about(unused),
        )


def _twins(suspects: list[Parameter], fed: list[Parameter]) -> dict[Parameter, list[Parameter]]:
    """For one matrix of each part, the trained ones that it may be a copy of, as a target network is."""
    twins = {}
    for part in parts_of(suspects)[:32]:
        for own in [p for p in part.parameters if len(p.shape) > 1 and part.parameters[1:]][:1]:
            home = part.model.part_of(own.name)
            alike = [
                p
                for p in fed
                if p.shape == own.shape and (p.model is not part.model or part.model.part_of(p.name) != home)
            ]
            twins[own] = sorted(alike, key=lambda p: p.name.partition(".")[2] != own.name.partition(".")[2])[
                :4
            ]
    return twins


def _words(cuts: list[Cut]) -> str:
    places = {}
    for cut in cuts:
        line, own_line = cut.op.site.line, cut.op.site.own_line
        places.setdefault(
            (cut.how, own_line),
            f"{cut.how} at {line}" + f" (called from {own_line})" * (own_line not in (None, line)),
        )
    return listed(list(places.values()), 3)
