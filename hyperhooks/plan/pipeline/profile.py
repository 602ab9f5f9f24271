"""The layer profile: what each kind of layer costs. The file is SAPP-PPB's `layers_description`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from hyperhooks.files import InputError, nearest
from hyperhooks.plan.pipeline.fields import Amount, Count, folded_keys
from hyperhooks.validation import validate

MAX_LAYERS = 10_000
MAX_GROUPS = 512


class KindKeys(NamedTuple):
    memory: str
    time: str
    coefficient: str
    default_coefficient: float


KIND_KEYS = {
    "none": KindKeys("memory_activation", "backward_time", "backward_coef", 0.0),
    "slct": KindKeys("memory_select_rec", "select_rec_time", "select_rec_coef", 0.04),
    "comm": KindKeys("memory_select_comm", "select_comm_time", "select_comm_coef", 0.125),
    "both": KindKeys("memory_both_comm_select", "both_comm_select_time", "both_comm_select_coef", 0.165),
    "full": KindKeys("memory_recompute", "recompute_time", "recompute_coef", 0.5),
}
KINDS = tuple(KIND_KEYS)


class Cost(NamedTuple):
    """Of one layer on one micro-batch, under one kind of recompute."""

    backward: float
    activation: float


@dataclass(frozen=True)
class Group:
    name: str
    count: int
    forward: float
    resident: float
    """MB for each layer that stay for the whole step."""
    kinds: Mapping[str, Cost]
    modules: tuple[str, ...] = ()
    """The names in the model: one for each body layer, or all that make up a head or tail."""


@dataclass(frozen=True)
class Profile:
    heads: tuple[Group, ...]
    body: tuple[Group, ...]
    tails: tuple[Group, ...]
    notes: tuple[str, ...] = ()

    @property
    def layers(self) -> int:
        return sum(group.count for group in self.body)


class _Entry(BaseModel):
    name: str = Field(min_length=1, coerce_numbers_to_str=True)
    """The group's name."""
    type: Literal["HEAD", "BODY", "TAIL"]
    """`HEAD`, `BODY`, `TAIL`, or `UNKNOWN` to skip it. A head or tail counts once, and is never
    recomputed."""
    nb_layer: Count
    """How many equal layers the group has."""
    time: Amount
    """The forward time of one layer on one micro-batch, in any one unit."""
    forward_time: Amount | None = None
    """It replaces `time`, except in the default backward times."""
    memory_parameter: Amount | None = None
    """The MB of a layer's weights, gradients and optimizer state. For a head or tail, its whole cost."""
    modules: list[str] = []
    """Names for `--format`: one for each body layer, or all those of a head or tail."""

    memory_activation: Amount | None = None
    memory_select_rec: Amount | None = None
    memory_select_comm: Amount | None = None
    memory_both_comm_select: Amount | None = None
    memory_recompute: Amount | None = None

    backward_time: Amount | None = None
    select_rec_time: Amount | None = None
    select_comm_time: Amount | None = None
    both_comm_select_time: Amount | None = None
    recompute_time: Amount | None = None

    backward_coef: Amount | None = None
    select_rec_coef: Amount | None = None
    select_comm_coef: Amount | None = None
    both_comm_select_coef: Amount | None = None
    recompute_coef: Amount | None = None

    def backward(self, kind: str) -> float:
        keys = KIND_KEYS[kind]
        coefficient = getattr(self, keys.coefficient)
        extra = keys.default_coefficient if coefficient is None else coefficient
        return getattr(self, keys.time) or 2 * self.time * (1 + extra)


class _Document(BaseModel):
    layers_description: list[Any]
    use_backward_time: bool = False


# Keys that only inform the reader, and get no note though they look like others.
_LABELS = {"model_name", "memory_weights", "memory_gradients", "memory_optimizer"}


