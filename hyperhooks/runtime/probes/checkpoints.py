"""Watches files of tensors being written and read.

Each patch is on a helper that the public function looks up when it is called. So it also reaches scripts
that imported that function by name, and `torch.save` itself stays what it was.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from hyperhooks._torch.checkpoints import DISTRIBUTED, GATHER_STATE, READ_IN_PLACE, READERS, WRITERS
from hyperhooks._torch.tracing import is_compiling, transparent
from hyperhooks.events.source import source_line
from hyperhooks.events.state import Contents, Entry, StateRead, StateSaved
from hyperhooks.runtime.contents import read_contents, read_outline
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.patching import observe, replace
from hyperhooks.runtime.stack import variables

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

# The public functions, and the argument that names the file.
_PATH_ARGUMENTS = {
    ("torch.serialization", "save"): "f",
    ("torch.serialization", "load"): "f",
    ("safetensors.torch", "save_file"): "filename",
    ("lightning.fabric.utilities.cloud_io", "_atomic_save"): "filepath",
    ("lightning_fabric.utilities.cloud_io", "_atomic_save"): "filepath",
    (f"{DISTRIBUTED}.state_dict_saver", "save"): "checkpoint_id",
    (f"{DISTRIBUTED}.state_dict_saver", "async_save"): "checkpoint_id",
    (f"{DISTRIBUTED}.state_dict_loader", "load"): "checkpoint_id",
}
_NEAREST_FRAMES = 12


def _callers() -> Iterator[tuple[str, FrameType]]:
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_NEAREST_FRAMES):
        if frame is None:
            return
        yield str(frame.f_globals.get("__name__")), frame
        frame = frame.f_back


def _text(file: Any) -> str | None:
    name = os.fspath(file) if isinstance(file, os.PathLike) else getattr(file, "name", file)
    return name if isinstance(name, str) else None


def _path() -> str | None:
    for module, frame in _callers():
        argument = _PATH_ARGUMENTS.get((module, frame.f_code.co_name))
        if argument and (path := _text(variables(frame).get(argument))):
            return path
    return None


def _is_one_piece() -> bool:
    """torch.distributed.checkpoint writes and reads each of its tensors with torch.save and torch.load."""
    return any(module.startswith(DISTRIBUTED) for module, _ in _callers())


class Files:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._from_threads: deque[tuple[str | None, Contents]] = deque(maxlen=64)
        self._stored: dict[str, Any] = {}

    def saved(self, value: Any, kind: str = "file") -> None:
        runtime = self._runtime
        if runtime.steps.started:
            kind = "other" if type(value) is torch.storage.TypedStorage else kind
            contents = functools.cache(lambda: read_contents(value))
            source = source_line(own_code=True)
            runtime.emit(StateSaved(*runtime.steps.upcoming(), _path(), source, contents, kind))

    def saved_on_another_thread(self, value: Any) -> None:
        if self._runtime.steps.started and isinstance(value, dict):
            with contextlib.suppress(Exception):
                self._from_threads.append((_path(), read_outline(value)))

    def saves_of_other_threads(self) -> Iterator[StateSaved]:
        """Those since the last call. Hooks run on the training thread alone, and so have to ask."""
        while self._from_threads:
            path, outline = self._from_threads.popleft()
            contents = functools.partial(lambda known: known, outline)
            yield StateSaved(*self._runtime.steps.stamp(), path, None, contents, "file")

    def read(self, value: Any, path: str | None = None) -> None:
        if not (isinstance(value, (torch.Tensor, torch.storage.TypedStorage)) or _is_one_piece()):
            contents = functools.cache(lambda: read_contents(value))
            self._runtime.emit(StateRead(*self._runtime.steps.upcoming(), path or _path(), contents, False))

    def note_stored(self, planner: Any, state_dict: Any, metadata: Any = None, *_: Any, **__: Any) -> None:
        self._stored = dict(getattr(metadata, "state_dict_metadata", {}))

    def read_in_place(self, state_dict: Any, _: None) -> None:
        stored, self._stored = self._stored, {}

        @functools.cache
        def contents() -> Contents:
            """What the checkpoint holds, which may be more or less than was asked for."""
            found = read_contents(state_dict)
            asked = {entry.key for entry in found.weights + found.moments}
            found.weights = [entry for entry in found.weights if not stored or entry.key in stored]
            for key in [key for key in stored if key not in asked and hasattr(stored[key], "size")]:
                entries = found.moments if ".state." in key else found.weights
                entries.append(Entry(key, tuple(stored[key].size)))
            return found

        self._runtime.emit(StateRead(*self._runtime.steps.upcoming(), _path(), contents, True))

    def watch_writer(self, owner: Any, name: str, saved: Callable[[Any], None]) -> None:
        """Watch a function whose first argument is what it saves."""
        runtime = self._runtime
        observe(runtime, owner, name, lambda value, *_, **__: [value], lambda held, _: saved(held[0]))
        observed = getattr(owner, name)

        @functools.wraps(observed)
        @transparent
        def on_any_thread(value: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_compiling() and get_ident() != runtime.thread and not runtime.stopped:
                self.saved_on_another_thread(value)
            return observed(value, *args, **kwargs)

        replace(runtime, owner, name, on_any_thread)


def install(runtime: Runtime) -> Files:
    files = Files(runtime)

    def saved_by_torch(value: Any) -> None:
        if not (isinstance(value, torch.Tensor) and _is_one_piece()):
            files.saved(value)

    def patch_safetensors(module: Any) -> None:
        files.watch_writer(
            module, "_flatten" if hasattr(module, "_flatten") else "_flatten_as_ptr", files.saved
        )
        observe(
            runtime,
            module,
            "load_file",
            lambda filename, *_, **__: _text(filename) or "",
            lambda path, tensors: files.read(tensors, path),
        )

    def patch_saver(module: Any) -> None:
        observe(runtime, *GATHER_STATE.place(), None, lambda _, state: files.saved(state, "distributed"))

    def patch_loader(module: Any) -> None:
        observe(runtime, module.DefaultLoadPlanner, "set_up_planner", files.note_stored)
        observe(runtime, *READ_IN_PLACE.place(), lambda state_dict, *_, **__: state_dict, files.read_in_place)

    def patch_numpy(module: Any) -> None:
        observe(runtime, module, "write_array", lambda _, array, *__, **___: files.saved(array, "other"))

    with runtime.needed_for(StateSaved):
        for writer in WRITERS:
            files.watch_writer(*writer.place(), saved_by_torch)
    with runtime.needed_for(StateRead):
        for reader in READERS:
            observe(runtime, *reader.place(), None, lambda _, value: files.read(value))
    if scripted := getattr(torch.jit, "RecursiveScriptModule", None):
        observe(runtime, scripted, "save", lambda module, *_, **__: files.saved(module, "other"))
    when_imported(runtime, {"safetensors.torch": patch_safetensors}, StateSaved, StateRead)
    savers = {f"{DISTRIBUTED}.state_dict_saver": patch_saver, "numpy.lib.format": patch_numpy}
    when_imported(runtime, savers, StateSaved)
    when_imported(runtime, {f"{DISTRIBUTED}.state_dict_loader": patch_loader}, StateRead)
    return files
