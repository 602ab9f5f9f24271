"""The verdict on trainable parameters that ran, but got no gradient."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hyperhooks.events import Param
from hyperhooks.findings import Finding, Severity
from hyperhooks.hooks.audit.flow.evidence import Evidence
from hyperhooks.hooks.audit.flow.trace import UNSEEN, Cut
from hyperhooks.hooks.audit.parts import about, describe, in_train_mode, listed, parts_of
from hyperhooks.hooks.gradient_groups import NO_GRADIENT

_FREEZE = "or freeze the part with requires_grad_(False)."
_FIXES = {
    "detach": f"remove the detach, {_FREEZE}",
    "no_grad": f"move the call out of no_grad, {_FREEZE}",
    "reentrant checkpointing": "no input of the checkpoint requires grad. Pass use_reentrant=False, or call "
    "enable_input_require_grads().",
}


def judge(
    suspects: Sequence[Param], fed: Collection[Param], copies: Collection[Param], evidence: Evidence
) -> list[Finding]:
    """`copies` started out equal to parameters that train."""
    severed = [param for param in suspects if param in evidence.cuts]
    if not fed and not severed:
        return [_nothing_learns(suspects)]
    some_train = in_train_mode(fed)
    faulty: dict[Cut, list[Param]] = {}
    meant = []
    for part in parts_of(severed, beside=fed):
        in_eval = not in_train_mode(part.parameters)
        is_fixture = (in_eval and some_train) or any(param in copies for param in part.parameters)
        for param in part.parameters:
            cuts = [cut for cut in evidence.cuts[param] if not cut.is_target]
            if cuts and not is_fixture:
                faulty.setdefault(cuts[0], []).append(param)
            else:
                meant.append(param)
    findings = [_cut_off(parameters, evidence) for parameters in _by_cause(faulty)]
    if meant:
        findings.append(_held_still(meant, evidence))
    if unused := [param for param in suspects if param in evidence.ran and param not in evidence.cuts]:
        findings.append(_unused(unused))
    return findings


def _by_cause(faulty: dict[Cut, list[Param]]) -> list[list[Param]]:
    """One `no_grad` block may hold several calls, and one setting checkpoints every layer."""
    causes: dict[str, list[Param]] = {}
    for cut, parameters in faulty.items():
        causes.setdefault(cut.how, []).extend(parameters)
    return list(causes.values())


def _cuts_of(parameters: Sequence[Param], evidence: Evidence) -> list[Cut]:
    cuts = dict.fromkeys(cut for param in parameters for cut in evidence.cuts[param])
    return sorted(cuts, key=lambda cut: cut.is_target)


def _words(cuts: Sequence[Cut]) -> str:
    def place(cut: Cut) -> str:
        caller = f" (called from {cut.own_source})" if cut.own_source not in (None, cut.source) else ""
        return f"{cut.how} {'before' if cut.how == UNSEEN else 'at'} {cut.source}{caller}"

    return listed(list(dict.fromkeys(map(place, cuts))), 3)


def _cut_off(parameters: Sequence[Param], evidence: Evidence) -> Finding:
    cuts = _cuts_of(parameters, evidence)
    return NO_GRADIENT.finding(
        f"The loss depends on {describe(parameters)}, but no gradient gets there.\n"
        f"The graph is cut by {_words(cuts)}.",
        severity=Severity.WARNING if cuts[0].is_discrete else Severity.ERROR,
        phase="backward",
        remediation=_FIXES.get(cuts[0].how, f"{cuts[0].how} passes no gradient. Replace it, {_FREEZE}"),
        explains=("zero-gradient", "tower-never-runs"),
        **about(parameters, source=cuts[0].own_source or cuts[0].source, operator=cuts[0].how),
    )


def _held_still(parameters: Sequence[Param], evidence: Evidence) -> Finding:
    cuts = _cuts_of(parameters, evidence)
    return NO_GRADIENT.finding(
        f"The way to {describe(parameters)} is cut by {_words(cuts)}.\n"
        "That may be meant: it is in eval mode, a copy of a trained part, or only the target of a loss.",
        severity=Severity.INFO,
        phase="backward",
        remediation="freeze it with requires_grad_(False) if it should not learn.",
        **about(parameters, source=cuts[0].own_source or cuts[0].source, operator=cuts[0].how),
    )


def _unused(parameters: Sequence[Param]) -> Finding:
    return NO_GRADIENT.finding(
        f"No gradient reaches {describe(parameters)}: the output is computed, but not trained on.",
        why_unsafe="",
        severity=Severity.INFO,
        phase="backward",
        remediation="if it should learn, use its output.",
        **about(parameters),
    )


def _nothing_learns(parameters: Sequence[Param]) -> Finding:
    return NO_GRADIENT.finding(
        f"Backward runs, but no gradient reaches {describe(parameters)}, nor any other parameter.",
        phase="backward",
        remediation="the loss is not connected to the model. Look for a tensor that is rebuilt from NumPy or "
        "from numbers, and for a requires_grad_() that silenced an error.",
        explains=("zero-gradient", "tower-never-runs"),
        **about(parameters),
    )
