import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hyperhooks.bundle import BundleReport, corpus
from hyperhooks.bundle.options import Options


@pytest.fixture
def check(tmp_path):
    def check(damage=bytes, **columns):
        path = tmp_path / "corpus.parquet"
        pq.write_table(pa.table(columns), path, row_group_size=100)
        path.write_bytes(damage(path.read_bytes()))
        report = BundleReport()
        report.check("corpus", corpus.check_corpus(Options(model_dir=tmp_path, token_corpus=path), 10))
        return [(each.code, each.facts.get("row"), each.facts.get("id")) for each in report.findings]

    return check


@pytest.mark.parametrize("bad", [10, -1, -100, None])
def test_the_first_bad_row_is_named_across_batches(check, monkeypatch, bad):
    monkeypatch.setattr(corpus, "_IDS_PER_BATCH", 64)
    rows = [[0, 9], None, []] * 150 + [[1, bad], [99]]
    assert check(tokens=rows) == [("token-id-out-of-range", 450, bad)]


def test_only_ids_are_judged(check):
    assert check(input_ids=[[1, 9]], labels=[[-100, 9]], position_ids=[[0, 500]], length=[77]) == []
    assert check(input_ids=[[1], [11]], labels=[[12], [1]]) == [("token-id-out-of-range", 0, 12)]


@pytest.mark.parametrize(
    "column",
    [
        pa.array([[1], [10]], pa.large_list(pa.uint8())),
        pa.array([[1], [10]], pa.list_(pa.int32(), 1)),
        pa.array([[[1], [2, 3]], [[], [10]]]),
    ],
)
def test_any_kind_of_list_under_any_name(check, column):
    assert check(anything=column) == [("token-id-out-of-range", 1, 10)]


def test_text_and_damage_are_named(check):
    assert check(tokens=[["a"]])[0][0] == "token-column-missing"
    assert check(lambda data: data[:-3], tokens=[[1]])[0][0] == "token_corpus:invalid_parquet_magic"
    assert check(lambda data: data[:4] + data[-30:], tokens=[[1]])[0][0] == "unreadable-file"
