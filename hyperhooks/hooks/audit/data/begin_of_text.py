"""Do the rows start with two begin-of-text tokens?"""

from __future__ import annotations

from collections import Counter

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.record import Pass, Tokens
from hyperhooks.hooks.audit.data.evidence.tokens import token_inputs
from hyperhooks.hooks.audit.data.evidence.watch import PassCheck, Watch

DOUBLED = Code(
    "bos-doubled",
    Severity.WARNING,
    "training sees a start that prompts will not have, which costs quality when the model is used.",
)
_FEWEST_ROWS = 4


class BeginOfText(PassCheck):
    checks = ("bos-single",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._rows: Counter[str] = Counter()
        self._doubled: Counter[tuple[str, int]] = Counter()

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        if not (self.watch.special["bos"] and token_inputs(seen)):
            context.skip(
                "no begin-of-text id is declared" if token_inputs(seen) else "no token ids were seen"
            )
            return
        for tokens in token_inputs(seen):
            for token in self.watch.special["bos"]:
                self._doubled[tokens.name, token] += self._count(seen, tokens, token)
            self._judge_rows(seen, tokens, context)

    def _count(self, seen: Pass, tokens: Tokens, token: int) -> int:
        ids, special = self._by_row(tokens.ids, token), self.watch.special
        if token == self.watch.special["bos"][0]:
            self._rows[tokens.name] += len(ids)
        mask = seen.grid("attention_mask")
        if mask is not None and mask.shape == ids.shape:
            starts = mask.argmax(1)
        else:
            pads = [
                pad
                for pad in (*special["pad"], *special["eos"], tokens.padding_idx)
                if pad not in (token, None)
            ]
            starts = (~np.isin(ids, pads)).argmax(1)
        heads = [row[start : start + 3].tolist() for row, start in zip(ids, starts, strict=True)]
        return sum(len(head) == 3 and head[0] == head[1] == token != head[2] for head in heads)

    def _by_row(self, ids: np.ndarray, token: int) -> np.ndarray:
        return ids.T if (ids[0] == token).all() and not (ids[:, 0] == token).all() else ids

    def _judge_rows(self, seen: Pass, tokens: Tokens, context: Context) -> None:
        rows = self._rows[tokens.name]
        token = max(self.watch.special["bos"], key=lambda token: self._doubled[tokens.name, token])
        doubled = self._doubled[tokens.name, token]
        if doubled < 0.9 * rows:
            context.passed()
        elif rows < _FEWEST_ROWS:
            context.skip("there were too few rows to tell")
        else:
            source = seen.calls[0].source if seen.calls else seen.source
            # A decoder that adds its start token to labels that have one does the same when it generates.
            own = tokens.given or (
                len(token_inputs(seen)) == 1 and not any("labels" in call.grids for call in seen.calls)
            )
            finding = DOUBLED.finding(
                f"{doubled} of {rows} rows of {tokens.name} open with begin-of-text twice (id {token}).\n"
                f"The model gets them at {source}.",
                severity=Severity.WARNING if own and tokens.name != "decoder_input_ids" else Severity.INFO,
                phase="data",
                owner_fqn=tokens.name,
                facts={"id": token, "rows": doubled, "source": source},
                remediation="if a chat template writes the token, tokenize with add_special_tokens=False.",
            )
            context.report(finding)
            if not finding.is_alarm:
                context.skip(
                    "only the decoder's input starts with the token twice, as it will when it generates"
                )
