"""Tells a part that was forgotten from one that may have been left out of a checkpoint on purpose."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from hyperhooks.hooks.state.holdings import Weight
from hyperhooks.hooks.state.slots import common_owner

_TRAINING_AID = re.compile(
    r"disc|critic|advers|value|v_head|baseline|loss|criterion|aux|teacher|target|predictor|pretext|arcface"
    r"|margin|log_var|log_sigma|log_alpha|mlm|probe|proj\w*_head|net_?d\b|^d\b"
)
_REPRESENTATION = re.compile(r"encoder|backbone|trunk|feature|resnet|embed|generator|decoder")
_PRETEXT = re.compile(r"proj|decoder|encoder|temperature|logit_scale|mask_token|prototype")
_EMBEDDING = re.compile(r"emb|wte|token")
_ONE_OF_SEVERAL = re.compile(r"rank|shard|stage|part")


@dataclass
class Checkpoint:
    """The files that were saved between two steps."""

    step: int
    source: str | None
    paths: list[str] = field(default_factory=list)
    held: set[Weight] = field(default_factory=set)
    stale: set[Weight] = field(default_factory=set)
    foreign: list[str] = field(default_factory=list)
    widths: set[int] = field(default_factory=set)
    evidence: int = 0
    moments: set[tuple[int, ...] | None] = field(default_factory=set)
    """The shapes in the optimizer state that it holds."""
    optimizers: int = 0
    weights: list[Weight] = field(default_factory=list)
    """All that the run had at the time."""


def full_name(weight: Weight) -> str:
    return f"{weight.label}.{weight.name}".strip(".")


def _words(weights: Collection[Weight]) -> str:
    return common_owner([f"{full_name(weight)}." for weight in weights] * 2).lower()


def _is_whole_part(held: list[Weight], checkpoint: Checkpoint) -> bool:
    """Whether the files hold whole modules, and not a selection such as an adapter."""

    def part(weight: Weight) -> tuple[int, str]:
        return weight.model, weight.name.removeprefix(trunk).partition(".")[0]

    trunk = common_owner([w.name + "." for w in checkpoint.weights if w.model == held[0].model] * 2) + "."
    parts = set(map(part, held))
    return all(w in checkpoint.held for w in checkpoint.weights if part(w) in parts)


def _is_export(weight: Weight, held: list[Weight], checkpoint: Checkpoint) -> bool:
    name, kept = full_name(weight).lower(), _words(held)
    files = " ".join(os.path.basename(path).lower() for path in checkpoint.paths)
    part = next((word for word in reversed(kept.split(".")) if len(word) > 2 and word != "model"), None)
    return bool(
        _TRAINING_AID.search(name)
        or (_REPRESENTATION.search(kept) and _PRETEXT.search(name))
        or (_REPRESENTATION.search(files) and not _REPRESENTATION.search(name))
        or (part and part in files and not name.startswith(kept + "."))
    )


def _was_merged(weight: Weight, checkpoint: Checkpoint) -> bool:
    for frozen in checkpoint.held:
        if frozen.optimizer is None and frozen.changed and len(frozen.shape) > 1:
            layer = frozen.name.rpartition(".")[0].removesuffix(".base_layer").removesuffix(".base")
            if frozen.model == weight.model and weight.name.startswith(layer.removesuffix(".linear") + "."):
                return True
    return False


def excuses(lacking: list[Weight], checkpoint: Checkpoint, ranks: int) -> dict[Weight, str]:
    """For each of these that may be missing on purpose, why."""
    held = [weight for weight in checkpoint.held if weight.trained]
    if checkpoint.foreign:
        return dict.fromkeys(lacking, f"it may have been merged into {checkpoint.foreign[0]}")
    if ranks > 1 and any(_ONE_OF_SEVERAL.search(os.path.basename(path)) for path in checkpoint.paths):
        return dict.fromkeys(lacking, "another rank may have saved it")
    saved = {weight.optimizer for weight in held if weight.optimizer is not None}
    whole = bool(held) and not checkpoint.optimizers and _is_whole_part(held, checkpoint)
    touched = {weight.model for weight in checkpoint.held | checkpoint.stale}
    pretrained = {w.model for w in checkpoint.weights if w.optimizer is None and len(w.shape) > 1}
    found = {}
    for weight in lacking:
        own = weight.optimizer
        assert own is not None
        together = any(own.last == other.last for other in saved) or (not held and weight.model in touched)
        earlier_phase = weight.model in touched & pretrained and all(
            own.last < other.first for other in saved
        )
        resumable = checkpoint.optimizers > len(saved) and weight.shape in checkpoint.moments
        if _was_merged(weight, checkpoint):
            found[weight] = "it may have been merged into the weights that were saved"
        elif weight.shape[1:] and weight.shape[-1] in checkpoint.widths and _EMBEDDING.search(weight.name):
            found[weight] = "only the rows that are trained may have been saved"
        elif not (together or earlier_phase or resumable or weight in checkpoint.stale):
            found[weight] = "it is trained apart from what was saved, as a critic or an earlier phase is"
        elif whole and _is_export(weight, held, checkpoint):
            found[weight] = "the save looks like the export of one part"
    return found
