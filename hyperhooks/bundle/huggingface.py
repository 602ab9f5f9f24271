"""Checks a Hugging Face directory: a whole model, or an adapter."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from hyperhooks.bundle import adapter, codes
from hyperhooks.bundle.corpus import check_corpus
from hyperhooks.bundle.embedding import Embedding
from hyperhooks.bundle.file import BadFile, File
from hyperhooks.bundle.options import Options
from hyperhooks.bundle.result import BundleReport, Unchecked
from hyperhooks.bundle.shards import Weights
from hyperhooks.bundle.special_tokens import check_special_tokens
from hyperhooks.bundle.vocabulary import Vocabulary, differences, read_vocabulary
from hyperhooks.bundle.weights import Shapes
from hyperhooks.files import InputError
from hyperhooks.findings import Finding

_BEYOND_REACH = ("load the model once: the values of its weights, and how text is split, are not examined",)
_NO_TOKENIZER = "the directory has no vocabulary that could be read"


def check_hugging_face(options: Options) -> BundleReport:
    options.refuse("Hugging Face", "chrom_sizes")
    if options.token_corpus:
        options.file("token_corpus").size()  # a wrong path is bad input, and no fault of the bundle
    bundle = _Bundle(options)
    report = BundleReport("huggingface", paths=options.paths(), beyond_reach=_BEYOND_REACH)
    report.check("config", bundle.read_configs())
    report.check("weights", bundle.weights.check())
    report.check("tokenizer-files", bundle.read_tokenizer())
    if bundle.is_adapter:
        embedding = bundle.check_adapter(report)
    else:
        options.refuse("whole model's", "base_model")
        embedding = Embedding(bundle.weights.shapes, bundle.configs.get("config.json", {}))
        report.check("embedding-shape", embedding.check_config())
    report.check("tokenizer-size", bundle.check_size(embedding))
    report.check(
        "special-tokens", check_special_tokens(bundle.token_configs(), bundle.vocabulary, embedding.rows)
    )
    report.check("other-tokenizer", bundle.check_other_tokenizer())
    report.check("token-corpus", check_corpus(options, embedding.rows))
    return report


class _Bundle:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.folder = options.folder("model_dir")
        self.is_adapter = (self.folder / "adapter_config.json").exists() or any(
            self.folder.path.glob("adapter_model.*")
        )
        self.weights = Weights(self.folder, self.is_adapter)
        self.configs: dict[str, dict[str, Any]] = {}
        self.vocabulary: Vocabulary | None = None

    def read_configs(self) -> Iterator[Finding]:
        required = "adapter_config.json" if self.is_adapter else "config.json"
        for name in ("adapter_config.json", "config.json", "generation_config.json"):
            try:
                if name == required or (self.folder / name).exists():
                    self.configs[name] = (self.folder / name).json()
            except BadFile as error:
                yield error.finding

    def token_configs(self) -> dict[str, dict[str, Any]]:
        """The configs that state special-token ids. A model that reads images has them with its decoder."""
        configs: dict[str, dict[str, Any]] = {
            name: self.configs[name]
            for name in ("config.json", "generation_config.json")
            if name in self.configs
        }
        model = configs.get("config.json", {})
        decoder = model.get("decoder") or (model.get("text_config") if len(configs) == 2 else None)
        if isinstance(decoder, dict):
            configs["config.json"] = decoder | {
                key: value for key, value in model.items() if value is not None
            }
        return configs

    def read_tokenizer(self) -> Iterator[Finding]:
        self.vocabulary = read_vocabulary(self.folder)
        if self.vocabulary is None:
            raise Unchecked(_NO_TOKENIZER)
        if not self.vocabulary.exact:
            raise Unchecked(
                f"{self.vocabulary.source} opens, but only tokenizer.json would tell the final ids"
            )
        yield from self.vocabulary.check_files_agree()

    def check_size(self, embedding: Embedding) -> Iterator[Finding]:
        if self.vocabulary is None:
            raise Unchecked(_NO_TOKENIZER)
        yield from embedding.check_tokenizer(self.vocabulary)

    def check_adapter(self, report: BundleReport) -> Embedding:
        """Add the adapter's checks, and return its embedding: its own, or else its base model's."""
        config, shapes = self.configs.get("adapter_config.json", {}), self.weights.shapes
        base_shapes, base_config = self._base(config)
        comparable = {} if "quantization_config" in base_config else base_shapes
        report.check("adapter", adapter.check_adapter(config, shapes))
        report.check("base-model", adapter.check_against_base(config, shapes, comparable))
        own = Embedding(shapes, base_config)
        return own if own.inputs else Embedding(base_shapes, base_config)

    def _base(self, config: dict[str, Any]) -> tuple[Shapes, dict[str, Any]]:
        if self.options.base_model:
            folder = self.options.folder("base_model")
        elif "config.json" in self.configs:
            folder = self.folder
        elif path := adapter.find_base(config):
            folder = File(path, "the base model", self.options.max_bytes)
        else:
            return {}, {}
        shapes: Shapes = {}
        base_config = {}
        with suppress(BadFile, Unchecked):  # its faults are not this bundle's; the check will be skipped
            base_config, weights = (folder / "config.json").json(), Weights(folder)
            list(weights.check())
            shapes = weights.shapes
        return shapes, base_config

    def check_other_tokenizer(self) -> Iterator[Finding]:
        if not self.options.tokenizer:
            raise Unchecked("give --tokenizer, if the data was tokenized with another one")
        folder = self.options.folder("tokenizer")
        ours, theirs = self.vocabulary, read_vocabulary(folder)
        if theirs is None:
            raise InputError(
                f"{folder.label} has no tokenizer.json, vocab.json, vocab.txt or SentencePiece model."
            )
        if ours is None:
            raise Unchecked(_NO_TOKENIZER)
        pair = [ours.ids, theirs.ids]
        if ours.exact != theirs.exact:  # the added tokens are known on one side alone
            added = ours.added | theirs.added
            pair = [{token: n for token, n in ids.items() if token not in added} for ids in pair]
        if different := differences(*pair):
            yield codes.TOKENIZER_MISMATCH.finding(
                f"The bundle's tokenizer and {folder.label} give other ids to {different}.",
                owner_fqn=folder.label,
                facts={"tokenizer_size": ours.size, "other_size": theirs.size},
                remediation="tokenize with the bundle's own tokenizer.",
            )
