"""The default checks of the data and the loss."""

from __future__ import annotations

from typing import Any

from hyperhooks.events import Hook
from hyperhooks.objects import class_attribute
from hyperhooks.runtime.stack import objects_in_scope
from hyperhooks.wiring.features import Setup


def _tokenizers_in_scope() -> list[Any]:
    return [item for item in objects_in_scope() if class_attribute(item, "special_tokens_map") is not None]


def hooks(setup: Setup) -> list[Hook]:
    if not setup.defaults:
        return []
    from hyperhooks.hooks.audit.data.attended_padding import AttendedPadding
    from hyperhooks.hooks.audit.data.begin_of_text import BeginOfText
    from hyperhooks.hooks.audit.data.dropped_fields import DroppedFields
    from hyperhooks.hooks.audit.data.end_of_text import EndOfText
    from hyperhooks.hooks.audit.data.evidence.watch import Watch, with_watch
    from hyperhooks.hooks.audit.data.ignored_labels import IgnoredLabels
    from hyperhooks.hooks.audit.data.label_shift import LabelShift
    from hyperhooks.hooks.audit.data.packing import Packing
    from hyperhooks.hooks.audit.data.padding_labels import PaddingLabels
    from hyperhooks.hooks.audit.data.placeholders import Placeholders
    from hyperhooks.hooks.audit.data.repeated_batches import RepeatedBatches
    from hyperhooks.hooks.audit.data.token_range import TokenRange
    from hyperhooks.hooks.audit.loss.across_batch import AcrossBatch
    from hyperhooks.hooks.audit.loss.broadcast import Broadcast
    from hyperhooks.hooks.audit.loss.probabilities import Probabilities
    from hyperhooks.runtime.probes import examples

    setup.runtime.shield(examples.install, setup.runtime)
    checks = [
        AcrossBatch,
        DroppedFields,
        AttendedPadding,
        Packing,
        IgnoredLabels,
        LabelShift,
        PaddingLabels,
        Placeholders,
        EndOfText,
        BeginOfText,
        Probabilities,
        Broadcast,
    ]
    return [*with_watch(checks, Watch(_tokenizers_in_scope)), TokenRange(), RepeatedBatches()]
