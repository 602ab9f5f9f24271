import gzip
import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hyperhooks import InputError
from hyperhooks.bundle import bed
from hyperhooks.bundle.file import File
from hyperhooks.bundle.universe import Universe


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("bed") / "universe.bed"

    def read(content, max_bytes=2**31, max_records=10**6):
        path.write_bytes(content)
        return Universe(File(path, "universe.bed", max_bytes), max_records)

    return read


def plain_loop(lines):
    regions, faults = [], Counter()
    for number, line in enumerate(lines, 1):
        fields = line.split("\t")
        if not line.strip() or line.lstrip()[0] == "#" or line.lower().split()[0] in ("track", "browser"):
            continue
        if len(fields) < 3:
            faults["fewer_than_three_columns"] += 1
        elif not all(re.fullmatch(" *[-+]?[0-9]+ *", field) for field in fields[1:3]):
            faults["non_integer_coordinate"] += 1
        elif not (fields[0].strip() and 0 <= int(fields[1]) < int(fields[2]) < 2**63):
            faults["invalid_interval"] += 1
        else:
            regions.append((number, fields[0], int(fields[1]), int(fields[2])))
    return regions, faults


NAMES = [
    "chr1",
    "chr2",
    "1",
    "",
    " ",
    "#x",
    "track",
    "Browser x",
    "tracks",
    "é",
    "chrUn_KI270302v1",
    "chrUn_KI270303v1",
]
ODD = ["", "-1", "+2", " 3 ", "1.0", "1e3", "0x10", "1_0", "٣", "/", "9:", "007", "0" * 30 + "4", "9" * 40]
EDGES = [str(base + offset) for base in (10**8, 10**16, 2**63) for offset in (-1, 0)]
NUMBERS = st.sampled_from(["0", "7", *EDGES]) | st.sampled_from(ODD) | st.integers(0, 10**17).map(str)
LINES = st.builds(
    lambda fields, count: "\t".join(fields[:count]),
    st.tuples(st.sampled_from(NAMES), NUMBERS, NUMBERS, st.just("name"), st.just("0")),
    st.sampled_from([1, 2, 3, 3, 3, 3, 4, 5]),
)


@settings(max_examples=150)
@given(st.lists(LINES, max_size=25), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from([23, 2**18]))
def test_the_fast_reader_agrees_with_a_plain_loop(read, lines, line_end, block_bytes):
    lines = lines + lines[::3]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bed, "BLOCK_BYTES", block_bytes)
        universe = read(line_end.join(lines).encode())
    expected, faults = plain_loop(lines)
    found = universe.regions
    assert list(zip(found.line.tolist(), found.start.tolist(), found.end.tolist(), strict=True)) == [
        (number, start, end) for number, _, start, end in expected
    ]
    assert {code.slug.partition(":")[2]: lines.count for code, lines in found.faults.items()} == faults
    assert universe.distinct == len({region[1:] for region in expected})


@given(st.binary() | st.binary().map(b"\x1f\x8b\x08".__add__) | st.binary().map(b"\xff\xfe".__add__))
def test_any_bytes_are_read_or_refused_by_name(read, content):
    try:
        assert list(read(content).check_records())
    except InputError as error:
        assert "universe.bed" in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_every_way_of_saving_gives_the_same_regions(read, encoding, pack):
    universe = read(pack("chr1\t1\t5\r\n\r\nchr2\t1\t5\r\nchr1\t1\t5".encode(encoding)))
    assert (universe.distinct, universe.duplicates.first, universe.regions.faults) == (2, [4], {})


def test_line_numbers_hold_across_blocks(read):
    lines = [f"chr1\t{start}\t{start + 9}" for start in range(60_000)] + ["chr1\t30000\t30009"]
    (finding,) = read("\n".join(lines).encode()).check_records()
    assert "Line 60001 repeats chr1:30000-30009 from line 30001" in finding.message


def test_limits(read):
    text = b"chr1\t1\t5\n" * 1000
    assert read(text, max_records=1000).records == 1000
    with pytest.raises(InputError, match="999 records"):
        read(text, max_records=999)
    with pytest.raises(InputError, match="once unpacked"):
        read(gzip.compress(text), max_bytes=1000)
    with pytest.raises(InputError, match="truncated or damaged gzip"):
        read(gzip.compress(text)[:-9])
    with pytest.raises(InputError, match="a line over the limit"):
        read(b"x" * 2**21)
