"""Checks a geniml directory: a config, a checkpoint and the universe of regions that are its tokens."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hyperhooks.bundle import codes
from hyperhooks.bundle.corpus import check_corpus
from hyperhooks.bundle.file import FETCH_AGAIN
from hyperhooks.bundle.options import Options
from hyperhooks.bundle.result import NOTHING_LOADED, BundleReport, Unchecked
from hyperhooks.bundle.universe import Universe
from hyperhooks.bundle.weights import read_shapes
from hyperhooks.findings import Code, Finding

_BEYOND_REACH = (
    "confirm with the model's author which assembly it was trained on",
    "build the tokenizer with the stated gtars version, and compare its special tokens and their ids",
)


def check_geniml(options: Options) -> BundleReport:
    options.refuse("geniml", "tokenizer", "base_model")
    bundle = _Bundle(options)
    report = BundleReport(
        "geniml", _contract(options), bundle.paths(), bundle.artifacts, beyond_reach=_BEYOND_REACH
    )
    report.check("universe-records", bundle.universe.check_records())
    report.check("universe-checksum", bundle.check_checksum())
    report.check("chromosome-sizes", bundle.check_chromosomes())
    report.check("config", bundle.check_config())
    report.check("vocabulary-size", bundle.check_vocabulary())
    report.check("checkpoint", bundle.check_checkpoint())
    report.check("token-corpus", check_corpus(options, bundle.rows))
    declared = (
        f"'{options.assembly}' is taken on trust" if options.assembly else "none was given with --assembly"
    )
    report.findings.append(
        codes.NO_PROVENANCE.finding(f"A geniml config does not record its assembly; {declared}.")
    )
    return report


def _contract(options: Options) -> dict[str, Any]:
    return {
        "assembly": options.assembly,
        "coordinate_system": "0-based-half-open",
        "geniml_version": options.geniml_version,
        "gtars_version": options.gtars_version,
        **NOTHING_LOADED,
    }


def _positive(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < 2**63 else None


class _Bundle:
    def __init__(self, options: Options) -> None:
        folder = options.folder("model_dir")
        self.options = options
        self.config_file = folder / options.config_name
        self.checkpoint = folder / options.checkpoint_name
        self.bundled = folder / options.bundle_universe_name
        self.expected = options.file("universe") if options.universe else self.bundled
        self.artifacts = self._fingerprints()
        self.config = self.config_file.document()
        self.universe = Universe(self.expected, options.max_universe_records)

        self.width_key = "embedding_dim"
        if self.config.get("embedding_dim") is None and self.config.get("embedding_size") is not None:
            self.width_key = "embedding_size"
        self.vocab_size = _positive(self.config.get("vocab_size"))
        self.width = _positive(self.config.get(self.width_key))
        self.rows = self.vocab_size  # until the checkpoint says otherwise
        self._describe()

    def _fingerprints(self) -> dict[str, Any]:
        options = self.options
        files = {
            "config": self.config_file,
            "checkpoint": self.checkpoint,
            "bundle_universe": self.bundled,
            "expected_universe": self.expected,
            "token_corpus": options.file("token_corpus") if options.token_corpus else None,
            "chrom_sizes": options.file("chrom_sizes") if options.chrom_sizes else None,
        }
        distinct = {file.path: file for file in files.values() if file}
        prints = {path: file.fingerprint() for path, file in distinct.items()}
        return {role: file and dict(prints[file.path]) for role, file in files.items()}

    def _describe(self) -> None:
        config, universe = self.config, self.universe
        metadata = {
            "vocab_size": config.get("vocab_size"),
            "embedding_dim": config.get(self.width_key),
            "pooling_method": config.get("pooling_method"),
        }
        self.artifacts["config"] |= {"name": self.config_file.label, "metadata": metadata}
        self.artifacts["checkpoint"] |= {"name": self.checkpoint.label, "deserialized": False}
        self.artifacts["expected_universe"] |= {
            "records": universe.records,
            "duplicate_intervals": universe.duplicates.count,
        }

    def paths(self) -> dict[str, str]:
        paths = self.options.paths()
        bundled = self.options.shown("bundle_universe", self.bundled.path)
        expected = paths.pop("universe", bundled)
        return {**paths, "expected_universe": expected, "bundle_universe": bundled}

    def check_checksum(self) -> Iterator[Finding]:
        if not self.options.universe:
            raise Unchecked("give --universe, the BED file that you tokenize with")
        if self.artifacts["expected_universe"]["sha256"] != self.artifacts["bundle_universe"]["sha256"]:
            yield self.universe.mismatch(self.bundled)

    def check_chromosomes(self) -> Iterator[Finding]:
        if not self.options.chrom_sizes:
            raise Unchecked("give --chrom-sizes")
        yield from self.universe.check_chromosomes(self.options.file("chrom_sizes"))

    def _bad_key(self, code: Code, key: str, wanted: str) -> Finding:
        message = f"{key} is {self.config[key]!r:.60}." if key in self.config else f"{key} is missing."
        for typed in self.config:
            if typed != key and str(typed).lower() == key:
                message += f" geniml does not read '{typed}', which is in another letter case."
        fix = f"set {key} to {wanted}."
        return code.finding(message, owner_fqn=self.config_file.label, remediation=fix, related_config=(key,))

    def check_config(self) -> Iterator[Finding]:
        if self.vocab_size is None:
            yield self._bad_key(codes.INVALID_VOCAB_SIZE, "vocab_size", "the number of tokens, an integer")
        if self.width is None:
            yield self._bad_key(
                codes.INVALID_EMBEDDING_DIM, self.width_key, "the embedding's width, an integer"
            )
        if self.config.get("pooling_method") not in (None, "mean", "max"):
            yield self._bad_key(codes.INVALID_POOLING, "pooling_method", "mean or max")
        if self.width_key == "embedding_size":
            message, fix = "embedding_size stands in for embedding_dim.", "rename it to embedding_dim."
            yield codes.DEPRECATED_KEY.finding(message, owner_fqn=self.config_file.label, remediation=fix)

    def check_vocabulary(self) -> Iterator[Finding]:
        special, valid = self.options.special_token_count, self.universe.distinct
        invalid = self.universe.regions.invalid_tokens
        tokens = valid + invalid + special
        if self.vocab_size in (tokens, valid + special):  # invalid lines have findings of their own
            return
        parts = f"{valid:,} distinct regions" + (f", {invalid:,} invalid lines" if invalid else "")
        stated = f"{self.vocab_size:,}" if self.vocab_size else "not valid"
        message = f"vocab_size is {stated}, but gtars makes {tokens:,} tokens of the universe: "
        message += f"{parts} and {special} special tokens."
        fix = "use the universe that the model was trained with."
        if self.vocab_size and 0 <= self.vocab_size - valid < special:
            message += f"\nThe model has rows for only {self.vocab_size - valid} special tokens. "
            message += "It may have been saved by an older geniml, which had fewer."
            fix = "use the geniml version that saved it, or add the missing rows and export it again."
        facts = {
            "vocab_size": self.vocab_size,
            "expected_vocab_size": tokens,
            "regions": valid,
            "special_tokens": special,
        }
        yield codes.VOCAB_MISMATCH.finding(
            message, owner_fqn=self.config_file.label, facts=facts, remediation=fix
        )

    def check_checkpoint(self) -> Iterator[Finding]:
        owner = self.checkpoint.label
        shapes = read_shapes(self.checkpoint) if self.checkpoint.size() else None
        if not shapes:
            message = f"{owner} is empty." if shapes is None else f"{owner} holds no tensor."
            yield codes.EMPTY_CHECKPOINT.finding(message, owner_fqn=owner, remediation=FETCH_AGAIN)
            return
        name = _embedding(shapes)
        if len(shape := shapes[name]) == 2:
            self.rows = shape[0]
        if not (self.vocab_size and self.width):
            raise Unchecked("the config gives no shape to compare it with")
        if shape != (self.vocab_size, self.width):
            found = " × ".join(map(str, shape))
            yield codes.SHAPE_MISMATCH.finding(
                f"{name} is {found}, but the config says {self.vocab_size} × {self.width}.",
                owner_fqn=owner,
                facts={"tensor": name, "shape": shape, "expected": (self.vocab_size, self.width)},
                remediation="use the config that was exported with this checkpoint.",
                related_config=("vocab_size", self.width_key),
            )


def _embedding(shapes: dict[str, tuple[int, ...]]) -> str:
    """Region2Vec's embedding, or else the tallest matrix."""
    return max(
        shapes, key=lambda name: (name.endswith("projection.weight"), len(shapes[name]) == 2, shapes[name])
    )
