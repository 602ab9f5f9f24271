"""Do image, video or audio placeholders count towards the language loss?"""

from __future__ import annotations

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.record import Pass
from hyperhooks.hooks.audit.data.evidence.targets import IGNORED, Lineup, lineups, target_name
from hyperhooks.hooks.audit.data.evidence.tokens import MODALITIES, comes_in_runs
from hyperhooks.hooks.audit.data.evidence.watch import PassCheck
from hyperhooks.hooks.modalities import USUAL_MODALITY_FIELDS, is_given

ON_PLACEHOLDERS = Code(
    "loss-on-placeholder-tokens",
    Severity.WARNING,
    "predicting placeholders teaches nothing, and they can outnumber the text in the loss.",
)


class Placeholders(PassCheck):
    checks = ("placeholders-not-trained-on",)

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        declared = [(modality, token) for modality in MODALITIES for token in self.watch.special[modality]]
        if not declared:
            context.skip("the model declares no image, video or audio token")
        elif not lineups(seen):
            context.skip("no loss was seen whose targets are the input's own tokens")
        else:
            context.skip("the first batches had no placeholder token")
        for lineup in lineups(seen):
            for modality, token in declared:
                if (lineup.ids == token).any():
                    self._judge_token(seen, lineup, modality, token, context)

    def _judge_token(self, seen: Pass, lineup: Lineup, modality: str, token: int, context: Context) -> None:
        trained = int(((lineup.values == token) & lineup.counted).sum())
        given = any(is_given(call.fields.get(name)) for call in seen.calls for name in USUAL_MODALITY_FIELDS)
        in_runs = comes_in_runs(lineup.ids, token)
        if not trained:
            context.passed()
        elif given or (in_runs and (lineup.ids == token).any(1).mean() >= 0.5):
            place = lineup.targets.place
            finding = ON_PLACEHOLDERS.finding(
                f"{trained:,} of {lineup.counted.sum():,} labels are {modality} tokens (id {token}).\n"
                f"They reach {place.as_loss()}.",
                # A lone placeholder may be how the model learns to ask for an image.
                severity=Severity.WARNING if in_runs or trained >= len(lineup.ids) > 1 else Severity.INFO,
                phase="data",
                owner_fqn=target_name(seen, lineup.targets),
                facts={"id": token, "count": trained, "source": place.source},
                remediation=f"set the labels to {IGNORED} where the ids equal {modality}_token_id.",
            )
            context.report(finding)
