from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.trace import Backward, Clipping, LoopLog, Update
from hyperhooks.trace.parts import at


@rule("clip-misplaced", "error", needs="norms", confirm=2)
def clipping_does_nothing(update: Update, log: LoopLog) -> Verdict:
    """Error. `clip_grad_norm_` or `clip_grad_value_` comes after the step or before backward, where it does
    nothing. It is a warning if every call is given no parameters. A call with a limit of a million or more
    only measures, and clipping that is written by hand is not seen.

    Why it matters: nothing protects the run from a gradient spike.

    Fix: clip between backward() and step().

    Bad:

        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.zero_grad()

    Good:

        F.cross_entropy(model(x), y).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    """
    optimizer, held = update.optimizer, update.optimizer.parameters
    is_fed, clips, idle = False, [], None
    for row in log.leading_to(update):
        is_fed |= isinstance(row, Backward)
        if isinstance(row, Clipping) and row.limit < 1e6:
            had_gradients = [row.parameters[parameter] for parameter in held if parameter in row.parameters]
            if is_fed and any(had_gradients):
                return None
            if had_gradients and not is_fed:
                idle = row.source, "after the step has used them" if any(had_gradients) else "before backward"
            clips.append(row)
    effect = f"so {optimizer} steps with unclipped ones."
    # With no backward at all, the loop sets the gradients itself, and their order cannot be seen.
    if idle and is_fed:
        return found(f"Gradients are clipped{at(idle[0])} {idle[1]}, {effect}", about=held, source=idle[0])
    if clips and all(clip.is_empty for clip in clips):
        message = f"The call that clips gradients{at(clips[-1].source)} is given no parameters, {effect}"
        fix = "pass a list, or call parameters() anew: a generator is empty after its first use."
        # The list may be meant for a part that this run does not have.
        return found(message, fix, about=held, severity="warning", source=clips[-1].source)
    return Skip("no gradients were clipped by torch.nn.utils in the audited steps")
