import io
import os
import pickle
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

from hyperhooks.bundle.file import BadFile, File
from hyperhooks.bundle.weights import read_shapes

STATE = {"a.weight": torch.zeros(7, 3), "b": torch.zeros(2, dtype=torch.bfloat16), "c": torch.zeros(())}
SHAPES = {"a.weight": (7, 3), "b": (2,), "c": ()}


def saved(value, **options):
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def archive(data):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as zipped:
        zipped.writestr("archive/data.pkl", data)
    return buffer.getvalue()


FORMS = {
    "zip.pt": saved(STATE),
    "protocol5.pt": saved(STATE, pickle_protocol=5),
    "legacy.bin": saved(STATE, _use_new_zipfile_serialization=False),
    "model.safetensors": save(STATE, {"format": "pt"}),
}
PICKLE = zipfile.ZipFile(io.BytesIO(FORMS["zip.pt"])).read("archive/data.pkl")


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")

    def read(content, name="model.pt"):
        """The shapes, or the finding."""
        (folder / name).write_bytes(content)
        try:
            return read_shapes(File(folder / name, name, 2**31))
        except BadFile as error:
            return error.finding

    return read


@pytest.mark.parametrize("name", FORMS)
def test_shapes_are_read_and_any_cut_is_noticed(read, name):
    content = FORMS[name]
    assert read(content, name) == SHAPES
    assert read(content[:-1], name).code == "truncated-weights"
    for size in range(0, len(content), 13):
        assert read(content[:size], name).code in ("truncated-weights", "unreadable-file")


def test_parameters_new_dtypes_and_nested_containers_are_harmless(read):
    tagged = torch.zeros(4)
    tagged.note = "x"
    checkpoint = {
        "model": torch.nn.Linear(2, 5).state_dict(keep_vars=True),
        "fp8": torch.zeros(6, dtype=torch.float8_e4m3fn),
        "tagged": tagged,
        "other": [1, {2}, b"3", torch.Size([4]), torch.float16, torch.device("cpu"), None, 1.5],
    }
    assert read(saved(checkpoint)) == {
        "model.weight": (5, 2),
        "model.bias": (5,),
        "fp8": (6,),
        "tagged": (4,),
    }


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", range(6))
def test_a_pickle_that_names_code_is_reported_and_never_run(read, tmp_path, protocol):
    data = pickle.dumps({"x": MakesFolder(tmp_path / "ran")}, protocol)
    for content in (data, archive(data), archive(data[:-1])):
        finding = read(content)
        assert (finding.code, finding.facts["names"]) == ("unsafe-pickle", [f"{os.name}.mkdir"])
    assert not (tmp_path / "ran").exists()


def test_a_whole_module_and_torch_s_own_loaders_are_reported(read):
    assert "torch.nn.modules.linear.Linear" in read(saved(torch.nn.Linear(1, 1))).message
    for name in (b"torch\nload", b"torch.storage\n_load_from_bytes", b"torch\nSize.__new__"):
        assert read(archive(b"c" + name + b"\n.")).code == "unsafe-pickle"


def test_a_missing_storage_is_noticed(read):
    assert read(archive(PICKLE)).code == "truncated-weights"


def test_cycles_and_repeats_do_not_blow_up(read):
    level = {"w": torch.zeros(1)}
    for _ in range(50):
        level = {"a": level, "b": level}
    level["self"] = level
    assert list(read(saved(level)).values()) == [(1,)]


@settings(max_examples=400)
@given(
    st.sampled_from([*FORMS, "pickle.pt"]),
    st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 255)), max_size=4),
)
def test_damaged_files_give_shapes_or_a_finding(read, name, edits):
    content = bytearray(FORMS.get(name, PICKLE))
    for position, byte in edits:
        content[position % len(content)] = byte
    result = read(content if name in FORMS else archive(content), name)
    assert isinstance(result, dict) or result.owner_fqn == name
