from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.trace import LoopLog, Op, Trace
from hyperhooks.trace.policies import is_from_log_probabilities

_STEPS_TO_PROVE, _STEPS_AT_END, _BATCHES_TO_PROVE = 10, 6, 3
_FIRST_STEPS = 40
"""Later on, a few batches with equal rewards may mean that the task is solved."""


@rule(
    "rewards-all-equal",
    "warning",
    phase="backward",
    explains=["zero-gradient", "completions-cut-off"],
    gives_way=True,
)
def advantages_are_zero(log: LoopLog, traces: list[Trace], final: bool) -> Verdict:
    """Warning. For the first ten steps, or six when the run ends, a policy's log-probabilities are weighted
    by advantages that are all zero, or the trainer logs that every group's rewards are equal. It is an info
    if the trainer logs nothing and other terms have a gradient, since a sparse reward may be yet to come.

    Why it matters: only differences between rewards teach the policy, and there are none.

    Fix: print a few completions with their rewards. The reward function may fail to parse them, they may be
    cut off, sampling may be greedy, or the task may be too hard or too easy.

    Bad:

        rewards = torch.ones(8)
        loss = -((rewards - rewards.mean()) * model(x).log_softmax(1)[:, 0]).mean()

    Good:

        rewards = y.float()
        loss = -((rewards - rewards.mean()) * model(x).log_softmax(1)[:, 0]).mean()
    """
    logged = [share for _, share in log.logged.get("equal_rewards", ())]
    weighted = [products for trace in traces if (products := _weighted_policies(trace))]
    if not (weighted or logged):
        return Skip("no loss was seen to weight log-probabilities by rewards")
    # A mask is such a weight too, so one product that is zero will do.
    zeroed = [next(filter(_has_zero_weights, products), None) for products in weighted]
    if not all(zeroed) or min(logged, default=1) < 1 or (not logged and log.steps > _FIRST_STEPS):
        return None
    if not logged and traces[-1].has_counted_labels:  # the zeros mask a side term
        return None
    is_enough = len(zeroed) >= _BATCHES_TO_PROVE or bool(logged)
    if log.steps < (_STEPS_AT_END if final or log.ended else _STEPS_TO_PROVE) or not is_enough:
        return Wait("the rewards were all equal, but the run was too short to tell", trace=True)
    product = zeroed[-1] if zeroed else None
    message = "The rewards are equal within every group, so all advantages are zero."
    message += (
        f"\nIn {len(zeroed)} batches, {product} multiplied the policy's term by zeros." if product else ""
    )
    if (cut_off := log.logged.get("cut_off")) and cut_off[-1][1] > 0.5:
        message += f"\n{cut_off[-1][1]:.0%} of the completions are cut off at the length limit."
    sure = bool(logged) or not any(parameter.has_signal for parameter in log.fed)
    return found(message, at=product, model=traces[-1].model_of(product) if product else None, sure=sure)


def _weighted_policies(trace: Trace) -> list[Op]:
    return [
        op
        for op in trace.loss_ops
        if op.name == "mul" and op.operands and op.fixed_side is not None and is_from_log_probabilities(op)
    ]


def _has_zero_weights(product: Op) -> bool:
    weights = product.operands[product.fixed_side or 0]
    return weights.size > 1 and not weights.any()
