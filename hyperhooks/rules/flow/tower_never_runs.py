from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import LoopLog, Trace
from hyperhooks.trace.flow import feeding_loss, starving
from hyperhooks.trace.parts import about, describe, listed, members, parts_of, unmoved


@rule(
    "tower-never-runs",
    Severity.WARNING,
    "the model learns without this input, and the tower stays as it is.",
    phase="forward",
    needs="gradients",
)
def tower_never_runs(log: LoopLog, traces: list[Trace], final: bool) -> Verdicts:
    """A trainable part has not run in eight updates.

    It is a warning if the model is also given an image, audio or video field on which the loss does not
    depend. See that `forward` reads the field under that name, and calls the tower with it. Otherwise it is
    an info, since the batches may just not have needed the part. Numbered parts, such as experts and dropped
    layers, are left out.

    Bad:

        fusion.forward = lambda text, image: fusion.words(text) + 0 * len(image / 255)
        train(fusion, lambda batch: fusion(**batch).square().mean(), DataLoader(examples, 4))

    Good:

        train(fusion, lambda batch: fusion(**batch).square().mean(), DataLoader(examples, 4))
    """
    if not any(parameter.first_gradient is not None for parameter in log.parameters):
        yield Skip("no parameter of the model had a gradient")
        return
    idle = [parameter for parameter in members(unmoved(starving(log))) if not parameter.ran]
    towers, traced = (
        members(part for part in parts_of(idle) if part.is_tower),
        [t for t in traces if t.traced],
    )
    if not towers:
        return
    if hidden := next(
        (trace.hidden for trace in traces if trace.hidden), None if traced else "no pass was traced"
    ):
        yield Blind(f"some parameters get no gradient, but {hidden}")
        return
    signals = [
        (op.given.name, op in feeding_loss(t))
        for t in traced
        for op in t.ops
        if op.given and op.given.is_signal
    ]
    # An item of a tuple may be a target that this model has no use for.
    unused = sorted(
        {name for name, _ in signals if not name.startswith(("batch.", "args."))}
        - {name for name, feeds in signals if feeds}
    )
    message, updates = (
        f"No pass has run the trainable {describe(towers)}",
        min(p.starved_updates for p in towers),
    )
    if unused and updates >= (2 if final else 8):
        yield found(
            f"{message}, though the model is given {listed(unused)}, on which the loss does not depend.",
            "see that forward() reads the field under this name and calls the tower with it.",
            fields=unused,
            **about(towers),
        )
    elif final and updates >= 2:
        yield found(
            f"{message}. The batches so far may not have needed it.",
            "if it should run, see that its input is in the batch.",
            severity=Severity.INFO,
            instead={"why_unsafe": ""},
            **about(towers),
        )
    else:
        yield Wait("the run was too short to tell why some parameters have no gradient")
