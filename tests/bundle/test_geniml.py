import gzip
import hashlib
import json
import os

import pytest
import torch
from support import SHARED, cli, cli_json, needs_shared

from hyperhooks import InputError
from hyperhooks.bundle import check_bundle

UNIVERSE = "chr1\t0\t10\nchr1\t20\t30\nchr2\t5\t50\n"
PROVENANCE = {"assembly_provenance_not_embedded_in_standard_config": 1}


def export(folder, vocab_size):
    (folder / "config.yaml").write_text(f"vocab_size: {vocab_size}\nembedding_dim: 4\n")
    torch.save({"projection.weight": torch.zeros(vocab_size, 4)}, folder / "checkpoint.pt")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "private_model").mkdir()
    (folder / "universe.bed").write_text(UNIVERSE)
    export(folder, 10)
    return folder


def only(report):
    (finding,) = [finding for finding in report.findings if finding.is_alarm]
    return finding


def test_a_sound_bundle_passes_with_the_script_s_json(folder):
    status, result = cli_json("bundle", "--model-dir", folder, "--assembly", "hg38")
    assert (status, result["ok"], result["errors"], result["warnings"]) == (0, True, {}, PROVENANCE)
    assert [finding["severity"] for finding in result["findings"]] == ["info"]
    assert result["contract"]["assembly"] == "hg38"
    assert result["artifacts"]["expected_universe"]["sha256"] == hashlib.sha256(UNIVERSE.encode()).hexdigest()
    assert any("--chrom-sizes" in entry for entry in result["next_checks"])
    assert "private" not in json.dumps(result)


def test_a_failing_bundle_is_bad_input_and_torch_stays_unloaded(folder):
    (folder / "checkpoint.pt").write_bytes(b"")
    done = cli("bundle", "--model-dir", folder, PYTHONPROFILEIMPORTTIME=1)
    assert done.returncode == 2
    assert "[checkpoint:empty]" in done.stdout
    assert " torch" not in done.stderr
    status, result = cli_json("bundle", "--model-dir", folder, "--universe", folder / "private.bed")
    assert (status, result["ok"], result["error"], result["checks"]) == (
        2,
        False,
        "--universe is missing.",
        [],
    )


def test_path_modes(folder):
    shown = [
        check_bundle(folder, path_mode=mode).paths["model_dir"] for mode in ("redacted", "basename", "full")
    ]
    assert shown == ["file_0001", "private_model", str(folder)]


@pytest.mark.parametrize(
    ("content", "obstacle"),
    [
        (f"# regions\n{UNIVERSE}", "comment"),
        (UNIVERSE.replace("\n", "\tname\n"), "four columns"),
        (f"\ufeff{UNIVERSE}", "byte-order mark"),
    ],
)
def test_valid_bed_that_gtars_cannot_read_gives_an_info(folder, content, obstacle):
    (folder / "universe.bed").write_text(content, "utf-8")
    report = check_bundle(folder)
    (finding,) = [finding for finding in report.findings if finding.code == "universe-not-read-by-gtars"]
    assert report.ok and obstacle in finding.message


def test_bad_lines_are_counted_and_numbered(folder):
    (folder / "universe.bed").write_text(
        f"track name=x\n{UNIVERSE}chr1 1 2\nchr1\ta\t2\nchr1\t5\t5\n\t1\t2\n{UNIVERSE}"
    )
    found = {each.code: each.facts["lines"] for each in check_bundle(folder).findings if each.is_alarm}
    assert found == {
        "universe:fewer_than_three_columns": [5],
        "universe:non_integer_coordinate": [6],
        "universe:invalid_interval": [7, 8],
        "universe:duplicate_intervals": [9, 10, 11],
    }
    (folder / "universe.bed").write_text("# nothing\n")
    assert "universe:no_valid_records" in check_bundle(folder).errors


@pytest.mark.parametrize(
    ("content", "facts"),
    [
        (UNIVERSE.replace("\n", "\r\n").encode(), {"difference": "line_ends"}),
        (UNIVERSE.strip().encode(), {"difference": "line_ends"}),
        (gzip.compress(UNIVERSE.encode(), mtime=0), {"difference": "encoding"}),
        (f"# note\n{UNIVERSE}".encode(), {"difference": "formatting"}),
        (b"chr1\t0\t10\nchr2\t5\t50\nchr1\t20\t30\n", {"difference": "order", "line": 2}),
        (
            UNIVERSE.replace("50", "51").encode(),
            {"difference": "regions", "line": 3, "missing": 1, "added": 1},
        ),
        (b"", {"difference": "regions", "line": 1, "missing": 3, "added": 0}),
    ],
)
def test_a_checksum_mismatch_says_what_differs(folder, tmp_path, content, facts):
    (tmp_path / "expected.bed").write_text(UNIVERSE)
    (folder / "universe.bed").write_bytes(content)
    finding = only(check_bundle(folder, universe=tmp_path / "expected.bed"))
    assert (finding.code, finding.facts) == ("bundle_universe_checksum_mismatch", facts)


