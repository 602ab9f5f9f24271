"""Do padding or placeholder tokens count towards the loss?"""

from __future__ import annotations

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.padding import find_padding
from hyperhooks.hooks.audit.data.evidence.record import Pass
from hyperhooks.hooks.audit.data.evidence.targets import Lineup, lineups, target_name
from hyperhooks.hooks.audit.data.evidence.watch import PassCheck

TRAINED_ON = Code(
    "padding-trained-on",
    Severity.WARNING,
    "padding is easy to predict, so the loss looks better than it is and the text gets less of the gradient.",
)
NO_TOKEN_LOSS = "no loss was seen whose targets are the input's own tokens"


class PaddingLabels(PassCheck):
    checks = ("padding-not-trained-on",)

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        if not lineups(seen):
            context.skip(NO_TOKEN_LOSS)
        for lineup in lineups(seen):
            self._judge_loss(seen, lineup, context)

    def _judge_loss(self, seen: Pass, lineup: Lineup, context: Context) -> None:
        # Ignored labels at a row's end stand where padding was, or where the shift left a gap.
        filler = lineup.values[:, -2:-1] if (lineup.values[:, -1] < 0).all() else lineup.values[:, -1:]
        values = np.concatenate([lineup.values[:, :-1], filler], axis=1)
        padding = find_padding(values, self.watch.special, lineup.tokens.padding_idx)
        trained = 0 if padding is None or padding.id < 0 else int((padding.sure & lineup.counted).sum())
        if padding is None or trained < 3 or trained < 0.05 * lineup.counted.sum():
            context.passed()
            return
        mask = seen.grid("attention_mask")
        hidden = (
            mask is not None and mask.shape == lineup.ids.shape and not mask[lineup.ids == padding.id].all()
        )
        known = padding.declared or hidden
        if not known:
            context.skip(
                f"id {padding.id} looks like padding and is trained on, but nothing declares it padding"
            )
        place = lineup.targets.place
        finding = TRAINED_ON.finding(
            f"{trained:,} of the {lineup.counted.sum():,} counted labels are padding (id {padding.id}).\n"
            f"They reach {place.as_loss()}.",
            severity=Severity.WARNING if known else Severity.INFO,
            phase="data",
            owner_fqn=target_name(seen, lineup.targets),
            facts={"id": padding.id, "count": trained, "source": place.source},
            remediation="set the labels to -100 where rows are padded, or set the loss's ignore_index.",
        )
        context.report(finding)
