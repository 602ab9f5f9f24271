"""A Hugging Face tokenizer's tokens and ids, read from its files without building it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hyperhooks.bundle import codes
from hyperhooks.bundle.file import BadFile, File
from hyperhooks.bundle.result import some
from hyperhooks.findings import Finding

ROLES = ("bos", "eos", "pad", "unk", "sep", "cls", "mask")
_SENTENCEPIECE = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model", "spm.model")

Ids = dict[str, int]


@dataclass
class Vocabulary:
    files: dict[str, Ids]
    """What each file says. The first is the one that the tokenizer is built from."""
    exact: bool
    """False where the tokenizer's class may shift a SentencePiece model's ids, and add tokens."""
    added: set[str] = field(default_factory=set)
    roles: dict[str, dict[str, str | None]] = field(default_factory=dict)
    """For each role, such as "pad", the token that each file names."""
    ids: Ids = field(default_factory=dict)

    @property
    def source(self) -> str:
        return next(iter(self.files))

    @property
    def size(self) -> int:
        return max(self.ids.values(), default=-1) + 1

    def check_files_agree(self) -> Iterator[Finding]:
        tokens = {number: token for token, number in self.ids.items()}
        for label, ids in self.files.items():
            if moved := [
                token for token, number in ids.items() if self.ids[token] != number or tokens[number] != token
            ]:
                token, number = moved[0], ids[moved[0]]
                other = (
                    f"gives it {self.ids[token]}"
                    if self.ids[token] != number
                    else f"gives that id to {tokens[number]!r:.60}"
                )
                yield codes.TOKENIZER_MISMATCH.finding(
                    f"{label} gives {token!r:.60} the id {number}, but another file {other}.",
                    owner_fqn=label,
                    facts={"tokens": moved[:20], "differing": len(moved)},
                    remediation="save the tokenizer again, into an empty folder.",
                )
                return


def differences(ours: Ids, theirs: Ids) -> str:
    """The tokens that two vocabularies number differently, or that only one has."""
    tokens = [token for token in ours | theirs if ours.get(token) != theirs.get(token)]
    examples = (
        f"{token!r:.40} ({ours.get(token, 'absent')} and {theirs.get(token, 'absent')})"
        for token in tokens[:5]
    )
    return some(examples, len(tokens))


def read_vocabulary(folder: File) -> Vocabulary | None:
    """None for a folder with no vocabulary in a form that is read here."""
    try:
        return _read(folder)
    except BadFile:
        raise
    except (LookupError, TypeError, AttributeError) as error:
        raise BadFile(
            codes.UNREADABLE, folder / "tokenizer*.json", f"is not a tokenizer's file: {error}."
        ) from None


def _read(folder: File) -> Vocabulary | None:
    files: dict[str, Ids] = {}
    added: set[str] = set()
    if (file := folder / "tokenizer.json").exists():
        data = file.json()
        extra = {entry["content"]: entry["id"] for entry in data.get("added_tokens") or []}
        vocab = data["model"]["vocab"]
        pieces = (
            vocab if isinstance(vocab, dict) else {entry[0]: number for number, entry in enumerate(vocab)}
        )
        files[file.label] = _checked(file, pieces | extra)
        added.update(extra)
    if (file := folder / "vocab.json").exists():
        data = file.json()
        if not any(isinstance(value, dict) for value in data.values()):  # not one for each language
            files[file.label] = _checked(file, data)
    elif (file := folder / "vocab.txt").exists() and not (folder / "bpe.codes").exists():
        files[file.label] = {
            token: number for number, token in enumerate(file.text().rstrip("\n").split("\n"))
        }
    exact = bool(files)
    for file in [] if exact else [folder / name for name in _SENTENCEPIECE]:
        if file.exists() and (pieces := _sentencepiece(file)):
            files[file.label] = pieces
    if not files:
        return None
    vocabulary = Vocabulary(files, exact, added)
    _add_settings(vocabulary, folder)
    return vocabulary


def _checked(file: File, ids: dict[Any, Any]) -> Ids:
    if not ids or not all(
        type(token) is str and type(n) is int and 0 <= n < 2**63 for token, n in ids.items()
    ):
        raise BadFile(codes.UNREADABLE, file, "does not map tokens to ids.")
    return ids


def _content(token: Any) -> str | None:
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def _add_settings(vocabulary: Vocabulary, folder: File) -> None:
    """Add the tokens and roles from the files beside the vocabulary."""
    for name in ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"):
        if not (file := folder / name).exists():
            continue
        data = file.json()
        decoder = data.get("added_tokens_decoder") or {}
        listed = {_content(entry): int(key) if key.isdecimal() else key for key, entry in decoder.items()}
        if extra := data if name == "added_tokens.json" else listed:
            vocabulary.files[file.label] = _checked(file, extra)
            vocabulary.added.update(vocabulary.files[file.label])
        for role in ROLES:
            if f"{role}_token" in data:
                vocabulary.roles.setdefault(role, {})[file.label] = _content(data[f"{role}_token"])
    for ids in reversed(vocabulary.files.values()):
        vocabulary.ids.update(ids)
    # transformers gives a special token that is not in the vocabulary the next free id.
    for token in [token for named in vocabulary.roles.values() for token in named.values()]:
        if token and vocabulary.exact and token not in vocabulary.ids:
            vocabulary.ids[token] = vocabulary.size
            vocabulary.added.add(token)


def _sentencepiece(file: File) -> Ids:
    """The pieces, which are the first field of the model's protobuf. Empty for another format."""
    file.check_limit(file.size())
    with file.open() as stream:
        data = stream.read()
    ids: Ids = {}
    position = 0
    while data[position : position + 1] == b"\n":
        length, start = _varint(data, position + 1)
        size, text = _varint(data, start + 1)
        position = start + length
        if position >= len(data) or data[start : start + 1] != b"\n" or text + size > position:
            raise BadFile(codes.UNREADABLE, file, "is a truncated or damaged SentencePiece model.")
        ids[data[text : text + size].decode(errors="replace")] = len(ids)
    return ids


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, position + count + 1
    return 0, len(data)
