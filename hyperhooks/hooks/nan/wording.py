"""Turns an origin into its finding."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from hyperhooks.events.operators import LOSS_CODE
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.nan.causes import Cause, Fate, Origin
from hyperhooks.hooks.nan.graph import Sighting, Suspect
from hyperhooks.hooks.nan.tracer import ARITHMETIC, Birth, Place, Taint
from hyperhooks.records import Stats

# Not scaler-skips-all-steps: one bad batch does not tell that no step ever gets through.
_SYMPTOMS = (
    *("nan-in-forward", "nan-in-backward", "nan-in-update", "nonfinite-input"),
    *("nonfinite-gradient", "nonfinite-loss"),
)
_RUINS = "one update with such gradients writes NaN into the weights, and nothing is learnt after that."
IN_FORWARD = Code("nan-in-forward", Severity.ERROR, _RUINS, _SYMPTOMS)
IN_BACKWARD = Code("nan-in-backward", Severity.ERROR, _RUINS, _SYMPTOMS)
IN_INPUT = Code("nonfinite-input", Severity.ERROR, _RUINS, _SYMPTOMS)
IN_UPDATE = Code("nan-in-update", Severity.ERROR, "the weights are ruined from here on.", _SYMPTOMS)

WRITTEN_BY_OTHER_CODE = "The last update left no sign of a fault, so other code may have written it."

_SURVIVED = {
    Fate.SKIPPED: "such a step is skipped, and no loss scale cures it, so the batch teaches nothing.",
    Fate.DROPPED: "the loop kept it out of the update, so the weights are sound but learn less from it.",
    Fate.TRAINED_ON: "its gradients are finite, but a step whose loss is not a number teaches nothing sound.",
}
_FIXES = {
    Cause.DATA: "clean or drop such samples, or mend the preprocessing that made them.",
    Cause.WEIGHT: "check where it is initialised, loaded or assigned.",
    Cause.OVERFLOW: "compute this part in a wider dtype, or find why its inputs are so large.",
    Cause.DOMAIN: "keep its input inside the domain, with a clamp or an epsilon that the dtype can hold.",
    Cause.MASK: "leave each row one unmasked position, or mask with the dtype's minimum in place of -inf.",
    Cause.CONSTANT: "use a finite number there, such as torch.finfo(dtype).min for a mask.",
    Cause.UPDATE: "check the learning rate and eps, and keep the weights that it updates in float32.",
    Cause.UNTRACED: "look where that argument is made: before the pass, by torch.empty, or in compiled code.",
}


def finding_for(origin: Origin, bad_loss: bool, facts: dict[str, Any]) -> Finding:
    cause, taint = origin.cause, origin.taint
    code = {Cause.DATA: IN_INPUT, Cause.UPDATE: IN_UPDATE}.get(cause, IN_FORWARD if bad_loss else IN_BACKWARD)
    facts = {"cause": cause, "operator": None, "source": None, **(_facts(taint) if taint else {}), **facts}
    if taint is not None and origin.is_guess:
        facts["provisional"] = True
    if origin.sighting is not None:
        facts.update(_graph_facts(origin, origin.sighting))
    if origin.tensor:
        facts["field" if cause is Cause.DATA else "tensor"] = origin.tensor
    lines = [_headline(origin, bad_loss, facts), origin.detail if cause is not Cause.UNKNOWN else ""]
    if taint is not None:
        lines += _particulars(taint, bad_loss)
    elif cause is Cause.UNKNOWN:
        lines += [_suspects(origin.sighting, bad_loss), f"The exact operator is not known: {origin.detail}."]
    return code.finding(
        "\n".join(filter(None, lines)),
        phase="update" if cause is Cause.UPDATE else "forward" if bad_loss else "backward",
        owner_fqn=_owner(origin) or facts.get("nearest_parameter"),
        facts=facts,
        remediation=_fix(origin),
    )


def as_survived(finding: Finding, fate: Fate, is_alarm: bool, is_guess: bool, taped_steps: int) -> Finding:
    """It must not fold a later finding into itself: that one may be exact, or ruin the weights."""
    traced = f"\nThe next {taped_steps:,} steps are traced, so that another such step is named exactly."
    return replace(
        finding,
        severity=finding.severity if is_alarm else Severity.INFO,
        message=finding.message + (traced if taped_steps else ""),
        why_unsafe=_SURVIVED[fate],
        facts={**finding.facts, "survived": True, **({"provisional": True} if is_guess else {})},
        explains=("nonfinite-loss",),
    )


def _graph_facts(origin: Origin, sighting: Sighting) -> dict[str, Any]:
    if origin.is_exact and sighting.reader is not None:
        return {**sighting.reader._asdict(), "source": origin.source}
    return {"suspects": [suspect._asdict() for suspect in sighting.suspects]}


def _in_module(suspect: Suspect) -> str:
    return f"{suspect.operator} in {'the loss code' if suspect.module == LOSS_CODE else suspect.module}"


def _suspects(sighting: Sighting | None, bad_loss: bool) -> str:
    if sighting is None or not sighting.suspects:
        return ""
    listed = ", ".join(map(_in_module, sighting.suspects))
    if sighting.from_outside:
        return f"The graph first meets it at {listed}, in an argument that needs no gradient."
    if bad_loss:
        return f"The tensors that autograd has saved point to: {listed}."
    return f"The graph, and which gradients are bad, point to the backward of: {listed}."


def how_to_see_more(traced: bool, compiled: bool) -> str:
    if compiled:
        return "run with HYPERHOOKS=nan and TORCHDYNAMO_DISABLE=1, to trace the operators of every step."
    if traced:
        return "look at the other ranks' findings, and at code that runs before the model or is compiled."
    return "run with HYPERHOOKS=nan, which traces the operators of every step."


def _fix(origin: Origin) -> str:
    if origin.cause is Cause.DOMAIN and origin.taint is not None and _has_no_label(origin.taint.birth):
        return "drop batches whose labels are all ignore_index, or check the truncation that makes them."
    return _FIXES.get(origin.cause, "")


def _has_no_label(birth: Birth) -> bool:
    return birth.place.operator.startswith("nll_loss") and birth.place.node is None


def _owner(origin: Origin) -> str | None:
    if origin.tensor and origin.cause is not Cause.MASK:
        return origin.tensor
    if origin.sighting is not None and origin.sighting.suspects:
        return origin.sighting.suspects[0].module
    site = origin.taint.birth.place.site if origin.taint else None
    return None if site is None else site.module or site.root.name


def _operator(place: Place) -> str:
    """As the user wrote it. torch's own backward nodes end in a digit; a custom function has its own name."""
    if place.node is None:
        return place.operator
    return place.site.operator if place.site is not None and place.node[-1].isdigit() else place.node


