from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import LoopLog, Trace
from hyperhooks.trace.ops import FLAT, PRODUCTS, SATURATING
from hyperhooks.trace.parts import about, at, describe, members, parts_of, size_of

_STILL_ZERO = "some gradients were still zero, as they are at first behind a layer that starts at zero"
_SUSPECT_AFTER = 6
"""Layers that start at zero, as LoRA's B or a gate, have all moved by then."""


@rule(
    "zero-gradient",
    Severity.WARNING,
    "a gradient of zero teaches this part nothing.",
    phase="backward",
    needs="gradients",
)
def gradient_is_always_zero(log: LoopLog, traces: list[Trace], final: bool) -> Verdicts:
    """A part with a weight matrix has had gradients of exactly zero for ten updates, or for six when the run
    ends. One backward pass is watched to name the operator and its line.

    It is a warning if that operator is flat (`round`, `sign`), two factors both started at zero, a saturated
    activation cuts off most of the model, or every gradient is zero. Anything else is an info, such as a loss
    weight that is still zero or an expert with no tokens. One factor that starts at zero, as in LoRA, is no
    fault.

    Bad:

        loss = F.cross_entropy(model.head(model.encoder(x).round()), y)

    Good:

        features = model.encoder(x)
        loss = F.cross_entropy(model.head(features + (features.round() - features).detach()), y)
    """
    fed = [parameter for parameter in log.parameters if parameter.first_gradient is not None]
    zero, alive = [p for p in fed if not p.has_signal], [p for p in fed if p.has_signal]
    # A single bias may cancel out, as a key's or a critic's last one does.
    parts = parts_of(p for p in zero if p.zero_updates >= _SUSPECT_AFTER)
    suspects = members(part for part in parts if any(len(p.shape) > 1 for p in part.parameters))
    if not suspects:
        yield from [Skip("no parameter had a gradient")] * (not fed)
        yield from [Wait(_STILL_ZERO)] * any(
            len(p.shape) > 1 and p.zero_updates < _SUSPECT_AFTER for p in zero
        )
        return
    updates = max(parameter.zero_updates for parameter in suspects)
    op = next((trace.zeroed_by for trace in reversed(traces) if trace.zeroed_by), None)
    if updates < 10 and not final:
        looks = op is None and updates < _SUSPECT_AFTER + 2
        yield Wait(_STILL_ZERO, trace=looks, zeros=suspects * looks, weights=suspects[:8])
        return
    name, source = (op.name, op.site.source) if op else (None, None)
    hold_each_other = name in PRODUCTS and any(p.all_zero and len(p.shape) > 1 for p in suspects)
    # A factor of zero may be a loss weight that is yet to rise, or a dummy pass that keeps ranks in step.
    is_fault = (
        not alive
        or name in FLAT
        or hold_each_other
        or (name in SATURATING and size_of(suspects) > size_of(alive))
    )
    if name in FLAT:
        fix = "use a straight-through estimator, such as x + (x.round() - x).detach()."
    elif hold_each_other:
        fix = "two factors that both start at zero hold each other there. Start one of them at random."
    else:
        fix = "look for an input, gate, mask or loss weight of zero, or for a saturated activation."
    operator = name and name.title().replace("_", "")
    yield Skip("a part gets only zeros, which may be meant")
    yield found(
        f"Every gradient of {describe(suspects)} has been exactly zero."
        + f"\nIt becomes zero in the backward of {operator}{at(source)}." * bool(op),
        fix,
        severity=Severity.WARNING if is_fault else Severity.INFO,
        operator=operator,
        source=source,
        **about(suspects),
    )
