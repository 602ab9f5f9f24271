from collections import Counter

from hyperhooks.rules import Facts, Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import LoopLog, Parameter, Trace
from hyperhooks.trace.coverage import TOO_SHORT, Coverage, coverage_of
from hyperhooks.trace.flow import reached_from
from hyperhooks.trace.ops import MATRIX_LAYERS
from hyperhooks.trace.parts import Part, describe, in_train_mode, members, parts_of, shapes_of, size_of


@rule("param-not-in-optimizer", "error", explains=["adapter-refrozen", "zero-gradient"], needs="gradients")
def part_is_left_out(log: LoopLog, traces: list[Trace], final: bool) -> Verdicts:
    """A part gets gradients for six steps, but no optimizer holds it and its weights never change. Weights
    that the loop updates by hand, or copies from master weights, are no fault.

    | Severity | When |
    | --- | --- |
    | Error | The optimizer holds tensors that the model no longer uses, or the part was unfrozen later. |
    | Warning | The part was left out of the groups. |
    | Info | The optimizer has only a small head or a prompt, so this may be a way to freeze the rest. |
    | Info | The part is in eval mode, or is a twin of the trained model. |

    Why it matters: this part keeps its initial weights while the rest of the model learns around it.

    Fix: make the optimizer last, or call add_param_group(). To freeze a part, call requires_grad_(False) on
    it, which also saves its share of backward.

    Bad:

        train(model, optimizer=Adam(model.encoder.parameters()))

    Good:

        train(model, optimizer=Adam(model.parameters()))
    """
    if (coverage := coverage_of(log, final)) is None:
        yield Skip("no optimizer has stepped" if log.optimizers else "the run has no optimizer")
        return
    # A part may get its first gradient only when its modality or task comes up.
    may_join = any(p.trainable and not p.in_optimizer and p.first_gradient is None for p in log.parameters)
    if coverage.unproven or (may_join and not final):
        yield Wait(
            TOO_SHORT if coverage.unproven else "a part has had no gradient", weights=coverage.unproven
        )
    left_out, stale = members(coverage.left_out), coverage.stale
    if not left_out or coverage.is_wrapped or coverage.steps_copies:
        return
    # Other stale tensors, such as those of a head that has not had its turn yet, prove nothing.
    was_replaced = not Counter(map(len, shapes_of(left_out))) - Counter(map(len, shapes_of(stale)))
    forgotten = members(part for part in coverage.left_out if not _is_fixture(part, coverage.trained))
    severity, cause = "info", "That may be meant as a way to freeze them."
    if stale and (was_replaced or not coverage.trained):
        severity, cause = "error", f"It holds {len(stale):,} tensors that were replaced after it was made."
    elif unfrozen := [parameter for parameter in left_out if parameter.was_frozen]:
        left_out, severity, cause = unfrozen, "error", "They were unfrozen after it was made."
    elif forgotten and not _trains_only_a_head(forgotten, coverage, log, traces):
        left_out, severity, cause = forgotten, "warning", ""
    message = f"Gradients reach {describe(left_out)}, but these weights never change: they are not in "
    message += f"{coverage.optimizer}, nor in any other optimizer.\n{cause}"
    facts: Facts = {"step": left_out[0].first_gradient, "source": coverage.optimizer.source}
    yield found(message, about=left_out, severity=severity, sure=severity != "info", **facts)


def _is_fixture(part: Part, trained: list[Parameter]) -> bool:
    """A teacher, a perceptual loss or a target network, which the script just did not freeze."""
    if not in_train_mode(part.parameters):
        return in_train_mode(trained)
    return not part.name and shapes_of(part.parameters) in (
        shapes_of(p.parameters) for p in parts_of(trained)
    )


def _trains_only_a_head(
    left_out: list[Parameter], coverage: Coverage, log: LoopLog, traces: list[Trace]
) -> bool:
    """Whether only a head, biases, a prompt or an input is trained. Nobody forgets most of a model."""
    trained = coverage.trained
    if not trained:
        return bool(coverage.bare)
    share, count = size_of(trained) / max(size_of(left_out), 1), len(trained) + len(coverage.bare)
    # A trained layer that takes nothing from the parts that are left out is no head on them.
    trace = next((trace for trace in reversed(traces) if trace.is_complete), Trace())
    reached = reached_from(trace, left_out)
    has_own_branch = any(op.name in MATRIX_LAYERS and op.needs_grad and op not in reached for op in trace.ops)
    is_one_model = len({parameter.model for parameter in (*left_out, *trained)}) == 1
    if len(left_out) < count or (has_own_branch and is_one_model and share > 0.05 and count > 1):
        return False
    order = {parameter: index for index, parameter in enumerate(log.parameters)}
    comes_first = max(map(order.__getitem__, left_out)) < min(map(order.__getitem__, trained))
    return share < 0.5 or (comes_first and len(left_out) >= 2 * count)
