"""What comes after the last counted label of each row of a language loss."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np

from hyperhooks.trace.graph import Trace, once_per_trace
from hyperhooks.trace.labels import Alignment, alignments
from hyperhooks.trace.padding import padding_mask
from hyperhooks.trace.tokens import token_inputs


@dataclass
class Ending:
    last_counted: int
    counted: int
    positions_left: int
    token: int | None = None
    """None if the row ends there."""
    repeated: bool = False
    shown: bool | None = None
    """Whether the mask takes it for text. None without a mask."""


def next_token_loss(trace: Trace) -> Alignment | None:
    return next((item for item in alignments(trace) if 1 in (item.shifts or item.offsets)), None)


@once_per_trace
def row_endings(trace: Trace) -> list[Ending]:
    if (alignment := next_token_loss(trace)) is None:
        return []
    labels, tokens = alignment.labels, alignment.tokens
    offset = (alignment.start or 0) + 1 if 1 in alignment.shifts else alignment.offsets[0]
    # The mask of an encoder-decoder model is the encoder's.
    mask = padding_mask(trace, alignment.ids) if tokens is token_inputs(trace)[0] and tokens.given else None
    # transformers shifts its labels itself, and fills the last column with the ignore index.
    given = trace.transformers_argument("labels")
    filler = given is not None and given.shape == labels.shape and bool((given != labels).any())
    endings = []
    for row in np.flatnonzero(alignment.counted.any(1)):
        columns = np.flatnonzero(alignment.counted[row])
        rest, position = labels[row, columns[-1] + 1 :], columns[-1] + 1 + offset
        ending = Ending(int(labels[row, columns[-1]]), len(columns), len(rest) - filler)
        rest = rest if len(rest) and rest[0] >= 0 else alignment.ids[row, position:]
        if len(rest):
            ending.token, ending.repeated = int(rest[0]), len(rest) > 1 and rest[0] == rest[1]
            ending.shown = None if mask is None or position >= mask.shape[1] else bool(mask[row, position])
        endings.append(ending)
    usual = Counter(ending.token for ending in endings if ending.token is not None).most_common(1)
    for ending in endings:
        if ending.token is None and ending.positions_left > 0 and usual:
            ending.token = usual[0][0]  # the longest row's last token is masked, and is in no input
    return endings
