"""Finds the token ids among a pass's inputs, and the special ids that the run declares."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyperhooks.events import Root
from hyperhooks.events.source import frames, is_library
from hyperhooks.hooks.audit.data.evidence.record import Pass, Tokens
from hyperhooks.objects import attributes

MODALITIES = ("image", "video", "audio")
_NOT_TOKENS = re.compile("label|target|mask|type|segment|pos(ition|_|$)|^y$")
_DECLARATION = re.compile(
    r"(?:src_|tgt_|trg_)?(pad|padding|bos|sos|cls|eos|eot|image|img|video|audio)(?:_?token|_tok)?(?:_?(?:id|idx|index))?"
)
_ROLES = {"padding": "pad", "sos": "bos", "cls": "bos", "eot": "eos", "img": "image"}
_TOKENIZER_ATTRIBUTES = ("pad_token_id", "bos_token_id", "cls_token_id", "eos_token_id")


def is_positional(ids: np.ndarray) -> bool:
    """Whether the ids count upwards from the start of each row or document."""
    steps = np.diff(ids, axis=1)
    counting = (steps == 1) | (steps == 0) | (ids[:, 1:] <= 2)
    return bool((ids[:, 0] <= 2).all() and (ids >= 0).all() and counting.all())


def comes_in_runs(ids: np.ndarray, token: int) -> bool:
    """Whether the token stands in blocks, as placeholders do and words do not."""
    found = ids == token
    pairs = found[:, 1:] & found[:, :-1]
    return bool(pairs.sum() >= 2 and pairs.sum() >= 0.45 * found.sum())


def _is_text(name: str, ids: np.ndarray) -> bool:
    if name.endswith("input_ids"):
        return True
    return len(np.unique(ids)) > 2 and not is_positional(ids) and not is_positional(ids.T)


def token_inputs(seen: Pass) -> list[Tokens]:
    """The ids that were looked up; where that was not seen, those that the model was given."""
    if "tokens" not in seen.derived:
        looked_up = [tokens for tokens in seen.lookups if _is_text(tokens.name, tokens.ids)]
        seen.derived["tokens"] = looked_up or _given_tokens(seen)
    return seen.derived["tokens"]


def _given_tokens(seen: Pass) -> list[Tokens]:
    for call in seen.calls:
        found = [
            Tokens(name, ids, True, call.root)
            for name, ids in call.grids.items()
            if not _NOT_TOKENS.search(name) and _is_text(name, ids)
        ]
        if found:
            return [tokens for tokens in found if tokens.name.endswith("input_ids")] or found[:1]
    return []


def config_of(root: Root | None) -> Any:
    """The transformers config of the model, or of the outermost part that has one."""
    for _, module in root.named_modules() if root else ():
        config = vars(module).get("config")
        if hasattr(type(config), "model_type"):
            return config
    return None


@dataclass
class SpecialIds:
    """Declared ids by role. The data need not follow a config's defaults, so they are only candidates."""

    by_role: dict[str, list[int]] = field(default_factory=dict)

    def __getitem__(self, role: str) -> list[int]:
        return self.by_role.get(role, [])

    def read(self, names: dict[Any, Any], bare: bool = False) -> None:
        """With `bare`, a constant such as `EOS` counts too."""
        for name, value in list(dict.items(names)):
            if type(value) not in (int, list) or not (match := _DECLARATION.fullmatch(str(name).lower())):
                continue
            if match[1] == name.lower() and not (bare and name.isupper() and name != "PADDING"):
                continue
            known = self.by_role.setdefault(_ROLES.get(match[1], match[1]), [])
            values = value[:8] if isinstance(value, list) else [value]
            known += [item for item in values if type(item) is int and item >= 0 and item not in known]


def declared_ids(roots: Iterable[Root], processors: Iterable[Any]) -> SpecialIds:
    special = SpecialIds()
    for processor in processors:
        tokenizer = attributes(processor).get("tokenizer", processor)
        if hasattr(type(tokenizer), "special_tokens_map"):
            special.read({name: getattr(tokenizer, name, None) for name in _TOKENIZER_ATTRIBUTES})
    for root in roots:
        for holder in _holders(root):
            special.read(attributes(holder))
    for frame in frames():
        if not is_library(frame.f_code.co_filename):
            special.read(frame.f_globals, bare=True)
    return special


def _holders(root: Root) -> Iterator[Any]:
    config = config_of(root)
    yield from (config, getattr(config, "text_config", None), root.module)
    if config is None:
        yield vars(root.module).get("config") if root.module is not None else None
        yield from (module for _, module in root.named_modules() if "padding_idx" in vars(module))