def _where(place: Place) -> str:
    what = _operator(place)
    if place.node is not None and what != place.node:
        what = f"the backward of {what}"
    if (site := place.site) is None:
        return what
    module = "the loss code" if site.module == LOSS_CODE else site.module or site.root.name
    return f"{what} in {module}" + (f" at {site.lines.nearest}" if site.lines.nearest else "")


def _facts(taint: Taint) -> dict[str, Any]:
    birth = taint.birth
    place, site = birth.place, birth.place.site
    facts: dict[str, Any] = {
        "operator": _operator(place),
        "direction": "forward" if place.node is None else "backward",
        "inputs": {name: _numbers(stats) for name, stats in birth.inputs.items()},
        "output": _numbers(birth.output),
    }
    if place.node is not None:
        facts.update(node=place.node, backward_operator=place.operator)
    if site is not None:
        facts.update(module=site.module, source=site.lines.nearest, own_source=site.lines.own)
        facts.update(in_loss_code=site.module == LOSS_CODE, root=site.root.name)
    return facts


def _numbers(stats: Stats) -> dict[str, Any]:
    names = ("dtype", "shape", "numel", "min", "max", "mean", "norm", "nan", "inf", "zeros")
    return {name: getattr(stats, name) for name in names}


def _count(stats: Stats | None) -> str:
    if stats is None:
        return "non-finite values"
    parts = [f"{count:,} {word}" for count, word in ((stats.nan, "NaN"), (stats.inf, "infinite")) if count]
    return f"{' and '.join(parts)} of {stats.numel:,} values"


