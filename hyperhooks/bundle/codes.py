"""What a bundle check can find. Codes with underscores are those of geniml's check script."""

from hyperhooks.findings import Code, Severity


def _error(slug: str, why_unsafe: str) -> Code:
    return Code(slug, Severity.ERROR, why_unsafe)


_NO_LOAD = "the model does not load."
_NO_ROW = "the first such id stops the run, on a GPU with a device-side assert that names no cause."
_SHIFT = "a tokenizer refuses or miscounts such lines, and every later region gets another id."

MISSING_FILE = _error("missing-file", "the model does not load, or loads with random weights.")
UNREADABLE = _error("unreadable-file", _NO_LOAD)
TRUNCATED = _error("truncated-weights", _NO_LOAD)
LFS_POINTER = _error("git-lfs-pointer", "the repository was cloned without its large files.")
UNSAFE_PICKLE = _error("unsafe-pickle", "loading it without weights_only=True runs whatever it names.")
SHAPE_MISMATCH = _error("checkpoint-shape-mismatch", "the config and the weights are of different models.")
INDEX_MISMATCH = _error("shard-index-mismatch", "the shards and their index come from different saves.")
ADAPTER_MISMATCH = _error("adapter-mismatch", "the adapter does not load, or changes nothing.")

TOKENIZER_TOO_LARGE = _error("tokenizer-exceeds-embedding", _NO_ROW)
TOKENIZER_TOO_SMALL = Code(
    "tokenizer-smaller-than-embedding", Severity.WARNING, "another model's tokenizer feeds this one nonsense."
)
TOKENIZER_MISMATCH = _error("tokenizer-id-mismatch", "the same text reaches the model as other ids.")
SPECIAL_OUT_OF_RANGE = _error("special-token-out-of-range", _NO_ROW)
SPECIAL_MISMATCH = _error("special-token-mismatch", "generation does not stop, or the wrong token is masked.")

CORPUS_MAGIC = _error("token_corpus:invalid_parquet_magic", "the corpus cannot be read.")
CORPUS_COLUMN = _error("token-column-missing", "the corpus may not be tokenized yet.")
CORPUS_RANGE = _error("token-id-out-of-range", _NO_ROW)

FEW_COLUMNS = _error("universe:fewer_than_three_columns", _SHIFT)
NON_INTEGER = _error("universe:non_integer_coordinate", _SHIFT)
INVALID_INTERVAL = _error("universe:invalid_interval", "such a line takes a token id, but matches nothing.")
DUPLICATES = _error(
    "universe:duplicate_intervals", "gtars counts each region once, so ids do not follow lines."
)
NO_RECORDS = _error("universe:no_valid_records", "every input becomes the unknown token.")
UNIVERSE_MISMATCH = _error("bundle_universe_checksum_mismatch", "the universe gives each token its id.")
UNKNOWN_CHROMOSOME = _error(
    "unknown-chromosome", "the universe is of another assembly, or spells names otherwise."
)
PAST_CHROMOSOME = _error("region-past-chromosome-end", "the universe is of another assembly.")
NOT_FOR_GTARS = Code("universe-not-read-by-gtars", Severity.INFO)

INVALID_VOCAB_SIZE = _error("config:invalid_vocab_size", _NO_LOAD)
INVALID_EMBEDDING_DIM = _error("config:invalid_embedding_dim", _NO_LOAD)
INVALID_POOLING = _error("config:invalid_pooling_method", "geniml cannot pool a set of regions.")
VOCAB_MISMATCH = _error(
    "model_tokenizer_vocab_size_mismatch", "ids miss the embedding, or hit the wrong rows."
)
EMPTY_CHECKPOINT = _error("checkpoint:empty", _NO_LOAD)
DEPRECATED_KEY = Code("deprecated_config_key:embedding_size", Severity.WARNING, "geniml is going to drop it.")
NO_PROVENANCE = Code("assembly_provenance_not_embedded_in_standard_config", Severity.INFO)
