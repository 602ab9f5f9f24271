import numpy as np

from hyperhooks.rules import Blind, Skip, Verdict, found, rule
from hyperhooks.trace import Backward, LoopLog, Update
from hyperhooks.trace.parts import at, describe

SYMPTOMS = ("zero-gradient", "update-rounds-away", "adapter-refrozen")


@rule("gradients-wiped", "error", explains=SYMPTOMS, needs="norms", confirm=3)
def step_gets_nothing(update: Update, log: LoopLog) -> Verdict:
    """Error. In three updates in a row, the gradients were cleared between backward and the step.

    Why it matters: the batches teach nothing, though their loss is computed and logged.

    Fix: call zero_grad() after step() or before backward(), never between the two.

    Bad:

        F.cross_entropy(model(x), y).backward()
        optimizer.zero_grad()
        optimizer.step()

    Good:

        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """
    optimizer, rows = update.optimizer, reversed(log.audited_rows(update))
    last = next((row for row in rows if isinstance(row, Backward) and row.added_to(optimizer)), None)
    if log.flat_shards:
        return Blind("FSDP moves the gradients between passes")
    if last is None or update.skipped or update.in_backward or not np.isfinite(last.after[optimizer]).all():
        return Skip("no gradients were seen to wait for an update")
    # A pass of an earlier step has served another optimizer, as a generator's does for its critic.
    if last.step != update.step or update.before is None or update.before.any():
        return None
    message = f"Backward{at(last.source)} made gradients for {describe(optimizer.parameters)}, but they were "
    message += f"cleared before the step of {optimizer}{at(update.source)}."
    return found(message, about=optimizer.parameters, source=update.source)
