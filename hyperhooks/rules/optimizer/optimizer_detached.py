from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.trace import LoopLog
from hyperhooks.trace.coverage import TOO_SHORT, coverage_of
from hyperhooks.trace.parts import describe, members

_SYMPTOMS = ("adapter-refrozen", "zero-gradient", "param-not-in-optimizer")


@rule("optimizer-detached-by-wrapper", "error", explains=_SYMPTOMS, needs="gradients")
def optimizer_steps_other_tensors(log: LoopLog, final: bool) -> Verdict:
    """Error. The optimizer steps tensors that the forward pass does not use. It was made too early, or it
    steps master weights that are never copied back.

    Why it matters: step() changes none of the tensors that the forward pass uses, so the loss stays flat.

    Fix: make the optimizer after the model is wrapped, sharded, copied or loaded with assign=True.

    Bad:

        optimizer = Adam(model.parameters())
        train(copy.deepcopy(model), optimizer=optimizer)

    Good:

        copied = copy.deepcopy(model)
        train(copied, optimizer=Adam(copied.parameters()))
    """
    if (coverage := coverage_of(log, final)) is None:
        return Skip("no optimizer has stepped" if log.optimizers else "the run has no optimizer")
    copies = [
        parameter for parameter in log.parameters if parameter.has_gradient and not parameter.in_optimizer
    ]
    pairs = list(zip(coverage.bare, copies, strict=False))[-4:]
    # At a tiny rate, a weight that is copied back may still keep its 16 bits.
    differ = [a.shape == b.shape and a.checksums and a.checksums.isdisjoint(b.checksums) for a, b in pairs]
    if coverage.steps_copies and any(differ):
        what = "steps copies of the weights, which are never copied back"
    elif coverage.is_wrapped and not coverage.steps_copies:
        what = f"holds {len(coverage.stale):,} tensors that the model no longer uses"
    else:
        return (
            Wait(TOO_SHORT, weights=[item for pair in pairs for item in pair]) if coverage.unproven else None
        )
    left_out, optimizer = members(coverage.left_out), coverage.optimizer
    message = f"{optimizer} {what}. Gradients go to {describe(left_out)}, whose weights never change."
    step = left_out[0].first_gradient
    return found(message, about=left_out, step=step, source=optimizer.source, stale=len(coverage.stale))
