"""What to plan for: SAPP-PPB's `pipeline_config`, with the caller's own values on top."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from hyperhooks.files import InputError, nearest
from hyperhooks.plan.pipeline.fields import Amount, Count, Positive, folded_keys
from hyperhooks.plan.pipeline.schedules import DUALPIPE_V, LESS_MEMORY, ONE_F_ONE_B, Schedule
from hyperhooks.validation import validate

MAX_CELLS = 1024
MAX_BLOCKS = 1_200_000

# SAPP-PPB's defaults for a command line without a config file.
_DEFAULTS = {"pipeline_num": 4, "micro_batch_num": 4, "memory_limit": 56_000}


class _Config(BaseModel):
    """Each field has the name of `plan_pipeline`'s argument, and the key in the file as its alias."""

    model_config = ConfigDict(populate_by_name=True)

    stages: Positive | None = Field(None, alias="pipeline_num")
    """The number of stages. It is 4 if there is no config file."""
    micro_batches: Positive | None = Field(None, alias="micro_batch_num")
    """The micro-batches in a step, which may be fewer than the stages. It is 4 if there is no config file."""
    interleave: Positive | None = Field(None, alias="num_of_interleave")
    """The chunks on each stage. By default 1."""
    schedule: Literal["1f1b", "less-memory", "gpipe", "dualpipev"] | None = None
    """`1f1b` (the default, which is interleaved with several chunks), `less-memory`, `gpipe` or
    `dualpipev`."""
    less_memory: bool | None = Field(None, alias="vpp_less_memory")
    """SAPP-PPB's way to choose `less-memory`."""
    dualpipe_v: bool | None = None
    """SAPP-PPB's way to choose `dualpipev`."""
    memory_limit: Amount | None = None
    """The MB that each stage may use. It is 56,000 if there is no config file."""
    constant_memory: Amount | None = None
    """MB that are added to each stage."""
    transfer_time: Amount | None = Field(None, alias="sim_comm_time")
    """The time from one stage to the next. By default 0."""
    use_backward_time: bool | None = None
    """Take the profile's backward times as given. Otherwise backward lasts twice as long as forward, plus
    what recompute adds."""
    time_limit: Amount | None = None
    """The seconds that the search may take. By default 10, and more than that buys a longer search."""
    num_layer: Count | None = None
    """If given, it must equal the number of body layers."""
    optimization_level: Count | None = Field(None, le=2)
    """Accepted and ignored, as is `-O`. It chooses among SAPP-PPB's proxies for the step time."""
    enable_simulation: bool | None = None
    """Accepted and ignored, since the simulator always decides."""

    @field_validator("schedule", mode="before")
    @classmethod
    def _any_spelling(cls, value: Any) -> Any:
        name = str(value).strip().lower().replace("_", "-")
        return {"interleaved": ONE_F_ONE_B, "dualpipe-v": DUALPIPE_V}.get(name, value and name)


@dataclass(frozen=True)
class Options:
    schedule: Schedule
    memory_limit: float
    """Infinite where none was given."""
    constant_memory: float
    transfer_time: float
    use_backward_time: bool | None
    time_limit: float
    num_layer: int | None
    notes: tuple[str, ...]


def parse_options(data: Any, source: str, overrides: Mapping[str, Any]) -> Options:
    """`data` is the config file's content, or None without one. An override that is None does not count."""
    section = _DEFAULTS if data is None else _section(data, source)
    notes = _unknown_keys(section, source)
    stored = validate(_Config, section, source)
    given = validate(_Config, dict(overrides), "options")
    config = stored.model_copy(update=given.model_dump(exclude_none=True))
    if config.stages is None or config.micro_batches is None:
        key, flag = (
            ("pipeline_num", "--stage") if config.stages is None else ("micro_batch_num", "--micro_batch")
        )
        raise InputError(f"{source}: the key '{key}' is missing. Add it, or pass {flag}.")
    name = _schedule_name(given, "options") or _schedule_name(config, source) or ONE_F_ONE_B
    if name == DUALPIPE_V and (config.interleave or 1) > 2:
        raise InputError(
            f"DualPipeV has 2 chunks a stage, so num_of_interleave cannot be {config.interleave}."
        )
    interleave = 2 if name == DUALPIPE_V else config.interleave or 1
    if config.time_limit == 0:
        raise InputError("time_limit: give the search more than 0 seconds.")
    return Options(
        schedule=checked(Schedule(name, config.stages, interleave, config.micro_batches)),
        memory_limit=config.memory_limit or math.inf,
        constant_memory=config.constant_memory or 0.0,
        transfer_time=config.transfer_time or 0.0,
        use_backward_time=config.use_backward_time,
        time_limit=config.time_limit or 10.0,
        num_layer=config.num_layer,
        notes=notes,
    )


def checked(schedule: Schedule) -> Schedule:
    if schedule.cells > MAX_CELLS or 2 * schedule.cells * schedule.micro_batches > MAX_BLOCKS:
        raise InputError(
            f"{schedule.stages:,} stages × {schedule.interleave:,} chunks × {schedule.micro_batches:,} "
            f"micro-batches is too large. The limits are {MAX_CELLS:,} for stages × chunks, and "
            f"{MAX_BLOCKS // 2:,} for all three."
        )
    return schedule


def _section(data: Any, source: str) -> Mapping[str, Any]:
    document = folded_keys(data, source)
    section = document.get("pipeline_config") if isinstance(document, dict) else None
    if not isinstance(section, Mapping):
        raise InputError(f"{source}: expected the key 'pipeline_config', with the options under it.")
    return folded_keys(section, source)


def _unknown_keys(section: Mapping[str, Any], source: str) -> tuple[str, ...]:
    """Another tool's key gets a note. One that looks like ours misspelt would change the plan unseen."""
    known = [field.alias or name for name, field in _Config.model_fields.items()]
    unknown = [key for key in section if key not in known and key not in _Config.model_fields]
    for key in unknown:
        for match in nearest(key, known):
            raise InputError(f"{source}: unknown key '{key}'. Did you mean '{match}'?")
    return tuple(f"In {source}, the key '{key}' is ignored." for key in unknown)


def _schedule_name(config: _Config, source: str) -> str | None:
    asked = [config.schedule, config.less_memory and LESS_MEMORY, config.dualpipe_v and DUALPIPE_V]
    names = sorted({name for name in asked if name} - {ONE_F_ONE_B})
    if len(names) > 1:
        raise InputError(f"{source}: the schedule cannot be both {names[0]} and {names[1]}.")
    return names[0] if names else config.schedule