def parse_profile(data: Any, source: str, use_backward_time: bool | None = None) -> Profile:
    """`use_backward_time` is the planner's option. Where that is not given, the profile may set it."""
    document = validate(_Document, data, source)
    as_given = document.use_backward_time if use_backward_time is None else use_backward_time
    groups: dict[str, list[Group]] = {"HEAD": [], "BODY": [], "TAIL": []}
    notes: list[str] = []
    for index, raw in enumerate(document.layers_description):
        keys = folded_keys(_one_recompute_time(raw), f"{source}: layers_description.{index}")
        named = keys if isinstance(keys, dict) else {}
        if str(named.get("type")).strip().upper() == "UNKNOWN":
            continue
        label = f"group '{named['name']}'" if "name" in named else f"layers_description.{index}"
        entry = validate(_Entry, keys, f"{source}: {label}")
        groups[entry.type].append(_group(entry, as_given, f"{source}: {label}"))
        notes += [f"In {label}, {doubt}" for doubt in _doubts(entry, named)]
    profile = Profile(tuple(groups["HEAD"]), tuple(groups["BODY"]), tuple(groups["TAIL"]), tuple(notes))
    _check_body(profile, source)
    return profile


def _one_recompute_time(raw: Any) -> Any:
    """SAPP-PPB reads only the key with the trailing space, so that one wins where both are set."""
    if not isinstance(raw, Mapping) or not {"recompute_time", "recompute_time "} <= raw.keys():
        return raw
    loser = "recompute_time" if raw["recompute_time "] else "recompute_time "
    return {key: value for key, value in raw.items() if key != loser}


def _group(entry: _Entry, as_given: bool, place: str) -> Group:
    forward = entry.time if entry.forward_time is None else entry.forward_time
    offset = 0.0 if as_given else 2 * forward - entry.backward("none")
    memories = {"none": entry.memory_activation or 0.0}
    if entry.type == "BODY":
        memories = {kind: getattr(entry, keys.memory) for kind, keys in KIND_KEYS.items()}
        if not entry.nb_layer:
            raise InputError(f"{place}: nb_layer: the group has no layers. Give it at least 1, or remove it.")
    kinds = {kind: Cost(entry.backward(kind) + offset, mb) for kind, mb in memories.items() if mb is not None}
    if not kinds:
        raise InputError(f"{place}: the key 'memory_activation' is missing.")
    for kind, cost in kinds.items():
        if cost.backward < 0:
            raise InputError(
                f"{place}: {KIND_KEYS[kind].time}: this is so far below backward_time that the backward pass "
                "would take negative time. Set use_backward_time to take the times as they are."
            )
    count = entry.nb_layer if entry.type == "BODY" else 1
    return Group(entry.name, count, forward, entry.memory_parameter or 0.0, kinds, tuple(entry.modules))


def _doubts(entry: _Entry, keys: Mapping[str, Any]) -> list[str]:
    doubts = [
        f"the key '{key}' is ignored. Did you mean '{match}'?"
        for key in keys
        if key not in _Entry.model_fields and key not in _LABELS
        for match in nearest(key, _Entry.model_fields)
    ]
    if entry.type == "BODY" and entry.memory_parameter is None:
        doubts.append("there is no memory_parameter, so the weights count as 0 MB.")
    return doubts


def _check_body(profile: Profile, source: str) -> None:
    if not profile.body:
        raise InputError(f"{source}: layers_description has no layers to place: no group has the type BODY.")
    name, uses = Counter(group.name for group in profile.body).most_common(1)[0]
    if uses > 1:
        raise InputError(f"{source}: group '{name}': name: {uses} BODY groups have it. Give each its own.")
    if profile.layers > MAX_LAYERS or len(profile.body) > MAX_GROUPS:
        raise InputError(
            f"{source}: nb_layer adds up to {profile.layers:,} in {len(profile.body):,} groups. "
            f"The limits are {MAX_LAYERS:,} layers and {MAX_GROUPS} groups."
        )


def scaled(profile: Profile, layers: int | Mapping[str, int]) -> Profile:
    """`profile` with other layer counts: by group name, or one number for its only body group."""
    names = [group.name for group in profile.body]
    if not isinstance(layers, Mapping):
        if len(names) > 1:
            raise InputError(f"layers: say which group to scale, as NAME={layers}: {', '.join(names)}.")
        layers = {names[0]: layers}
    for name, count in layers.items():
        if name not in names:
            raise InputError(f"layers: there is no body group '{name}'. Choose from: {', '.join(names)}.")
        if type(count) is not int or count < 1:
            raise InputError(f"layers: group '{name}' needs a whole number from 1 up, not {count!r}.")
    body = tuple(replace(group, count=layers.get(group.name, group.count)) for group in profile.body)
    result = replace(profile, body=body)
    _check_body(result, "layers")
    return result
