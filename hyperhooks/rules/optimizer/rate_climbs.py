from hyperhooks.rules import Facts, Skip, Verdict, found, rule
from hyperhooks.trace import LoopLog, Rates

_PARTS, _FEWEST_UPDATES = 5, 100


@rule("rate-climbs", "warning", check="rate-helps", gives_way=True)
def rising_rate_undoes_progress(rates: Rates, log: LoopLog, final: bool) -> Verdict:
    """Warning. At the end of the run the learning rate is ten times what it had ever been when the loss was
    at its best, and the loss is half again as high. It is an info in GANs and reinforcement learning.

    Why it matters: the run ends worse than it once was.

    Fix: see that the schedule multiplies by a factor below 1, and that a warm-up ends at a rate that works.

    Bad:

        growth = torch.optim.lr_scheduler.StepLR(optimizer, 40, gamma=10)
        train(model, lambda: fresh_loss(model), steps=120, optimizer=optimizer, after_step=growth.step)

    Good:

        decay = torch.optim.lr_scheduler.StepLR(optimizer, 40, gamma=0.1)
        train(model, lambda: fresh_loss(model), steps=120, optimizer=optimizer, after_step=decay.step)
    """
    if not final or rates.updates < _FEWEST_UPDATES:
        return Skip("the run was too short to tell whether a rising rate harms it")
    size = len(rates.steps) // _PARTS
    ends = [len(rates.steps) - 1 - part * size for part in range(_PARTS)]
    losses = {end: rates.mean_loss(rates.steps[end - size + 1], rates.steps[end]) for end in ends}
    if (last := losses[ends[0]]) is None:
        return Skip("no loss was seen at the end of the run")
    for end, loss in losses.items():
        rate = max(rates.values[: end + 1])
        if loss is not None and 0 < 1.5 * loss < last and 0 < 9.99 * rate < rates.values[-1]:
            message = f"The learning rate (lr) of {rates.optimizer} rose from {rate:.3g} at step "
            message += (
                f"{rates.steps[end]:,} to {rates.values[-1]:.3g}, and the loss from {loss:.3g} to {last:.3g}."
            )
            facts: Facts = {"source": rates.optimizer.source, "lr": rates.values[-1]}
            sure = not any(curve.need_not_fall for curve in log.curves)
            return found(message, owner="scheduler", sure=sure, **facts)
    return None
