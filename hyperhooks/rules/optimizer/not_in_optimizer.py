from __future__ import annotations

from collections import Counter

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import LoopLog, Parameter, Trace
from hyperhooks.trace.coverage import Coverage, coverage_of
from hyperhooks.trace.flow import reached_from
from hyperhooks.trace.ops import MATRIX_LAYERS
from hyperhooks.trace.parts import Part, about, describe, in_train_mode, members, parts_of, shapes_of, size_of


@rule(
    "param-not-in-optimizer",
    Severity.ERROR,
    "this part keeps its initial weights while the rest of the model learns around it.",
    phase="update",
    explains=["adapter-refrozen", "zero-gradient"],
    needs="gradients",
)
def part_is_left_out(log: LoopLog, traces: list[Trace], final: bool) -> Verdicts:
    """A part gets gradients for six steps, but no optimizer holds it and its weights never change. Make the
    optimizer after the last change to the model, or call `add_param_group`.

    | Severity | When |
    | --- | --- |
    | Error | The optimizer holds tensors that the model no longer uses, or the part was unfrozen later. |
    | Warning | The part was left out of the groups. |
    | Info | It may be a way to freeze: the optimizer has only a small head or a prompt, or the part is in eval mode or a twin of the trained model. |

    To freeze a part, call `requires_grad_(False)` on it, which also saves its share of backward. Weights that
    the loop updates by hand, or copies from master weights, are no fault.

    Bad:

        train(model, optimizer=Adam(model.encoder.parameters()))

    Good:

        train(model, optimizer=Adam(model.parameters()))
    """
    if (coverage := coverage_of(log, final)) is None:
        yield Skip("no optimizer has stepped" if log.optimizers else "the run has no optimizer")
        return
    if coverage.unproven:
        yield Wait(
            "the run was too short to tell whether parameters outside the optimizer change",
            weights=coverage.unproven,
        )
    elif not final and any(
        p.trainable and not p.in_optimizer and p.first_gradient is None for p in log.parameters
    ):
        yield Wait("a part may get its first gradient only when its modality or task comes up")
    left_out, stale = members(coverage.left_out), coverage.stale
    if not left_out or coverage.is_wrapped or coverage.steps_copies:
        return
    # Other stale tensors, such as those of a head that has not had its turn yet, prove nothing.
    was_replaced = not Counter(len(p.shape) for p in left_out) - Counter(len(p.shape) for p in stale)
    forgotten = members(part for part in coverage.left_out if not _is_fixture(part, coverage.trained))
    severity, cause = Severity.INFO, "That may be meant as a way to freeze them."
    if stale and (was_replaced or not coverage.trained):
        severity = Severity.ERROR
        cause = f"It holds {len(stale):,} tensors that the model no longer uses, so they were replaced after it was made."
    elif unfrozen := [parameter for parameter in left_out if parameter.was_frozen]:
        left_out, severity, cause = unfrozen, Severity.ERROR, "They were unfrozen after it was made."
    elif forgotten and not _trains_only_a_head(forgotten, coverage, log, traces):
        left_out, severity, cause = forgotten, Severity.WARNING, ""
    yield Skip("a part is outside the optimizer, which may be meant")
    yield found(
        f"Gradients reach {describe(left_out)}, but these weights never change: they are not in "
        f"{coverage.optimizer}, nor in any other optimizer.\n{cause}",
        "make the optimizer last, or call add_param_group(). To freeze a part, call requires_grad_(False) on it.",
        severity=severity,
        instead={"step": left_out[0].first_gradient},
        source=coverage.optimizer.source,
        **about(left_out),
    )


def _is_fixture(part: Part, trained: list[Parameter]) -> bool:
    """A teacher, a perceptual loss or a target network, which the script just did not freeze."""
    if not in_train_mode(part.parameters):
        return in_train_mode(trained)
    return not part.name and any(
        shapes_of(other.parameters) == shapes_of(part.parameters) for other in parts_of(trained)
    )


def _trains_only_a_head(
    left_out: list[Parameter], coverage: Coverage, log: LoopLog, traces: list[Trace]
) -> bool:
    """Or only biases, a prompt or an input. Nobody forgets most of a model."""
    trained = coverage.trained
    if not trained:
        return bool(coverage.bare)
    share, count = size_of(trained) / max(size_of(left_out), 1), len(trained) + len(coverage.bare)
    is_one_model = len({parameter.model for parameter in (*left_out, *trained)}) == 1
    if len(left_out) < count or (
        is_one_model and share > 0.05 and count > 1 and _has_own_branch(left_out, traces)
    ):
        return False
    order = {parameter: index for index, parameter in enumerate(log.parameters)}
    comes_first = max(map(order.__getitem__, left_out)) < min(map(order.__getitem__, trained))
    return share < 0.5 or (comes_first and len(left_out) >= 2 * count)


def _has_own_branch(left_out: list[Parameter], traces: list[Trace]) -> bool:
    """Whether some trained layer takes nothing from these parameters."""
    for trace in [trace for trace in traces if trace.traced and not trace.hidden][-1:]:
        reached = reached_from(trace, left_out)
        return any(op.name in MATRIX_LAYERS and op.needs_grad and op not in reached for op in trace.ops)
    return False
