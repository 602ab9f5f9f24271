"""What to check, and how paths may be shown."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, StringConstraints

from hyperhooks.bundle.file import File
from hyperhooks.files import InputError

# The numbers of the first four are those of geniml's check script.
_ROLES = (
    "model_dir",
    "universe",
    "bundle_universe",
    "token_corpus",
    "chrom_sizes",
    "tokenizer",
    "base_model",
)


def _plain_name(name: str) -> str:
    if name in ("", ".", "..") or any(character in name for character in "/\\\0"):
        raise ValueError("must be a plain file name, with no folder.")
    return name


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be blank.")
    return text


PlainName = Annotated[str, AfterValidator(_plain_name)]
Assembly = Annotated[str, StringConstraints(max_length=200), AfterValidator(_not_blank)]


class Options(BaseModel, extra="forbid", protected_namespaces=()):
    model_dir: Path
    token_corpus: Path | None = None
    max_bytes: int = Field(2 * 2**30, ge=1)
    path_mode: Literal["redacted", "basename", "full"] = "full"

    tokenizer: Path | None = None
    base_model: Path | None = None

    universe: Path | None = None
    chrom_sizes: Path | None = None
    assembly: Assembly | None = None
    config_name: PlainName = "config.yaml"
    checkpoint_name: PlainName = "checkpoint.pt"
    bundle_universe_name: PlainName = "universe.bed"
    geniml_version: str = "0.8.4"
    gtars_version: str = "0.10.0"
    special_token_count: int = Field(7, ge=0, le=100)
    max_universe_records: int = Field(5_000_000, ge=1)

    def shown(self, role: str, path: Path) -> str:
        if self.path_mode == "redacted":
            return f"file_{_ROLES.index(role) + 1:04}"
        return (
            os.path.basename(os.path.abspath(path)) if self.path_mode == "basename" else os.path.abspath(path)
        )

    def paths(self) -> dict[str, str]:
        return {role: self.shown(role, path) for role in _ROLES if (path := getattr(self, role, None))}

    def file(self, role: str) -> File:
        path = getattr(self, role)
        label = _flag(role) if self.path_mode == "redacted" else self.shown(role, path)
        return File(path, label, self.max_bytes, names_alone=role == "model_dir")

    def folder(self, role: str) -> File:
        folder = self.file(role)
        if not folder.path.is_dir():
            raise InputError(f"{folder.label}: no such directory.")
        return folder

    def refuse(self, kind: str, *roles: str) -> None:
        """A flag that would go unheeded must not look like a check that passed."""
        for role in roles:
            if getattr(self, role):
                raise InputError(f"{_flag(role)} does not apply to a {kind} directory.")


def _flag(role: str) -> str:
    return "--" + role.replace("_", "-")
