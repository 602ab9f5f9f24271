"""Keeps a script that is being checked from saving or uploading anything."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from operator import attrgetter
from pathlib import Path
from typing import Any

from hyperhooks.collector import tell
from hyperhooks.runtime.imports import ImportWatcher
from hyperhooks.wiring.check.after_loop import opens_to_write
from hyperhooks.wiring.check.handover import Handover

# These write one file. Each has the place and the name of the argument that says which.
_WRITERS = {
    "torch": {"save": (1, "f"), "serialization.save": (1, "f"), "jit.save": (1, "f")},
    "safetensors.torch": {"save_file": (1, "filename")},
}
# These first make folders, write other files or delete older checkpoints.
_SAVERS = {
    "torch.distributed.checkpoint.state_dict_saver": ("save", "async_save"),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained",),
    "transformers.trainer": ("Trainer._save_checkpoint", "Trainer.save_model", "Trainer.push_to_hub"),
    "huggingface_hub.repocard": ("RepoCard.save",),
    "peft.peft_model": ("PeftModel.save_pretrained",),
    "accelerate.accelerator": ("Accelerator.save_state", "Accelerator.save_model"),
    "lightning.pytorch.trainer.trainer": ("Trainer.save_checkpoint",),
    "pytorch_lightning.trainer.trainer": ("Trainer.save_checkpoint",),
}
_UPLOADERS = {
    "huggingface_hub.hf_api": ("HfApi.create_commit", "HfApi.upload_folder", "HfApi.upload_large_folder"),
    "transformers.trainer": ("Trainer.init_hf_repo",),
    "mlflow": ("set_tracking_uri",),
}
_CHECKPOINTS = (
    *(".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".onnx"),
    *(".pkl", ".pickle", ".npy", ".npz", ".tar"),
)
_CACHES = ("torchinductor", ".triton")


class SaveGuard:
    """Once training has begun, `on_save` is called in place of a save. It need not return.

    Its argument says whether the save can be left out. Before training, a script may write a new file to read
    it again, and that is removed at the end.
    """

    def __init__(
        self, handover: Handover, has_begun: Callable[[], bool], on_save: Callable[[bool], None]
    ) -> None:
        self._handover, self._has_begun, self._on_save = handover, has_begun, on_save
        self._process = os.getpid()
        modules = {*_WRITERS, *_SAVERS, *_UPLOADERS, "wandb"}
        for name in modules & sys.modules.keys():
            self._guard(name)
        ImportWatcher(modules.__contains__, self._load_and_guard)
        sys.addaudithook(self._notice)

    def _load_and_guard(self, name: str, load: Callable[[], None]) -> None:
        load()
        self._guard(name)

    def _guard(self, module: str) -> None:
        for path, argument in _WRITERS.get(module, {}).items():
            self._wrap(module, path, functools.partial(self._write, *argument))
        for path in _SAVERS.get(module, ()):
            self._wrap(module, path, self._save)
        for path in _UPLOADERS.get(module, ()):
            self._wrap(module, path, self._upload)
        if module == "wandb":  # an argument would win over the variable
            self._wrap(
                module, "init", lambda init, args, kwargs: init(*args, **{**kwargs, "mode": "offline"})
            )

    def _wrap(self, module: str, path: str, instead: Callable[[Any, Any, Any], Any]) -> None:
        inner, _, name = path.rpartition(".")
        owner = attrgetter(inner)(sys.modules[module]) if inner else sys.modules[module]
        if (original := getattr(owner, name, None)) is None:
            return

        @functools.wraps(original)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            is_ours = os.getpid() == self._process  # a loader's worker may fill a cache
            return instead(original, args, kwargs) if is_ours else original(*args, **kwargs)

        setattr(owner, name, guarded)

    def _write(self, place: int, name: str, write: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        file = args[place] if len(args) > place else kwargs.get(name)
        is_path = isinstance(file, (str, os.PathLike))
        if not (is_path or hasattr(file, "name")):
            return write(*args, **kwargs)  # into memory, as pickle does
        if self._has_begun():
            return self._on_save(True)
        if is_path and os.path.exists(file) and os.path.abspath(file) not in self._handover.notes("saved"):
            return tell(f"hyperhooks: {file} is not written over.")
        if is_path:
            self._handover.note("saved", os.path.abspath(file))
        return write(*args, **kwargs)

    def _save(self, save: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._has_begun():
            self._on_save(True)
        elif save.__name__ == "save_pretrained":
            folder = Path(args[1] if args[1:] else kwargs["save_directory"])
            if not any(folder.glob("*")):
                result = save(*args, **kwargs)
                # Its config files go at the end too, or the next check would find the folder in use.
                for file in filter(Path.is_file, folder.rglob("*")):
                    self._handover.note("saved", os.path.abspath(file))
                return result
        finished: Future[None] = Future()
        finished.set_result(None)
        return finished if save.__name__ == "async_save" else None

    def _upload(self, upload: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if self._has_begun():
            self._on_save(True)

    def _notice(self, event: str, args: tuple[Any, ...]) -> None:
        """Python is about to open, replace or delete a file. That cannot be left out, only prevented."""
        if event not in ("open", "os.rename", "os.remove") or os.getpid() != self._process:
            return
        if event == "open" and not opens_to_write(args):
            return
        name = os.fsdecode(args[1] if event == "os.rename" else args[0])
        if name.endswith(_CHECKPOINTS) and not any(part in name for part in _CACHES) and self._has_begun():
            self._on_save(False)
