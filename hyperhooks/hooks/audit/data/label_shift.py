"""Is each position trained to predict the next token?"""

from __future__ import annotations

from hyperhooks._torch.autograd import is_custom
from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.data.evidence import graph
from hyperhooks.hooks.audit.data.evidence.attention import Mixer
from hyperhooks.hooks.audit.data.evidence.record import Pass, Tokens
from hyperhooks.hooks.audit.data.evidence.targets import Lineup, line_up, lineups, target_name
from hyperhooks.hooks.audit.data.evidence.tokens import config_of, token_inputs
from hyperhooks.hooks.audit.data.evidence.watch import COMPILED, PassCheck, Watch

TWICE = Code(
    "labels-shifted-twice",
    Severity.ERROR,
    "the model learns to skip a token. The loss falls as usual, and generated text is garbled.",
    explains=("eos-never-trained",),
)
NEVER = Code(
    "labels-not-shifted",
    Severity.ERROR,
    "the model learns to copy its input. The loss falls to zero, and generation repeats one token.",
)


def _mixers(seen: Pass, lineup: Lineup) -> list[Mixer]:
    after = seen.mixers[lineup.tokens.first_mixer :]
    return [mixer for mixer in after if sorted((mixer.rows, mixer.length)) == sorted(lineup.ids.shape)]


class LabelShift(PassCheck):
    checks = ("label-shift",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._tokens: list[Tokens] = []
        self._predicts_next = False
        self._suspicions: list[Finding] = []

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        if not self._predicts_next and self._needs_a_look(seen):
            self.watch.look_inside(seen)
        # Heads that predict further ahead may each have a backward of their own, after one forward.
        found = lineups(seen) if seen.calls else line_up(self._tokens, seen.targets)
        self._tokens = token_inputs(seen) or self._tokens
        shifts = {shift for lineup in found for shift in lineup.shifts}
        if 1 in shifts:
            self._predicts_next = True
            context.passed()
        elif self._predicts_next:
            return
        elif shifts == {2}:
            self._suspect_twice(seen, next(lineup for lineup in found if lineup.shifts), context)
        elif shifts == {0}:
            self._suspect_never(seen, [lineup for lineup in found if lineup.shifts][-1], context)
        else:
            hidden = seen.compiled and not seen.watched and not seen.targets and bool(self._tokens)
            if hidden:
                context.blind(COMPILED)
            else:
                context.skip("no loss was seen whose targets are the input's own tokens")
        if len(self._suspicions) > 1:
            self.conclude(context)

    def conclude(self, context: Context) -> None:
        if self._suspicions and not self._predicts_next:
            context.report(self._suspicions[0])
        self._suspicions = []

    def _needs_a_look(self, seen: Pass) -> bool:
        if seen.watched or not seen.compiled:
            return False
        if found := lineups(seen):
            return all(1 not in lineup.shifts for lineup in found)
        return not seen.targets and any(_shifted_field(seen, tokens, 0) or _shifted_field(seen, tokens, 1)
                                        for tokens in token_inputs(seen))  # fmt: skip

    def _suspect_twice(self, seen: Pass, lineup: Lineup, context: Context) -> None:
        targets, mixers = lineup.targets, _mixers(seen, lineup)
        field = _shifted_field(seen, lineup.tokens, 1)
        if mixers and not any(mixer.causal for mixer in mixers):
            context.skip("the model sees ahead, so its targets need not be the next tokens")
        elif targets.assumed and not _has_own_causal_loss(lineup):
            context.blind("the loss was not seen, and so neither was its shift")
        elif field is None and (lineup.ids.shape[1] - lineup.values.shape[1] > 1 or _has_unseen_loss(seen)):
            message = "The only loss that was seen trains each position to predict two tokens ahead."
            context.report(self._finding(TWICE, message, seen, lineup, "", Severity.INFO))
            context.skip("the loss looks like that of a head that predicts further ahead on purpose")
        else:
            message = f"The target for position t is the token at t+2 of {lineup.tokens.name}, not at t+1."
            if field is not None:
                message += (
                    f"\n{field} is already shifted when the model gets it, and the loss shifts it again."
                )
            fix = "shift once. A causal model of transformers shifts by itself: give it unshifted labels."
            self._suspicions.append(self._finding(TWICE, message, seen, lineup, fix))

    def _suspect_never(self, seen: Pass, lineup: Lineup, context: Context) -> None:
        mixers, inputs = _mixers(seen, lineup), token_inputs(seen)
        if not seen.watched:
            context.blind(COMPILED if seen.compiled else "the model's attention was not seen")
        elif lineup.tokens.moved or lineup.tokens is not inputs[-1]:
            context.skip("the targets equal the input, but the model may shift them inside")
        elif _reads_left_to_right(mixers, has_encoder=len(inputs) > 1):
            message = (
                f"The target for position t is the token at t of {lineup.tokens.name}, which it can see.\n"
                "The model is causal, and the labels were never shifted."
            )
            fix = "compare logits[:, :-1] with labels[:, 1:], or shift the decoder's input to the right."
            self._suspicions.append(self._finding(NEVER, message, seen, lineup, fix))
        else:
            context.skip("the targets equal the input, and the model was not seen to be causal")

    def _finding(
        self,
        code: Code,
        message: str,
        seen: Pass,
        lineup: Lineup,
        fix: str,
        severity: Severity = Severity.ERROR,
    ) -> Finding:
        place = lineup.targets.place
        return code.finding(
            f"{message}\nThe labels meet the scores in {place.as_loss()}.",
            severity=severity,
            phase="forward",
            owner_fqn=target_name(seen, lineup.targets),
            facts={"shift": lineup.shifts[0], "inputs": lineup.tokens.name, "source": place.source},
            remediation=fix,
        )


def _reads_left_to_right(mixers: list[Mixer], has_encoder: bool) -> bool:
    if has_encoder:
        return any(mixer.causal for mixer in mixers)
    # Two recurrent networks may be an autoencoder's halves, with one vector between them.
    return bool(mixers) and mixers[0].causal and sum(mixer.recurrent for mixer in mixers) < 2


def _has_own_causal_loss(lineup: Lineup) -> bool:
    root = lineup.tokens.root
    modules = root.named_modules() if root and config_of(root) else ()
    return any(
        vars(module).get("loss_type") == "ForCausalLM" or hasattr(module, "lm_head") for _, module in modules
    )


def _has_unseen_loss(seen: Pass) -> bool:
    """A fused kernel may hold the loss on the next token."""
    return not seen.compiled and any("Entropy" in graph.kind(node) and is_custom(node) for node in seen.nodes)


def _shifted_field(seen: Pass, tokens: Tokens, shift: int) -> str | None:
    """The field of the batch that holds the ids, moved left by `shift`."""
    for call in seen.calls:
        for name, values in call.grids.items():
            if name != tokens.name and values.shape == tokens.ids.shape:
                ahead = tokens.ids[:, shift:]
                own = values[:, : ahead.shape[1]]
                if (own >= 0).any() and (own == ahead)[own >= 0].mean() > 0.75:
                    return name
    return None
