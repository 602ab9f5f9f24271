import numpy as np

from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.trace import LoopLog, Trace
from hyperhooks.trace.experts import Routing, routings_in
from hyperhooks.trace.starts import starts_untrained
from hyperhooks.trace.units import has_enough

_STARVED = 0.1
"""Of an even share."""
_TOKENS_PER_EXPERT, _STEPS_TO_SETTLE = 20, 50


@rule("router-collapsed", "warning", gives_way=True)
def most_experts_get_no_tokens(traces: list[Trace], log: LoopLog, final: bool) -> Verdict:
    """Over ten batches, half of a layer's experts or more get under a tenth of an even share of the tokens.
    The experts may be modules or one fused tensor. It is a warning once a router that began untrained has had
    50 steps to settle, or if several routers all send every token to the same experts. Otherwise it is an
    info. The record's note `experts` has the counts.

    Why it matters: starved experts do not learn, so the router prefers the others ever more.

    Fix: add a load-balancing loss, and see that it has a gradient and is part of the loss. In transformers
    that takes `output_router_logits=True`.

    Bad:

        nn.init.constant_(mixture.router.bias[:2], 9)
        train(mixture, lambda: mixture(x).square().mean(), steps=130)

    Good:

        train(mixture, lambda: mixture(x).square().mean() + mixture.balance_loss, steps=130)
    """
    if not (routings := routings_in(traces)):
        return Skip("no router was seen to choose among experts")
    starving = {router: item for router, item in routings.items() if 2 * _starved(item) >= len(item.tokens)}
    if not starving:
        return None
    starving = {r: item for r, item in starving.items() if item.tokens.mean() >= _TOKENS_PER_EXPERT}
    if not starving or not has_enough(traces, final):
        return Wait("some experts got no tokens, but too few tokens were seen", trace=True)
    router, routing = next(iter(starving.items()))
    tokens = routing.tokens
    busiest = np.argsort(-tokens)[: len(tokens) - _starved(routing)]
    owner, share = router.layer_name or router.name, tokens[busiest].sum() / tokens.sum()
    message = f"The router ({owner}) starves {_starved(routing)} of the "
    message += f"{len(tokens)} experts in {routing.experts}. The rest got {share:.1%} "
    message += f"of {tokens.sum():,} tokens."
    message += (
        f" So it is in {len(starving) - 1} more of the {len(routings)} layers." if len(starving) > 1 else ""
    )
    has_settled = log.first_trace is not None and traces[0].step - log.first_trace.step >= _STEPS_TO_SETTLE
    is_blind = len(routings) > 1 and all(map(_ignores_tokens, routings.values()))
    sure = is_blind or (has_settled and router.trainable and starts_untrained(router.model))
    return found(message, owner=owner, model=router.model, sure=sure, tokens=tokens[:256].tolist())


def _starved(routing: Routing) -> int:
    return int((routing.tokens < _STARVED * routing.tokens.mean()).sum())


def _ignores_tokens(routing: Routing) -> bool:
    return bool(np.sort(routing.tokens)[-routing.per_token :].sum() >= 0.99 * routing.tokens.sum())
