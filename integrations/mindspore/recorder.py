"""Turns a network's tensors into rows and saved values, as the settings choose."""

from __future__ import annotations

from fnmatch import fnmatchcase

from mindspore import Tensor

from hyperhooks.collector import Collector
from hyperhooks.config import Settings
from hyperhooks.files import InputError
from hyperhooks.records import PACKED, Row
from hyperhooks.store.artifacts import RawTensor

from . import tensors

_PRESETS = ("stats", "tensors", "structure", "nan", "strict")
_TORCH_ONLY_KEYS = ("contract", "gradients", "mixture", "trackers", "bench_path", "source")
_ACTIVATIONS = ("input", "output", "grad_output")
_FILE_BYTES = 32 * 2**20


def refuse_what_cannot_be_done(settings: Settings) -> None:
    if settings.level == "kernel":
        raise InputError(
            "MindSpore: kernel dumps (level kernel, msprobe's L2) need an Ascend device. Use level module."
        )
    refused = [f"the preset '{preset}'" for preset in settings.presets if preset not in _PRESETS]
    refused += [f"the key '{key}'" for key in _TORCH_ONLY_KEYS if getattr(settings, key)]
    refused += [f"the level '{settings.level}'"] if settings.level not in (None, "module") else []
    if refused:
        raise InputError(
            f"MindSpore: {' and '.join(refused)} cannot be used there. Its presets are {', '.join(_PRESETS)}."
        )


class Recorder:
    def __init__(self, settings: Settings, collector: Collector, root: str) -> None:
        self._settings = settings
        self._collector = collector
        self._run = collector.run
        self._root = root
        self._reads = "structure" not in settings.presets or bool(
            {"stats", "tensors"} & set(settings.presets)
        )
        self._values: dict[str, RawTensor] = {}
        self._value_bytes = 0
        self._files = 0
        self._budget_left = settings.disk_budget_mb * 2**20

    def _is_chosen(self, name: str, kind: str) -> bool:
        settings, run = self._settings, self._run
        direction = "backward" if "grad" in kind else "forward"
        globs = (
            glob
            for pattern in settings.names
            for glob in (pattern, f"{pattern}.*", pattern.removesuffix(".*"))
        )
        return (
            settings.records(run.step, run.rank)
            and settings.direction in ("both", direction)
            and {"input": settings.inputs is not False, "output": settings.outputs}.get(kind, True)
            and (not settings.names or any(fnmatchcase(name, glob) for glob in globs))
        )

    def take(
        self,
        tensor: Tensor,
        name: str,
        kind: str,
        micro: int = 0,
        call: int = 0,
        slot: str = "",
        parent: str | None = None,
    ) -> tuple[int, int]:
        """Record a tensor if it is chosen. Either way, give its counts of NaN and infinite values."""
        values = tensors.host_copy(tensor)
        packed = tensors.measure(tensor, values, kind in _ACTIVATIONS, self._run.rank)
        if self._is_chosen(name, kind):
            rows, info = self._collector.rows, tensors.describe(tensor)
            key = (self._root, name, kind, micro, call, slot)
            saved = self._save(f"{rows.order}:{name}:{kind}", RawTensor(info.dtype, info.shape, values))
            measured = packed if self._reads else None
            rows.put(Row(self._run.step, *key, rows.order, info, measured, parent=parent, values=saved))
            rows.order += 1
        return (0, 0) if packed is None else PACKED.unpack(packed)[4:6]

    def _save(self, key: str, raw: RawTensor) -> str | None:
        first_step_only = self._settings.steps is None and self._run.step != self._run.first_step
        if "tensors" not in self._settings.presets or first_step_only:
            return None
        self._budget_left -= raw.data.nbytes + 512
        if self._budget_left < 0:
            self._collector.ledger.blind("saved-values", "the disk budget was spent")
            return None
        self._values[key] = raw._replace(data=raw.data.reshape(-1).view("u1"))
        self._value_bytes += raw.data.nbytes
        reference = f"{self._file}#{key}"
        if self._value_bytes > _FILE_BYTES:
            self.flush_values()
        return reference

    @property
    def _file(self) -> str:
        return f"step-{self._run.step}-{self._files}"

    def flush_values(self) -> None:
        """Hand the values to the store, which writes them in the background."""
        if self._values:
            self._collector.outlet.add_artifact(self._file, self._values, {}, required=False)
            self._values, self._value_bytes = {}, 0
            self._files += 1