def _headline(origin: Origin, bad_loss: bool, facts: dict[str, Any]) -> str:
    cause, name, count = origin.cause, origin.tensor, _count(origin.stats)
    if cause is Cause.UPDATE:
        return f"The optimizer's update ({facts['operator']}) turned finite gradients into {count} in {name}."
    if cause is Cause.UNKNOWN:
        if bad_loss:
            return "The loss is not finite, though the model's inputs and weights have no NaN."
        nearest = facts.get("nearest_parameter")
        return (
            f"The loss is finite, but gradients are not. The last bad one in the model's order is {nearest}."
        )
    used = f" It first reaches {_where(origin.taint.birth.place)}." if origin.taint else ""
    if origin.sighting is not None and origin.sighting.reader is not None:
        used = f" It first reaches {_in_module(origin.sighting.reader)}, in the call at {origin.source}."
    if cause is Cause.DATA:
        what = "a target that the loss code takes in" if name.startswith("loss.") else name
        return f"The input data is bad: {what} has {count}.{used}"
    if cause is Cause.WEIGHT:
        return f"The weight {name} was already bad before this step: it has {count}.{used}"
    assert origin.taint is not None
    birth = origin.taint.birth
    made = f"{_where(birth.place)} made {_count(birth.output)}".replace("the backward", "The backward", 1)
    return f"{made}.\nCause: {_reason(origin, origin.taint)}."


def _reason(origin: Origin, taint: Taint) -> str:
    birth = taint.birth
    if origin.cause is Cause.OVERFLOW:
        dtype = getattr(torch, birth.output.dtype, None)
        limit = f", which ends at {torch.finfo(dtype).max:.5g}" if dtype is not None else ""
        return f"an overflow of {birth.output.dtype}{limit}"
    if origin.cause is Cause.DOMAIN:
        if _has_no_label(birth):
            return "a domain error, since no label counts and so the mean is 0/0"
        return "a domain error, since it has no finite result for these inputs"
    if origin.cause is Cause.MASK and taint.mask is not None:
        mask = origin.tensor or _where(taint.mask.birth.place)
        if birth.place.operator.rstrip("_") in ARITHMETIC:
            return f"0 * inf or inf - inf, with the -inf of a mask that comes from {mask}"
        return f"a row is fully masked, by the -inf that comes from {mask}"
    if origin.cause is Cause.CONSTANT:
        numbers = ", ".join(f"{key}={value}" for key, value in birth.numbers.items())
        return f"it was handed a non-finite constant ({numbers or taint.argument})"
    return f"its argument '{taint.argument}' was already bad, and no traced operator made it"


def _particulars(taint: Taint, bad_loss: bool) -> list[str]:
    birth, lines = taint.birth, []
    place, site = birth.place, birth.place.site
    if site is not None and site.lines.own not in (None, site.lines.nearest):
        lines.append(f"Your own code calls that at {site.lines.own}.")
    if taint.then is not None and place.node is None and taint.then.node is not None and not bad_loss:
        lines.append(f"The loss does not use those values, but {_where(taint.then)} does.")
    elif taint.then is not None:
        lines.append(f"The infinity turns into NaN in {_where(taint.then)}.")
    if birth.inputs:
        lines.append(f"Inputs of {place.operator}" + (f", which {place.node} runs:" if place.node else ":"))
    return lines + [f"  {name}: {_describe(stats)}" for name, stats in list(birth.inputs.items())[:6]]


def _describe(stats: Stats) -> str:
    parts = [f"{stats.dtype} {list(stats.shape)}"]
    if stats.min is not None:
        parts.append(f"min {stats.min:.4g}, max {stats.max:.4g}")
    counts = ((stats.zeros, "zero"), (stats.nan, "NaN"), (stats.inf, "infinite"))
    return ", ".join(parts + [f"{count:,} {word}" for count, word in counts if count])
