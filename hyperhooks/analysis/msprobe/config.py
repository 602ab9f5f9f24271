"""msprobe's config.json, as our settings."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hyperhooks.files import InputError, nearest, suggestion

_PRESETS = {
    "statistics": "stats",
    "tensor": "tensors",
    "structure": "structure",
    "overflow_check": "nan",
    "nan_check": "nan",
    "diff_check": "stats",
}
_LEVELS = {"l0": "module", "l1": "operator", "mix": "both", "l2": "kernel", "debug": None}
_RENAMED = {"dump_path": "dir", "step": "steps", "rank": "ranks", "extra_info": "source"}
_SAME = ("bench_path", "diff_nums", "overflow_nums")
_MODES = ("all", "input", "output", "forward", "backward")
_ALWAYS_SO = ("async_dump", "precision")
"""Values are written in the background and summed in high precision, whatever these say."""
_NOT_HONOURED = {
    "scope": "every name is recorded; choose names with `list`",
    "tensor_list": "no values are saved; use the task `tensor` with `list`",
    "slice": "whole tensors are recorded",
    "load": "no saved inputs are fed into modules",
    "risk_level": "every operator is recorded",
    "dump_enable": "the file is read once, at the start",
    "check_mode": "values are checked on any device, and no overflow flag is read",
}
_MODULE_ENTRY = re.compile(r"(?:(?:Module|Cell)\.)?(.*?)\.[A-Z_]\w*(?:\.(?:forward|backward)(?:\.\d+)?)?\.?")
_FUNCTION_ENTRY = re.compile(r"(?:Functional|Torch|Tensor|Aten|VF)\.(\w+)(?:\.\d+)?(?:\.\w+)?\.?")


def translate(config: Mapping[str, Any], source: str) -> tuple[dict[str, Any], list[str]]:
    """Our keys for `config`, and a sentence for each of its keys that we cannot honour."""
    keys = _lowered(config, source)
    task = _choice(keys.pop("task", None) or "statistics", _PRESETS, "task", source)
    level = _LEVELS[_choice(keys.pop("level", None) or "L1", _LEVELS, "level", source)]
    options = _lowered(keys.pop(task, None) or {}, f"{source}: {task}")
    # The file that msprobe ships has a section for each task, and only the chosen one counts.
    keys = {key: value for key, value in keys.items() if key not in (*_PRESETS, "acc_check")} | options
    ours: dict[str, Any] = {
        _RENAMED.get(key, key): keys.pop(key) for key in (*_RENAMED, *_SAME) if key in keys
    }
    ours = {key: value for key, value in ours.items() if value not in (None, "", [])}
    checksums = _choice(
        keys.pop("summary_mode", None) or "statistics", ("statistics", "md5", "xor"), "summary_mode", source
    )
    unmet = []
    if "bench_path" in ours:
        task, ours["exact"] = "statistics", checksums != "statistics"  # only what differs is saved
    if _PRESETS[task] == "nan":
        ours["presets"] = ["nan"]
        unmet += [
            f"`{key}` is not honoured: this task watches all {key}s"
            for key in ("step", "rank")
            if f"{key}s" in ours
        ]
    elif level is not None and keys.get("dump_enable") is not False:
        ours = {"presets": [_PRESETS[task]], "level": level, "steps": "0-", "source": True, **ours}
        ours |= _directions(keys.pop("data_mode", None) or ["all"], source)
        ours["names"] = _globs(keys.pop("list", None) or [], unmet)
    for key, value in keys.items():
        harmless = value in (None, "", [], {}) or key in _ALWAYS_SO or key.startswith("_comment")
        if not (harmless or (key, str(value).lower()) in (("risk_level", "all"), ("data_mode", "['all']"))):
            unmet.append(f"`{key}` is not honoured: {_NOT_HONOURED.get(key) or _why_unknown(key)}")
    return ours, unmet


def _why_unknown(key: str) -> str:
    known = (*_RENAMED, *_SAME, *_PRESETS, "task", "level", "list", "data_mode", "summary_mode")
    if key in known:
        return "it has no effect on this task or level"
    return "hyperhooks has no such key" + "".join(
        f" (did you mean `{name}`?)" for name in nearest(key, known)
    )


def _lowered(section: Any, source: str) -> dict[str, Any]:
    if not isinstance(section, Mapping):
        raise InputError(f"{source}: expected keys and values, but found {section!r:.80}.")
    keys = {str(key).strip().lower(): value for key, value in section.items()}
    if len(keys) < len(section):
        raise InputError(f"{source}: a key stands twice, in different letter cases.")
    return keys


def _choice(value: Any, known: Any, key: str, source: str) -> str:
    word = str(value).strip().lower()
    if word not in known:
        choices = [name.upper() if name[1:].isdigit() else name for name in known]
        raise InputError(
            f"{source}: {key}: hyperhooks cannot honour {value!r:.80}. {suggestion(word, choices)}"
        )
    return word


def _directions(modes: Any, source: str) -> dict[str, Any]:
    chosen = {_choice(mode, _MODES, "data_mode", source) for mode in _listed(modes)}
    chosen = set() if "all" in chosen else chosen
    directions, sides = chosen & {"forward", "backward"}, chosen & {"input", "output"} or {"input", "output"}
    direction = directions.pop() if len(directions) == 1 else "both"
    if direction == "backward":  # what msprobe calls the input of backward is our `grad_output`
        return {"direction": direction}
    return {"direction": direction, "inputs": "input" in sides, "outputs": "output" in sides}


def _globs(words: Any, unmet: list[str]) -> list[str]:
    """msprobe looks for each word in names like `Module.fc.Linear.forward.0` and `Torch.add.3.forward`."""
    globs = []
    for word in map(str, _listed(words)):
        if match := _FUNCTION_ENTRY.fullmatch(word):
            globs.append(f"*/{match[1].strip('_')}*")
        elif re.fullmatch(r"[A-Z]\w*", word.strip(".")):
            unmet.append(f"'{word}' in `list` is not honoured: modules are chosen by name, not by class")
            return []
        else:
            match = _MODULE_ENTRY.fullmatch(word)
            start = "" if word.startswith(("Module.", "Cell.")) else "*"
            name = match[1] if match else re.sub(r"^(Module|Cell)\.", "", word)
            globs.append(start + re.sub(r"[*?[]", r"[\g<0>]", name) + ("" if match else "*"))
    return globs


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
