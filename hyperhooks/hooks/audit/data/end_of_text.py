"""Is the end-of-text token ever a target?"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.record import Pass, Place
from hyperhooks.hooks.audit.data.evidence.targets import Lineup, lineups, target_name
from hyperhooks.hooks.audit.data.evidence.watch import PassCheck, Watch

NEVER_TRAINED = Code(
    "eos-never-trained",
    Severity.WARNING,
    "the model never learns to stop, and generates until it hits the length limit.",
)
_ENOUGH_ROWS, _FEWEST_ROWS = 16, 4


@dataclass
class Ending:
    """What comes after a row's last counted target."""

    last_counted: int
    counted: int
    token: int | None = None
    """None if the row ends there."""
    left: int = 0
    """How many positions are left in the row."""
    repeated: bool = False
    shown: bool | None = None
    """Whether the attention mask takes it for text. None without a mask."""


def _ending(lineup: Lineup, row: int, mask: np.ndarray | None) -> Ending:
    columns = np.flatnonzero(lineup.counted[row])
    column, position = columns[-1] + 1, columns[-1] + 1 + lineup.offset
    rest = lineup.values[row, column:]
    ending = Ending(int(lineup.values[row, column - 1]), len(columns), left=len(rest))
    if not (len(rest) and rest[0] >= 0):
        rest = lineup.ids[row, position:]
    if len(rest):
        ending.token, ending.repeated = int(rest[0]), len(rest) > 1 and rest[0] == rest[1]
        ending.shown = None if mask is None or position >= mask.shape[1] else bool(mask[row, position])
    return ending


def _endings(seen: Pass, lineup: Lineup) -> list[Ending]:
    mask = seen.grid("attention_mask")
    reads_labels = not lineup.tokens.given or lineup.tokens.name == "decoder_input_ids"
    if mask is not None and (mask.shape != lineup.ids.shape or reads_labels):
        mask = None
    endings = [_ending(lineup, row, mask) for row in np.flatnonzero(lineup.counted.any(1)).tolist()]
    # A loss that shifts its labels itself fills the last column with the ignore index.
    labels = seen.grid("labels")
    filler = labels is not None and labels.shape == lineup.values.shape and (labels != lineup.values).any()
    usual = Counter(ending.token for ending in endings if ending.token is not None).most_common(1)
    for ending in endings:
        ending.left -= int(filler)
        if ending.token is None and ending.left > 0 and usual:
            ending.token = usual[0][0]  # the longest row's last token is masked, and is in no input
    return endings


class EndOfText(PassCheck):
    checks = ("eos-trained",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._settled = False
        self._batches: list[list[Ending]] = []
        self._counted: set[int] = set()
        self._widths: set[int] = set()
        self._name, self._place = "labels", Place(None)
        self._pads: list[int | None] = []

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        lineup = next((lineup for lineup in lineups(seen) if 1 in (lineup.shifts or lineup.offsets)), None)
        if self._settled or lineup is None:
            context.skip("no loss on the next token was seen")
            return
        self._counted.update(np.unique(lineup.values[lineup.counted]).tolist())
        if self._counted.intersection(self.watch.special["eos"]):
            self._settled = True
            context.passed()
            return
        if not self._batches:
            self._name, self._place = target_name(seen, lineup.targets), lineup.targets.place
        self._batches.append(_endings(seen, lineup))
        self._widths.add(lineup.ids.shape[1])
        self._pads = [*self.watch.special["pad"], lineup.tokens.padding_idx, lineup.targets.ignore_index]
        if len(self._batches) > 2 and sum(map(len, self._batches)) >= _ENOUGH_ROWS:
            self.conclude(context)

    def conclude(self, context: Context) -> None:
        endings = [ending for batch in self._batches for ending in batch]
        if self._settled or not endings:
            return
        declared = self.watch.special["eos"]
        tally = Counter(
            e.token for e in endings if e.token is not None and (e.token in declared or not declared)
        )
        token, count = tally.most_common(1)[0] if tally else (None, 0)
        if token is None or count < _FEWEST_ROWS or token in self._counted:
            context.skip(
                "too few end-of-text tokens were seen" if declared else "no end-of-text id is declared"
            )
            return
        pads = token in self._pads or any(ending.repeated for ending in endings)
        # Where nearly all rows end on one counted token, that token is the stop that the model learns.
        has_own_stop = Counter(e.last_counted for e in endings).most_common(1)[0][1] >= 0.9 * len(endings)
        needs_stop = not has_own_stop and max(ending.counted for ending in endings) > 2
        self._settled = self._is_text(token, endings, pads) and (needs_stop or (pads and bool(declared)))
        if not self._settled:
            context.skip(f"id {token} is never a target, but it may be padding, or not needed to stop")
        if self._settled or declared:
            self._report(token, count, pads, context)

    def _is_text(self, token: int, endings: list[Ending], pads: bool) -> bool:
        """Whether the documents end with the token, and are not merely padded with it."""
        declared = token in self.watch.special["eos"]
        shown = [ending.shown for ending in endings if ending.token == token and ending.shown is not None]
        if declared and (sum(shown) >= _FEWEST_ROWS or not pads):
            return True
        if any(ending.token != token for ending in endings):
            return False
        # A batch is padded to its longest row, so that row's token is no padding.
        tight = all(min(ending.left for ending in batch) == 1 for batch in self._batches if batch)
        return (tight and len(self._widths) > 1) or (declared and (tight or not shown))

    def _report(self, token: int, count: int, pads: bool, context: Context) -> None:
        lines = [
            f"The end-of-text token, id {token}, is never a target: {count} rows' labels stop just before it."
        ]
        if pads:
            lines.append("It is also the pad id, so masking the padding masks it too.")
        if not self._settled:
            lines.append("The rows may hold it only as padding, or the model may not need it.")
        finding = NEVER_TRAINED.finding(
            "\n".join([*lines, f"The labels reach {self._place.as_loss()}."]),
            severity=Severity.WARNING if self._settled else Severity.INFO,
            phase="data",
            owner_fqn=self._name,
            facts={"id": token, "rows": count, "source": self._place.source},
            remediation="use a pad token of its own, or mask labels by attention_mask and not by the pad id.",
        )
        context.report(finding)
