import json
from dataclasses import dataclass
from typing import Literal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict

from hyperhooks import files
from hyperhooks.files import InputError, read_document
from hyperhooks.findings import Severity
from hyperhooks.validation import validate

DATA = {"name": "señal", "rate": 0.001, "sizes": [1, 2]}
TEXTS = {
    "yaml": "name: señal\n\nrate: 1e-3\nsizes: [1, 2]\n",
    "json": '{"name": "señal",\n\n"rate": 1e-3, "sizes": [1, 2]}\n',
    "TOML": 'name = "señal"\n\nrate = 1e-3\nsizes = [1, 2]\n',
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def read(content, ending="yaml"):
        path = folder / f"file.{ending}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_document(path)

    return read


@pytest.mark.parametrize("ending", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_way_of_saving_gives_the_same_data(read, ending, encoding):
    for line_end in ("\n", "\r\n", "\r"):
        assert read(TEXTS[ending].replace("\n", line_end).encode(encoding), ending) == DATA


def test_yaml_means_what_was_typed(read):
    text = "no: 7e-1\n2024-05-01: 1E3\nspan: 1:30\npadded: 010\nquoted: '1e3'\nflag: no\n"
    expected = {
        "no": 0.7,
        "2024-05-01": 1000,
        "span": "1:30",
        "padded": "010",
        "quoted": "1e3",
        "flag": False,
    }
    assert read(text) == expected


def test_merge_keys_and_repeated_comments_are_ordinary(read):
    assert read("a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}")["b"] == {"x": 1, "y": 3}
    assert read('{"_comment": 1, "a": 2, "_comment": 3}', "json")["a"] == 2


def bomb(entry):
    levels = [f"a{n}: &a{n} " + entry.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


REFUSED = {
    "twice": ("a: 1\na: 2", "yaml", "line 2: the key 'a' stands twice"),
    "twice-json": ('{"a": 1, "a": 2}', "json", "the key 'a' stands twice"),
    "tab": ("a:\n\tb: 1", "yaml", "line 2.*not tabs"),
    "comma": ('{"a": 1,\n"b" 2}', "json", "line 2, column 5"),
    "fence": ("```yaml\na: 1\n```", "yaml", "Remove the ``` lines"),
    "pasted": ("a:\u00a01\nb: 2", "yaml", "no-break spaces"),
    "last-comma": ('{"a": 1,\n}', "json", "no comma after the last item"),
    "comment": ('// rates\n{"a": 1}', "json", "no comments"),
    "toml": ("a = ", "toml", "not valid TOML"),
    "latin-1": (b"a: 1\nb: se\xf1al", "yaml", "line 2: this is not UTF-8"),
    "code": ("a: !!python/object/apply:print [1]", "yaml", "not valid YAML"),
    "list-key": ("? [1, 2]\n: 3", "yaml", "a key must be plain text"),
    "alias-bomb": (bomb("[{}]"), "yaml", "aliases expand"),
    "merge-bomb": (bomb("{{<<: [{}]}}"), "yaml", "aliases expand"),
    "cycle": ("a: &a [*a]", "yaml", "nesting"),
    "deep-yaml": ("[" * 200_000, "yaml", "nesting"),
    "deep-json": ("[" * 200_000, "json", "nesting"),
    "deep-toml": ("a = " + "[" * 200_000, "toml", "nesting"),
    "dotted-toml": ("a." * 200_000 + "a = 1", "toml", "nesting"),
    "long-toml": ("a = [" + "1," * 2_000_000 + "]", "toml", "1,000,000 values"),
    "large": (" " * (files.MAX_BYTES + 1), "yaml", "over the limit"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_files_name_the_cause(read, case):
    content, ending, cause = REFUSED[case]
    with pytest.raises(InputError, match=f"file.{ending}.*{cause}"):
        read(content, ending)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(InputError, match=path.name):
            read_document(path)


PIECES = [*"[]{}:,-?&*!|>'\"#=.\n\t\0 a1", "<<", "&a ", "*a", ": ", "1e", "0x", "2024-13-45", "---", "é"]
PIECES += [f"!!{tag} " for tag in ("int", "float", "bool", "binary", "set", "omap", "timestamp", "map")]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.binary(), st.sampled_from(list(TEXTS)))
def test_any_content_is_read_or_refused_by_name(read, content, ending):
    try:
        read(content, ending)
    except InputError as error:
        assert f"file.{ending}" in str(error)


@given(st.recursive(st.integers() | st.text("ab: 1e"), lambda inner: st.dictionaries(st.text("no1"), inner)))
def test_json_reads_the_same_as_yaml(read, data):
    assert read(json.dumps(data), "json") == read(json.dumps(data), "yaml") == data


@dataclass
class Limits:
    __pydantic_config__ = ConfigDict(extra="forbid")
    most: int = 0


class Part(BaseModel, extra="forbid"):
    size: int
    mode: Literal["fast", "slow"] = "fast"


class Whole(BaseModel, extra="forbid"):
    parts: dict[str, Part] = {}
    spares: list[Part] | None = None
    levels: dict[str, Severity] = {}
    limits: Limits | None = None


def test_keys_and_choices_take_any_letter_case_and_names_keep_theirs():
    data = {
        "PARTS": {"Size": {"Size": 1, "MODE": "Slow"}},
        "Spares": [{"SIZE": 2}],
        "levels": {"A": "Error"},
        "Limits": {"Most": 3},
    }
    assert validate(Whole, data, "f") == Whole(
        parts={"Size": Part(size=1, mode="slow")},
        spares=[Part(size=2)],
        levels={"A": Severity.ERROR},
        limits=Limits(3),
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"parts": {"a": {"sise": 1}}}, "unknown key 'parts.a.sise'. Did you mean 'size'"),
        ({"parts": {"a": {}}}, "the key 'parts.a.size' is missing"),
        ({"parts": {"a": {"size": "x"}}}, "parts.a.size: .*integer.*found 'x'"),
        ({"parts": {}, "Parts": {}}, "the key 'parts' stands twice"),
        ({"limits": {"mots": 1}}, "unknown key 'limits.mots'. Did you mean 'most'"),
        ({1: 2}, "unknown key '1'"),
        ([1], "expected keys and values"),
    ],
)
def test_validation_names_the_key(data, message):
    with pytest.raises(InputError, match=f"f.yaml: {message}"):
        validate(Whole, data, "f.yaml")
