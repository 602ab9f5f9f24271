"""Do this checkpoint, config, tokenizer and corpus belong together?

    report = check_bundle("models/my-model", token_corpus="train.parquet")
    report.ok, report.findings

Nothing is fetched, no code from the bundle runs, and no weights are loaded.
"""

from __future__ import annotations

import os
from typing import Any

from hyperhooks.bundle.options import Options
from hyperhooks.bundle.result import BundleReport
from hyperhooks.files import InputError
from hyperhooks.validation import validate

__all__ = ["BundleReport", "check_bundle"]

_HUGGING_FACE_FILES = ("config.json", "adapter_config.json", "*.safetensors", "pytorch_model*.bin")


def check_bundle(model_dir: str | os.PathLike[str], **options: Any) -> BundleReport:
    """Check a Hugging Face or geniml directory. `options` are the command's flags, with underscores."""
    given = {name: value for name, value in options.items() if value is not None}
    settings = validate(Options, {"model_dir": model_dir, **given}, "bundle")
    if _is_geniml(settings):
        from hyperhooks.bundle.geniml import check_geniml

        return check_geniml(settings)
    from hyperhooks.bundle.huggingface import check_hugging_face

    return check_hugging_face(settings)


def _is_geniml(options: Options) -> bool:
    folder = options.folder("model_dir")
    if options.universe or (folder / options.bundle_universe_name).exists():
        return True
    if any(any(folder.path.glob(pattern)) for pattern in _HUGGING_FACE_FILES):
        return False
    if (folder / options.config_name).exists() or (folder / options.checkpoint_name).exists():
        return True
    hint = " Give one of the folders under snapshots/." if (folder / "snapshots").exists() else ""
    raise InputError(
        f"{folder.label} has neither Hugging Face's config.json nor geniml's {options.config_name}.{hint}"
    )
