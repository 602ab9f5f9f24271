from __future__ import annotations

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, found, rule
from hyperhooks.trace import Backward, LoopLog, Update
from hyperhooks.trace.parts import about, at, describe


@rule(
    "gradients-wiped",
    Severity.ERROR,
    "the batches whose gradients are cleared teach nothing, though their loss is computed and logged.",
    phase="update",
    explains=["zero-gradient", "update-rounds-away", "adapter-refrozen"],
    needs="norms",
)
def step_gets_nothing(update: Update, log: LoopLog) -> Verdicts:
    """Error. In three updates in a row, the gradients were cleared between backward and the step.

    Bad:

        F.cross_entropy(model(x), y).backward()
        optimizer.zero_grad()
        optimizer.step()

    Good:

        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """
    optimizer, rows = update.optimizer, log.audited_passes(update) or []
    feeding = [row for row in rows if isinstance(row, Backward) and row.added_to(optimizer)]
    if log.flat_shards:
        yield Blind("FSDP moves the gradients between passes")
    elif update.in_backward:
        yield Skip("the optimizer steps inside backward, so no gradient waits for it")
    elif not feeding or update.skipped or not np.isfinite(feeding[-1].after[optimizer]).all():
        yield Skip("no backward pass was seen to feed an update")
    # A pass of an earlier step has served another optimizer, as a generator's does for its critic.
    elif feeding[-1].step == update.step and update.before is not None and not update.before.any():
        yield found(
            f"Backward{at(feeding[-1].source)} made gradients for {describe(optimizer.parameters)}, but they were "
            f"cleared before the step of {optimizer}{at(update.source)}.",
            "call zero_grad() after step() or before backward(), never between the two.",
            confirm=3,
            source=update.source,
            **about(optimizer.parameters),
        )
