"""Checks that special tokens have ids in range, and the same ids in each file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from hyperhooks.bundle import codes
from hyperhooks.bundle.result import Unchecked, some
from hyperhooks.bundle.vocabulary import ROLES, Vocabulary
from hyperhooks.findings import Finding, Severity

# What a tokenizer's class supplies when its files name no token for a role.
_CUSTOMARY = {"pad": ("[PAD]", "<pad>"), "eos": ("</s>", "<|endoftext|>"), "bos": ("<s>",)}
_KEYS = [f"{role}_token_id" for role in (*ROLES, "decoder_start", "forced_bos", "forced_eos")]

Configs = dict[str, dict[str, Any]]


def check_special_tokens(
    configs: Configs, vocabulary: Vocabulary | None, rows: int | None
) -> Iterator[Finding]:
    """`configs` holds the model's config and its generation config, by their labels."""
    if rows is None:
        raise Unchecked("the size of the vocabulary is unknown")
    for key in _KEYS:
        stated = {
            label: _listed(config[key])
            for label, config in configs.items()
            if config.get(key) not in (None, [])
        }
        if findings := list(_out_of_range(key, stated, rows)):
            yield from findings
        elif all(ids[0] < rows for ids in _tokenizer_ids(key.removesuffix("_token_id"), vocabulary).values()):
            # A tokenizer's id without a row is the size check's finding.
            yield from _disagreement(key, stated, vocabulary, configs)
    if vocabulary is None or not vocabulary.exact:
        raise Unchecked("the configs' ids are in range, but the tokenizer's are unknown")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _out_of_range(key: str, stated: dict[str, list[Any]], rows: int) -> Iterator[Finding]:
    for label, ids in stated.items():
        if bad := [number for number in ids if type(number) is not int or not 0 <= number < rows]:
            means_none = key == "pad_token_id" and bad == [-1]  # as early Llama conversions wrote it
            yield codes.SPECIAL_OUT_OF_RANGE.finding(
                f"{key} is {bad[0]!r:.40}, but ids run from 0 to {rows - 1}.",
                severity=Severity.WARNING if means_none else Severity.ERROR,
                owner_fqn=label,
                facts={"key": key, "id": bad[0], "vocab_size": rows},
                remediation="set it to the tokenizer's id. For a new token, resize the embedding first.",
                related_config=(key,),
            )


def _tokenizer_ids(role: str, vocabulary: Vocabulary | None) -> dict[str, list[int]]:
    if vocabulary is None or not vocabulary.exact:
        return {}
    if role in vocabulary.roles:
        return {label: [vocabulary.ids[token]] for label, token in vocabulary.roles[role].items() if token}
    known = vocabulary.added or vocabulary.ids
    customary = [token for token in _CUSTOMARY.get(role, ()) if token in known]
    return {vocabulary.source: [vocabulary.ids[customary[0]]]} if len(customary) == 1 else {}


def _agree(lists: list[list[int]]) -> bool:
    """A chat model's list of stop tokens may join files that each name one of them."""
    return any(all(set(hub) & set(ids) for ids in lists) for hub in lists)


def _disagreement(
    key: str, stated: dict[str, list[int]], vocabulary: Vocabulary | None, configs: Configs
) -> Iterator[Finding]:
    role = key.removesuffix("_token_id")
    of_tokenizer = _tokenizer_ids(role, vocabulary)
    said = stated | of_tokenizer
    if not said or _agree(list(said.values())):
        return
    tokens = {number: token for token, number in vocabulary.ids.items()} if vocabulary else {}

    def spelt(number: int) -> str:
        return f"{number} ({tokens[number]!r:.40})" if number in tokens else str(number)

    severity = Severity.ERROR
    if vocabulary and all(tokens.get(number) in vocabulary.added for ids in said.values() for number in ids):
        severity = _severity_among_special_tokens(role, stated, of_tokenizer, vocabulary, configs)
    yield codes.SPECIAL_MISMATCH.finding(
        f"{key} is " + ", ".join(f"{some(map(spelt, ids))} in {label}" for label, ids in said.items()) + ".",
        severity=severity,
        owner_fqn=key,
        facts={"key": key, "ids": said},
        remediation="use the tokenizer's id in every file.",
        related_config=(key,),
    )


def _severity_among_special_tokens(
    role: str,
    stated: dict[str, list[int]],
    of_tokenizer: dict[str, list[int]],
    vocabulary: Vocabulary,
    configs: Configs,
) -> Severity:
    if role == "bos":  # a config's is used only to generate from an empty prompt
        return Severity.WARNING
    if role != "pad" or (stated and not _agree(list(stated.values()))):
        return Severity.ERROR
    ends = list(_tokenizer_ids("eos", vocabulary).values())
    pads_with_eos = any(ids in ends for ids in of_tokenizer.values())
    # BERT masks padding by attention alone, and its config says 0 whatever the tokenizer is.
    bert_default = (
        any(config.get("model_type") == "bert" for config in configs.values()) and [0] in stated.values()
    )
    return Severity.INFO if pads_with_eos or bert_default else Severity.ERROR