@pytest.mark.parametrize(
    ("config", "errors"),
    [
        ("\ufeffvocab_size: 10\r\nembedding_dim: 4\r\npooling_method: max", []),
        (
            "vocab_size: true\nembedding_dim: 4",
            ["config:invalid_vocab_size", "model_tokenizer_vocab_size_mismatch"],
        ),
        ("vocab_size: 10\nembedding_dim: 0", ["config:invalid_embedding_dim"]),
        ("vocab_size: 10\nembedding_dim: 4\npooling_method: [sum]", ["config:invalid_pooling_method"]),
        ("vocab_size: 10\nembedding_dim: 8", ["checkpoint-shape-mismatch"]),
        (
            "vocab_size: 11\nembedding_dim: 4",
            ["checkpoint-shape-mismatch", "model_tokenizer_vocab_size_mismatch"],
        ),
    ],
)
def test_the_config(folder, config, errors):
    (folder / "config.yaml").write_text(config)
    assert list(check_bundle(folder).errors) == errors


def test_the_old_key_stands_in_with_a_warning(folder):
    (folder / "config.yaml").write_text("vocab_size: 10\nembedding_size: 4")
    report = check_bundle(folder)
    assert report.ok
    assert report.warnings == PROVENANCE | {"deprecated_config_key:embedding_size": 1}


@pytest.mark.parametrize(
    ("sizes", "code", "words"),
    [
        ("chr1\t30\nchr2\t49", "region-past-chromosome-end", "Line 3"),
        ("1 30\n2 50", "unknown-chromosome", "which it calls '1'"),
    ],
)
def test_regions_against_chromosome_sizes(folder, tmp_path, sizes, code, words):
    (tmp_path / "sizes").write_text(sizes)
    finding = only(check_bundle(folder, chrom_sizes=tmp_path / "sizes"))
    assert finding.code == code
    assert words in finding.message


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"assembly": " "}, "assembly"),
        ({"assembly": "x" * 201}, "assembly"),
        ({"config_name": "../config.yaml"}, "plain file name"),
        ({"checkpoint_name": "other.pt"}, "other.pt is missing"),
        ({"special_token_count": 101}, "special_token_count"),
        ({"max_bytes": 100}, "checkpoint.pt is over the limit"),
        ({"max_universe_records": 2}, "2 records"),
        ({"tokenizer": "."}, "does not apply"),
    ],
)
def test_bad_options(folder, option, message):
    with pytest.raises(InputError, match=message):
        check_bundle(folder, **option)


def test_only_regular_files_are_read(folder):
    os.mkfifo(folder / "pipe")
    with pytest.raises(InputError, match="pipe is not a regular file"):
        check_bundle(folder, bundle_universe_name="pipe")


@needs_shared
def test_the_real_model_from_2023_fails_and_says_why():
    report = check_bundle(SHARED / "bundles/geniml_2023", token_corpus=SHARED / "bundles/tokens.parquet")
    assert report.errors == {
        "model_tokenizer_vocab_size_mismatch": 1,
        "universe:duplicate_intervals": 55,
        "universe:invalid_interval": 2,
    }
    (finding,) = [each for each in report.findings if each.code == "model_tokenizer_vocab_size_mismatch"]
    assert finding.facts["expected_vocab_size"] == 2387
    assert "only 2 special tokens" in finding.message


@needs_shared
@pytest.mark.parametrize(
    ("name", "tokens", "errors"),
    [
        ("universe_unique.bed", 2385, {}),
        ("universe_bed12.bed.gz", 2385, {"universe:duplicate_intervals": 55}),
        ("many_headers.bed", 10, {"token-id-out-of-range": 1}),
    ],
)
def test_the_real_universes(folder, name, tokens, errors):
    (folder / name).symlink_to(SHARED / "bundles" / name)
    export(folder, tokens)
    report = check_bundle(folder, bundle_universe_name=name, token_corpus=SHARED / "bundles/tokens.parquet")
    assert report.errors == errors
