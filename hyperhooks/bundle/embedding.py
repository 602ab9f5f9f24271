"""Finds a Hugging Face model's token embedding, and checks it against the config and the tokenizer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from hyperhooks.bundle import codes
from hyperhooks.bundle.result import Unchecked, some
from hyperhooks.bundle.vocabulary import Vocabulary
from hyperhooks.bundle.weights import Shapes
from hyperhooks.findings import Finding

_INPUT = re.compile(
    r"(^|\.)(wte|shared|embed_tokens|embed_in|tokens_embed|(word|tok|token)_embeddings?|(backbone|rwkv)\.embeddings?)"
    r"(\.base_layer|\.modules_to_save)?\.weight$"
)
_OUTPUT = re.compile(r"(^|\.)(lm_head|embed_out)(\.base_layer|\.modules_to_save)?\.weight$")
_WIDTH = re.compile(
    r"(?!.*head_dim)(.*_)?(hidden_size|n_embd|n_embed|d_model|d_embed|dim|embedding_(size|rank))"
)


def _numbers(config: dict[str, Any], pattern: re.Pattern[str]) -> dict[str, int]:
    """The positive integers under matching keys, also in the configs of the model's parts."""
    found, queue = {}, [("", config)]
    for prefix, section in queue:
        for key, value in section.items():
            if isinstance(value, dict):
                queue.append((f"{prefix}{key}."[-200:], value))
            elif type(value) is int and 0 < value < 2**63 and pattern.fullmatch(key):
                found[prefix + key] = value
    return found


class Embedding:
    def __init__(self, shapes: Shapes, config: dict[str, Any]) -> None:
        self.config = config
        self.sizes = _numbers(config, re.compile(r".*vocab_size.*(?<!type_vocab_size)"))
        keys = ("text_config.vocab_size", "decoder.vocab_size", "vocab_size")
        self.size_key = next((key for key in keys if key in self.sizes), None)
        # A shape of (n, 1) is a quantized tensor, packed flat.
        matrices: Shapes = {name: shape for name, shape in shapes.items() if len(shape) == 2 and shape[1] > 1}
        self.inputs = {name: shape for name, shape in matrices.items() if _INPUT.search(name)}
        self.outputs = {name: shape for name, shape in matrices.items() if _OUTPUT.search(name)}
        self.tables = self.inputs or self.outputs

    @property
    def rows(self) -> int | None:
        """How many ids the model takes: by its weights, or else by its config."""
        return max((shape[0] for shape in self.tables.values()), default=self.sizes.get(self.size_key or ""))

    def check_config(self) -> Iterator[Finding]:
        if not self.tables or not self.size_key:
            raise Unchecked(
                "no token embedding was read" if self.size_key else "the config has no vocab_size"
            )
        if findings := list(self._check_rows(self.size_key)):
            yield findings[0]
        elif self.inputs and not self.config.keys() & {"quantization_config", "quantization"}:
            yield from self._check_width()

    def _check_rows(self, key: str) -> Iterator[Finding]:
        # A model of several parts may embed image or audio tokens that its head never predicts.
        has_parts = any(isinstance(value, dict) and "model_type" in value for value in self.config.values())
        embeds_more = has_parts and self.outputs and (self.rows or 0) > self.sizes[key]
        for tables in [self.outputs] if embeds_more else [self.inputs, self.outputs]:
            # Of several tables, some may hold other things than text.
            if tables and not any(shape[0] in self.sizes.values() for shape in tables.values()):
                yield self._mismatch(tables, 0, key, self.sizes[key])

    def _check_width(self) -> Iterator[Finding]:
        widths = _numbers(self.config, _WIDTH)
        main = [
            key for key in widths if key.rpartition(".")[2] in ("hidden_size", "n_embd", "d_model", "dim")
        ]
        if main and not any(shape[1] in widths.values() for shape in self.inputs.values()):
            yield self._mismatch(self.inputs, 1, main[0], widths[main[0]])

    def _mismatch(self, tables: Shapes, axis: int, key: str, value: int) -> Finding:
        name, shape = max(tables.items(), key=lambda item: item[1])
        return codes.SHAPE_MISMATCH.finding(
            f"{name} has {shape[axis]} {('rows', 'columns')[axis]}, but the config's {key} is {value}.",
            owner_fqn=name,
            facts={"tensor": name, "shape": shape, key: value},
            remediation="use the config that was saved with these weights.",
            related_config=(key,),
        )

    def check_tokenizer(self, vocabulary: Vocabulary) -> Iterator[Finding]:
        if (rows := self.rows) is None:
            raise Unchecked("the size of the vocabulary is unknown")
        size = vocabulary.size
        limit = f"the embedding has {rows} rows" if self.tables else f"the config's vocab_size is {rows}"
        details = {"owner_fqn": vocabulary.source, "facts": {"tokenizer_size": size, "embedding_rows": rows}}
        beyond = [token for token, number in vocabulary.ids.items() if number >= rows]
        if beyond := [token for token in beyond if not self._never_embedded(token, vocabulary)]:
            yield codes.TOKENIZER_TOO_LARGE.finding(
                f"The tokenizer has {size} tokens, but {limit}. Without a row: {some(map(repr, beyond))}.",
                remediation="call resize_token_embeddings(len(tokenizer)), or use the model's own tokenizer.",
                **details,
            )
        elif not vocabulary.exact:
            raise Unchecked(f"{vocabulary.source} fits, but only tokenizer.json would tell the final ids")
        elif not _is_padding(size, rows):
            yield codes.TOKENIZER_TOO_SMALL.finding(
                f"The tokenizer has only {size} tokens, but {limit}. That is more than padding.",
                remediation="use the tokenizer that was saved with the model.",
                **details,
            )

    def _never_embedded(self, token: str, vocabulary: Vocabulary) -> bool:
        if token == "<image_soft_token>":  # Gemma 3's text models share their vision models' tokenizer
            return True
        if token == "<mask>" and self.config.get("is_encoder_decoder"):  # BART's summarizers dropped its row
            return True
        # A CTC model has a head alone, and its tokenizer adds these two whether it predicts them or not.
        return (
            token in ("<s>", "</s>") and token in vocabulary.added and bool(self.outputs) and not self.inputs
        )


def _is_padding(size: int, rows: int) -> bool:
    return rows - size <= (max(1024, rows // 10) if rows % 8 == 0 else 128)
