"""Tells whether a batch carries an image, audio or video, or leaves an optional input out."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hyperhooks.events import RootCall
from hyperhooks.objects import class_attribute
from hyperhooks.records import Contract
from hyperhooks.tensors.nested import is_given

USUAL_MODALITY_FIELDS = (
    "pixel_values",
    "pixel_values_videos",
    "image",
    "images",
    "video",
    "videos",
    "input_features",
    "input_values",
    "audio",
    "audios",
    "audio_values",
)


@dataclass
class Inputs:
    """What the calls of one step were given, taken together."""

    seen: bool = False
    has_modality: bool = False
    lacks_modality: bool = False
    """The model takes a modality field that some call left out."""
    may_lack_input: bool = False
    """Some call left out an optional argument, or got a whole batch, in which anything may be optional."""

    def add(self, event: RootCall, contract: Contract | None) -> None:
        fields = event.fields
        declared = contract.modality_fields if contract else ()
        accepted = {*_parameters(event), *fields}
        modalities = declared or [name for name in USUAL_MODALITY_FIELDS if name in accepted]
        given = [name for name in modalities if is_given(fields.get(name))]
        self.seen = True
        self.has_modality |= bool(given)
        self.lacks_modality |= len(given) < len(modalities)
        self.may_lack_input |= not fields or any(_may_lack(fields.get(name)) for name in accepted)


def _may_lack(value: Any) -> bool:
    is_batch = issubclass(type(value), Mapping) or class_attribute(value, "__dataclass_fields__") is not None
    return is_batch or not is_given(value)


def _parameters(event: RootCall) -> list[str]:
    """The arguments of the model's `forward` that default to None."""
    model = event.call.root.module
    try:
        parameters = inspect.signature(model.forward).parameters.values() if model is not None else ()
    except (TypeError, ValueError):
        return []
    return [item.name for item in parameters if item.default is None]
