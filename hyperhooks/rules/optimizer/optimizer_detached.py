from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import LoopLog
from hyperhooks.trace.coverage import coverage_of
from hyperhooks.trace.parts import about, describe, members


@rule(
    "optimizer-detached-by-wrapper",
    Severity.ERROR,
    "step() changes none of the tensors that the forward pass uses, so the loss stays flat.",
    phase="update",
    explains=["adapter-refrozen", "zero-gradient", "param-not-in-optimizer"],
    needs="gradients",
)
def optimizer_steps_other_tensors(log: LoopLog, final: bool) -> Verdicts:
    """Error. The optimizer steps tensors that the forward pass does not use, so the loss stays flat. It was
    made before the model was sharded, flattened, copied or loaded with `assign=True`, or it steps master
    weights that are never copied back. Make the optimizer last.

    Bad:

        optimizer = Adam(model.parameters())
        train(copy.deepcopy(model), optimizer=optimizer)

    Good:

        copied = copy.deepcopy(model)
        train(copied, optimizer=Adam(copied.parameters()))
    """
    if (coverage := coverage_of(log, final)) is None:
        yield Skip("no optimizer has stepped" if log.optimizers else "the run has no optimizer")
        return
    left_out, masters = members(coverage.left_out), coverage.bare[-4:]
    copies = [
        parameter for parameter in log.parameters if parameter.has_gradient and not parameter.in_optimizer
    ][-4:]
    if coverage.unproven:
        watched = [*coverage.unproven, *masters, *copies * bool(masters)]
        yield Wait(
            "the run was too short to tell whether parameters outside the optimizer change", weights=watched
        )
    if coverage.steps_copies:
        # At a tiny rate, a weight that is copied back may still keep its 16 bits.
        pairs = list(zip(masters, copies, strict=False))
        if not all(a.shape == b.shape and a.checksums for a, b in pairs) or all(
            a.checksums & b.checksums for a, b in pairs
        ):
            return
        what = "steps copies of the weights, which are never copied back"
    elif coverage.is_wrapped:
        what = f"holds {len(coverage.stale):,} tensors that the model no longer uses"
    else:
        return
    yield found(
        f"{coverage.optimizer} {what}. Gradients go to {describe(left_out)}, whose weights never change.",
        "make the optimizer after the model is wrapped, sharded, copied or loaded with assign=True.",
        instead={"step": left_out[0].first_gradient},
        source=coverage.optimizer.source,
        stale=len(coverage.stale),
        **about(left_out),
    )
