import json
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from hyperhooks import InputError
from hyperhooks.bundle import check_bundle

MODELS = [
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "sentence-transformers/all-MiniLM-L6-v2",
    "openai/whisper-tiny",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@cache
def from_hub(name):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*"))
    except Exception as error:
        pytest.skip(f"{name} could not be downloaded: {error}")


def linked_copy(source, target):
    target.mkdir()
    for path in source.iterdir():
        (target / path.name).symlink_to(path.resolve())
    return target


def write(path, content):
    path.unlink(missing_ok=True)  # never through a link
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def edit(path, change=lambda data: None, **values):
    data = json.loads(path.read_text()) | values
    change(data)
    write(path, json.dumps(data))


def alarms(folder, **options):
    return [finding.code for finding in check_bundle(folder, **options).findings if finding.is_alarm]


def add_tokens(data):
    data["added_tokens"] += [{"id": 60_000 + n, "content": f"<new{n}>"} for n in range(2)]


def cut(path):
    with open(path, "rb") as file:
        write(path, file.read(2**20))


FAULTS = {
    "checkpoint-shape-mismatch": lambda folder: edit(folder / "config.json", vocab_size=1000),
    "tokenizer-exceeds-embedding": lambda folder: edit(folder / "tokenizer.json", add_tokens),
    "special-token-out-of-range": lambda folder: edit(folder / "config.json", eos_token_id=10**6),
    "special-token-mismatch": lambda folder: (
        edit(folder / "config.json", pad_token_id=777, eos_token_id=None),
        write(folder / "generation_config.json", '{"pad_token_id": 778}'),
    ),
    "truncated-weights": lambda folder: cut(folder / "model.safetensors"),
    "git-lfs-pointer": lambda folder: write(folder / "model.safetensors", POINTER),
    "missing-file": lambda folder: (folder / "model.safetensors").unlink(),
    "unreadable-file": lambda folder: write(folder / "tokenizer.json", '{"model": '),
}


@pytest.mark.parametrize("name", MODELS)
def test_real_models_pass_and_each_planted_fault_is_named(name, tmp_path):
    report = check_bundle(from_hub(name))
    assert report.findings == []
    assert [check.name for check in report.checks if check.status != "passed"] == [
        "other-tokenizer",
        "token-corpus",
    ]
    for code, plant in FAULTS.items():
        plant(folder := linked_copy(from_hub(name), tmp_path / code))
        assert alarms(folder) == [code]


def test_real_tokenizers_against_each_other_and_against_another_model(tmp_path):
    gpt2, t5, bert = map(from_hub, MODELS[:3])
    (tmp_path / "slow").mkdir()
    shutil.copy(t5 / "spiece.model", tmp_path / "slow")
    assert alarms(t5, tokenizer=tmp_path / "slow") == []
    assert alarms(gpt2, tokenizer=bert) == ["tokenizer-id-mismatch"]
    mixed = linked_copy(gpt2, tmp_path / "mixed")
    (mixed / "vocab.json").unlink()
    write(mixed / "tokenizer.json", (bert / "tokenizer.json").read_bytes())
    assert "tokenizer-smaller-than-embedding" in alarms(mixed)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A sharded model and its adapter, as transformers and peft save them."""
    from peft import LoraConfig, get_peft_model
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    root = tmp_path_factory.mktemp("saved")
    tokens = ["<pad>", "<s>", "</s>", "<end>", *"abcdefghijkl"]
    words = Tokenizer(models.WordLevel({token: n for n, token in enumerate(tokens)}, "<pad>"))
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16, pad_token_id=0, **sizes))
    model.save_pretrained(root / "model", max_shard_size=2500)
    model.name_or_path = str(root / "model")
    get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "up_proj"])).save_pretrained(
        root / "adapter"
    )
    for name in ("model", "adapter"):
        tokenizer.save_pretrained(root / name)
    return root


@pytest.fixture
def model(saved, tmp_path):
    return linked_copy(saved / "model", tmp_path / "model")


@pytest.fixture
def adapter(saved, tmp_path):
    return linked_copy(saved / "adapter", tmp_path / "adapter")


def test_each_faulty_shard_is_named(model):
    assert alarms(model) == []
    first, second, third = sorted(model.glob("model-*"))[:3]
    write(second, second.read_bytes()[:-1])
    write(third, first.read_bytes())
    first.unlink()
    assert [(finding.code, finding.owner_fqn) for finding in check_bundle(model).findings] == [
        ("missing-file", first.name),
        ("truncated-weights", second.name),
        ("shard-index-mismatch", third.name),
    ]


def test_the_index_must_be_there_and_stay_inside(model):
    edit(model / "model.safetensors.index.json", weight_map={"w": "../other.safetensors"})
    assert alarms(model) == ["unreadable-file"]
    (model / "model.safetensors.index.json").unlink()
    assert alarms(model) == ["missing-file"]


def test_an_index_may_give_its_shards_any_names(model):
    for shard in list(model.glob("model-*")):
        shard.rename(model / shard.name.replace("model-", "model.safetensors-"))
    index = model / "model.safetensors.index.json"
    write(index, index.read_text().replace('"model-', '"model.safetensors-'))
    assert check_bundle(model).findings == []


def test_ids_that_a_bare_sentencepiece_model_leaves_open_do_not_count_as_checked(model):
    (model / "tokenizer.json").unlink()
    write(model / "tokenizer.model", b"\n\x03\n\x01a\x12\x00")
    report = check_bundle(model)
    skipped = {check.name for check in report.checks if check.status == "skipped"}
    assert report.ok and {"tokenizer-files", "tokenizer-size", "special-tokens"} <= skipped


def test_spare_weights_matter_only_if_unsafe(model):
    write(model / "pytorch_model.bin", POINTER)
    torch.save(torch.nn.ReLU(), model / "training_args.bin")
    found = [(finding.code, finding.severity) for finding in check_bundle(model).findings]
    assert found == [("git-lfs-pointer", "info"), ("unsafe-pickle", "info")]
    torch.save(torch.nn.ReLU(), model / "pytorch_model.bin")
    assert alarms(model) == ["unsafe-pickle"]


def test_stop_tokens_may_be_a_list_but_must_meet_the_tokenizer_s(model):
    edit(model / "config.json", eos_token_id=3)
    assert alarms(model) == ["special-token-mismatch"]
    edit(model / "generation_config.json", eos_token_id=[2, 3])
    assert alarms(model) == []


def test_padding_with_the_end_token_is_no_alarm_but_a_new_pad_token_needs_a_row(model):
    edit(model / "tokenizer_config.json", pad_token="</s>")
    assert alarms(model) == []
    edit(model / "tokenizer_config.json", pad_token="[PAD]")
    assert alarms(model) == ["tokenizer-exceeds-embedding"]


def test_swapped_ids_are_named(model, saved):
    edit(model / "tokenizer.json", lambda data: data["model"]["vocab"].update(a=5, b=4))
    (finding,) = check_bundle(saved / "model", tokenizer=model).findings
    assert "'a' (4 and 5), 'b' (5 and 4)" in finding.message
    write(model / "vocab.json", '{"a": 4}')
    assert alarms(model) == ["tokenizer-id-mismatch"]


def test_the_config_s_width_is_checked(model):
    edit(model / "config.json", hidden_size=16, head_dim=8)
    assert alarms(model) == ["checkpoint-shape-mismatch"]


def test_an_adapter_is_checked_with_its_base_model_or_says_it_was_not(adapter):
    def skipped():
        return [check.name for check in check_bundle(adapter).checks if check.status != "passed"]

    assert skipped() == ["other-tokenizer", "token-corpus"]
    edit(adapter / "tokenizer.json", add_tokens)
    assert alarms(adapter) == ["tokenizer-exceeds-embedding"]
    edit(adapter / "adapter_config.json", base_model_name_or_path="nobody/absent")
    assert alarms(adapter) == []
    assert {"base-model", "tokenizer-size"} <= set(skipped())


@pytest.mark.parametrize("values", [{"r": 4}, {"target_modules": ["q_proj"]}])
def test_an_adapter_against_its_config(adapter, values):
    edit(adapter / "adapter_config.json", **values)
    assert alarms(adapter) == ["adapter-mismatch"]


@pytest.mark.parametrize("factor", [None, torch.zeros(2, 99)])
def test_an_adapter_with_a_missing_or_misshapen_factor(adapter, factor):
    path = adapter / "adapter_model.safetensors"
    tensors = load_file(path)
    del tensors[name := min(tensors)]
    path.unlink()
    save_file(tensors if factor is None else tensors | {name: factor}, path)
    assert alarms(adapter) == ["adapter-mismatch"]


def test_a_folder_with_no_model_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="neither"):
        check_bundle(tmp_path)


KEY_NAMES = """vocab_size hidden_size eos_token_id pad_token pad_token_id model vocab added_tokens content id
0 added_tokens_decoder weight_map decoder text_config r rank_pattern target_modules base_model_name_or_path"""
KEYS = st.sampled_from(KEY_NAMES.split())
VALUES = st.recursive(
    st.sampled_from([None, True, -1, 3, 10**30, 0.5, "", "a", "\0", "x" * 300]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=200)
@given(st.data(), st.dictionaries(KEYS, VALUES, min_size=1, max_size=5))
def test_any_json_gives_a_report(saved, data, values):
    path = data.draw(st.sampled_from(sorted(saved.glob("*/*.json"))))
    original = path.read_bytes()
    edit(path, **values)
    try:
        result = json.loads(json.dumps(check_bundle(path.parent).to_json()))
    finally:
        path.write_bytes(original)
    assert result["ok"] == (result["errors"] == {})
