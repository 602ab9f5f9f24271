"""The findings about several ranks. Each check is named like its code."""

from __future__ import annotations

from hyperhooks.findings import Code, Severity

DRIFT = Code(
    "replicas-drift",
    Severity.ERROR,
    "each rank trains a model of its own, and only one of them is saved.",
    explains=("replicas-drift", "buffers-differ"),
)
BUFFERS = Code(
    "buffers-differ",
    Severity.WARNING,
    "the ranks compute different functions with the same weights, and only one of them is saved.",
)
SAME_DATA = Code(
    "ranks-same-data",
    Severity.WARNING,
    "the extra ranks add no data: the true batch is one rank's, and so is the speed.",
    explains=("rank-shards-overlap",),
)
OVERLAP = Code(
    "rank-shards-overlap",
    Severity.WARNING,
    "in each epoch some examples are trained on twice, and others never.",
)
SAME_ORDER = Code(
    "same-order-every-epoch",
    Severity.WARNING,
    "every epoch has the same batches in the same order, so the shuffling does nothing after the first.",
    explains=("repeated-batches",),
)
