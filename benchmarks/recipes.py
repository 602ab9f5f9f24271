"""Looks for false alarms in real fine-tuning recipes, and counts the kinds of fault that are found.

    python benchmarks/recipes.py                    # every recipe, then the kinds
    python benchmarks/recipes.py t5-small dpo       # the recipes whose names hold these words
    python benchmarks/recipes.py kinds

It needs the `test` extra, and downloads six models from the Hugging Face hub (1.5 GB). The kinds are
run only if the fault scripts are in `../shared/faults`. The exit status is 1 after any false alarm or miss.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import gc
import io
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.update(
    DO_NOT_TRACK="true", HF_HUB_DISABLE_TELEMETRY="1", MLFLOW_DISABLE_TELEMETRY="true", WANDB_MODE="offline"
)

import torch
import transformers
from datasets import Dataset, disable_progress_bars
from peft import LoraConfig, get_peft_model
from PIL import Image

import hyperhooks
from hyperhooks.report.table import print_table

CHECKOUT = Path(__file__).resolve().parent.parent
STEPS, BATCH = 12, 2
SOUND_POSITIONS = 100
WORDS = ["the", "red", "small", "old", "cat", "dog", "bird", "sees", "finds", "likes", "near", "river"]


def sentence(longest: int = 10) -> str:
    return " ".join(random.choices(WORDS, k=random.randint(3, longest)))


def rows(make: Callable[[], Any]) -> list[Any]:
    return [make() for _ in range(STEPS * BATCH)]


@dataclass
class Setup:
    model: Any
    examples: list[Any]
    collator: Any
    lora: LoraConfig


def distilgpt2() -> Setup:
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return Setup(
        transformers.AutoModelForCausalLM.from_pretrained(name),
        rows(lambda: dict(tokenizer(sentence()))),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True),
    )


def t5_small() -> Setup:
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    return Setup(
        model,
        rows(lambda: dict(tokenizer(f"summarize: {sentence()}", text_target=sentence()))),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        LoraConfig(task_type="SEQ_2_SEQ_LM"),
    )


def bert_base() -> Setup:
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return Setup(
        transformers.AutoModelForSequenceClassification.from_pretrained(name),
        rows(lambda: {**tokenizer(sentence(), sentence()), "label": random.randrange(2)}),
        transformers.DataCollatorWithPadding(tokenizer),
        LoraConfig(task_type="SEQ_CLS"),
    )


def image_classifier(name: str, size: int, lora: LoraConfig) -> Setup:
    return Setup(
        transformers.AutoModelForImageClassification.from_pretrained(
            name, num_labels=3, ignore_mismatched_sizes=True
        ),
        rows(lambda: {"pixel_values": torch.randn(3, size, size), "labels": random.randrange(3)}),
        transformers.default_data_collator,
        lora,
    )


def vit_base() -> Setup:
    lora = LoraConfig(target_modules=r".*\.(query|value|q_proj|v_proj)", modules_to_save=["classifier"])
    return image_classifier("google/vit-base-patch16-224", 224, lora)


def resnet_50() -> Setup:
    lora = LoraConfig(target_modules=["convolution"], modules_to_save=["classifier"])
    return image_classifier("microsoft/resnet-50", 64, lora)


def whisper_tiny() -> Setup:
    name = "openai/whisper-tiny"
    processor = transformers.WhisperProcessor.from_pretrained(name, language="en", task="transcribe")

    def example() -> dict[str, Any]:
        sound = processor.feature_extractor(torch.randn(16_000).numpy(), sampling_rate=16_000)
        return {
            "input_features": sound.input_features[0, :, : 2 * SOUND_POSITIONS],
            "labels": processor.tokenizer(sentence()).input_ids,
        }

    def collate(examples: list[dict[str, Any]]) -> dict[str, Any]:
        texts = processor.tokenizer.pad(
            [{"input_ids": row["labels"]} for row in examples], return_tensors="pt"
        )
        labels = texts.input_ids.masked_fill(texts.attention_mask == 0, -100)[
            :, 1:
        ]  # the model adds the start
        sounds = torch.stack([torch.as_tensor(row["input_features"]) for row in examples])
        return {"input_features": sounds, "labels": labels}

    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    # Two seconds of sound in place of thirty, which a CPU takes minutes for.
    places = model.model.encoder.embed_positions
    model.model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(places.weight[:SOUND_POSITIONS])
    model.config.max_source_positions = SOUND_POSITIONS
    return Setup(model, rows(example), collate, LoraConfig(target_modules=["q_proj", "v_proj"]))


def arguments(folder: str) -> dict[str, Any]:
    """One validation on the way wakes the checks again."""
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        "max_steps": STEPS,
        "warmup_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": STEPS - 3,
        "per_device_train_batch_size": BATCH,
    }


def fine_tune(build: Callable[[], Setup], lora: bool, folder: str) -> Any:
    setup = build()
    return transformers.Trainer(
        get_peft_model(setup.model, setup.lora) if lora else setup.model,
        transformers.TrainingArguments(**arguments(folder)),
        data_collator=setup.collator,
        train_dataset=setup.examples,
        eval_dataset=setup.examples[:BATCH],
    )


def tiny_tokenizer() -> Any:
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = ["<pad>", "<s>", "</s>", "<image>", "<unk>", "user", "assistant", *WORDS]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(vocabulary)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens={"image_token": "<image>"},
    )
    tokenizer.chat_template = (
        "<s> {% for m in messages %}{{ m.role }} {% if m.content is string %}{{ m.content }} {% else %}"
        "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }} {% endfor %}"
        "{% endif %}</s> {% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
    )
    return tokenizer


def tiny_model(vision: bool) -> tuple[Any, Any]:
    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = transformers.LlamaConfig(vocab_size=len(tokenizer), pad_token_id=0, **sizes)
    if not vision:
        return transformers.LlamaForCausalLM(text), tokenizer
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **sizes),
        text_config=text,
        image_token_index=3,
        image_seq_length=4,
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=tokenizer.chat_template,
    )
    return transformers.LlavaForConditionalGeneration(config), processor


def trl_recipe(method: str, vision: bool, lora: bool, folder: str) -> Any:
    import trl

    def example() -> dict[str, Any]:
        answers = ("completion",) if method == "SFT" else ("chosen", "rejected")
        row: dict[str, Any] = {key: [{"role": "assistant", "content": sentence()}] for key in answers}
        row["prompt"] = [{"role": "user", "content": sentence()}]
        return {**row, "images": [Image.frombytes("RGB", (8, 8), random.randbytes(192))]} if vision else row

    model, processor = tiny_model(vision)
    model.save_pretrained(Path(folder) / "start")  # DPO loads its reference model from there
    examples = Dataset.from_list(rows(example))
    return getattr(trl, f"{method}Trainer")(
        type(model).from_pretrained(Path(folder) / "start"),
        args=getattr(trl, f"{method}Config")(**arguments(folder), max_length=None),
        train_dataset=examples,
        eval_dataset=examples.select(range(BATCH)),
        processing_class=processor,
        peft_config=LoraConfig(target_modules="all-linear") if lora else None,
    )


def recipes() -> dict[str, Callable[[str], Any]]:
    builders: dict[str, Callable[..., Any]] = {
        build.__name__.replace("_", "-"): functools.partial(fine_tune, build)
        for build in (distilgpt2, t5_small, bert_base, vit_base, whisper_tiny, resnet_50)
    }
    for method in ("SFT", "DPO"):
        builders[f"{method.lower()}, tiny Llama"] = functools.partial(trl_recipe, method, False)
        builders[f"{method.lower()}, tiny LLaVA"] = functools.partial(trl_recipe, method, True)
    return {
        name + (", LoRA" if lora else ""): functools.partial(build, lora)
        for name, build in builders.items()
        for lora in (False, True)
    }


def run_recipe(name: str, build: Callable[[str], Any]) -> tuple[list[object], bool]:
    print(f"{name} ...", file=sys.stderr, flush=True)
    transformers.set_seed(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = build(folder)
        with hyperhooks.attach(dir=folder) as run:
            trainer.train()
    alarms = [finding.code for finding in run.findings if finding.is_alarm]
    notes = sorted({finding.code for finding in run.findings if not finding.is_alarm})
    counts = [sum(check.status == status for check in run.checks) for status in ("passed", "skipped")]
    return [name, ", ".join(alarms) or "none", *counts, ", ".join(notes)], not alarms


def run_kinds() -> bool:
    """Each fault script and its healthy twin, launched as the tests launch them."""
    sys.path.insert(0, str(CHECKOUT / "tests"))
    from support import SHARED
    from test_shared_cases import labels_of, launch

    table = []
    for script in sorted((SHARED / "faults" / "cases").glob("*.py")):
        labels = labels_of(script)
        code = labels["KIND"].replace("_", "-")
        with tempfile.TemporaryDirectory() as folder:
            alarms = launch(script, folder=folder, hyperhooks="1").alarms
            twin = launch(script, "fixed", folder=folder, hyperhooks="1").alarms
        named = [
            f
            for f in alarms
            if f.code == code and labels["CULPRIT"].lower() in json.dumps(f.to_json()).lower()
        ]
        table.append([code, named[0].step if named else "missed", len(alarms) - len(named[:1]), len(twin)])
    if not table:
        print("The fault scripts are not beside the checkout, so no kinds were run.")
        return True
    print_table(["kind", "found at step", "other alarms", "alarms in its twin"], table)
    found = sum(row[1] != "missed" for row in table)
    print(f"{found} of {len(table)} kinds found")
    return found == len(table) and not any(row[3] for row in table)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", help="parts of recipes' names, or `kinds`")
    words = parser.parse_args().words
    chosen = {name: build for name, build in recipes().items() if not words or any(w in name for w in words)}
    if words and not (chosen or "kinds" in words):
        parser.error(f"no recipe has that in its name. They are: {'; '.join(recipes())}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    disable_progress_bars()
    results = []
    for name, build in chosen.items():
        results.append(run_recipe(name, build))
        gc.collect()
    if results:
        print_table(["recipe", "alarms", "checks passed", "skipped", "info"], [row for row, _ in results])
    found_all = run_kinds() if not words or "kinds" in words else True
    return 0 if found_all and all(quiet for _, quiet in results) else 1


if __name__ == "__main__":
    sys.exit(main())
