"""The notes that the report reads. A stored note can hold anything, so each is validated."""

from __future__ import annotations

from typing import Any, TypeVar

from pydantic import BaseModel, Field, RootModel, ValidationError

from hyperhooks.store import Run

Note = TypeVar("Note", bound=BaseModel)


def read(run: Run, name: str, model: type[Note], rank: int | None = None) -> Note | None:
    try:
        return model.model_validate(run.note(name, rank))
    except ValidationError:
        return None


class Module(BaseModel):
    name: str
    type: str = Field("", alias="class")


class Parameter(BaseModel):
    name: str
    shape: list[int] = []
    dtype: str = ""
    trainable: bool = True


class Tree(BaseModel):
    root: str = ""
    modules: list[Module] = []
    parameters: list[Parameter] = []


class Trees(RootModel[list[Tree]]):
    pass


def trees(run: Run) -> list[Tree]:
    """Those of the first and the last rank, which differ under pipeline parallelism."""
    ranks = dict.fromkeys(run.recorded_ranks[:1] + run.recorded_ranks[-1:])
    found = (read(run, "modules", Trees, rank) for rank in ranks)
    return [tree for note in found if note for tree in note.root]


class Input(BaseModel):
    type: str = ""
    shape: list[int] | None = None
    dtype: str = ""
    tensors: dict[str, Input] = {}


class Demands(BaseModel):
    required_forward_fields: list[str] = []
    modality_fields: list[str] = []
    runtime_fields: list[str] = []
    labels_are_shifted: bool | None = None


class Contract(BaseModel):
    contract: Demands | None = None
    ownership: dict[str, list[str]] = {}
    labels_are_shifted: bool | None = None
    inputs: dict[str, Input] = {}


class Setup(BaseModel):
    script: str = ""
    trainer: str | None = None
    versions: dict[str, Any] = {}
    torch: dict[str, Any] = {}
    optimizers: list[dict[str, Any]] = []
    config: dict[str, Any] = {}


class Cast(BaseModel):
    root: str = ""
    name: str
    operand: str
    format: str
    what_if: bool = False
    step: int | None = None
    scale: float | None = None
    flushed: float | None = None
    saturated: float | None = None
    rows_lost: float | None = None
    snr_db: float | None = None


class Precision(BaseModel):
    layers: list[Cast]
