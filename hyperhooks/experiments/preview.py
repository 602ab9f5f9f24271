"""Shows what the model is trained on. It is training data, so it goes to the terminal and nowhere else."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import Value
from hyperhooks.experiments.lab.masks import paddings_of
from hyperhooks.experiments.lab.sequences import shifts_of
from hyperhooks.findings import printable
from hyperhooks.tensors.unwrap import dtype_name

_ROWS, _WIDTH, _MOST_FIELDS = 3, 300, 12


def preview(base: Baseline, tokenizer: Any = None) -> str:
    names = {value: name for value, (_, name) in base.tape.fields.items()}
    texts = [value for value in base.contents if not value.is_float and len(value.shape) == 2][:1]
    lines = [line for value in texts for line in _text_lines(base, value, names.get(value, "ids"), tokenizer)]
    for score in base.scores:
        if score.target in base.tape.constants:
            names.setdefault(score.target, "targets")
    names = names or dict.fromkeys(base.contents, "input")
    others = [value for value in names if value not in texts and value.tensor.layout is torch.strided]
    lines += [f"{names[value]}: {_summary(value.tensor)}" for value in others[:_MOST_FIELDS]]
    return "\n".join(["One batch, as the model gets it:", *(f"  {printable(line)}" for line in lines)])


def _summary(tensor: Tensor) -> str:
    layout = f"{list(tensor.shape)} {dtype_name(tensor.dtype)}"
    if not tensor.numel() or tensor.is_complex():
        return layout
    values = tensor.double()
    spread = (
        f", mean {values.mean():.3g}, std {values.std(correction=0):.3g}"
        if tensor.is_floating_point()
        else ""
    )
    return f"{layout}, from {values.min():.6g} to {values.max():.6g}{spread}"


def _text_lines(base: Baseline, value: Value, name: str, tokenizer: Any) -> Iterator[str]:
    ids = value.tensor.cpu()
    shifts = [shift for shift in shifts_of(base) if shift.source.shape == value.shape]
    paddings = [padding for padding in paddings_of(base) if padding.source.shape == value.shape]
    ids = ids.T if any(it.axis == 0 for it in [*shifts, *paddings]) else ids
    padded = paddings[0].padded if paddings else torch.zeros_like(ids, dtype=torch.bool)
    by_position = (flags for flags in base.counted.values() if len(flags) == ids.numel() and not shifts)
    trained = next(by_position, torch.zeros(ids.numel(), dtype=torch.bool)).view(ids.shape).clone()
    for shift in [shift for shift in shifts if torch.equal(shift.by_row, ids)]:
        trained |= shift.trained
    shares = [f"{padded.double().mean():.0%} padding"]
    shares += [f"{trained.double().mean():.0%} trained, shown in «»"] if trained.any() else []
    ends = [getattr(tokenizer, f"{kind}_token_id", None) for kind in ("eos", "sep")]
    if any(end is not None for end in ends):
        cut = ~padded.any(1) & ~torch.isin(ids[:, -1], torch.tensor([end for end in ends if end is not None]))
        shares.append(f"{cut.double().mean():.0%} of rows truncated (full, with no end token)")
    yield f"{name}: {_summary(value.tensor)}; {', '.join(shares)}"
    for row in range(min(_ROWS, len(ids))):
        yield f"  row {row}: {_decoded(ids[row, ~padded[row]], trained[row, ~padded[row]], tokenizer)}"


def _decoded(ids: Tensor, trained: Tensor, tokenizer: Any) -> str:
    runs = groupby(zip(ids.tolist(), trained.tolist(), strict=True), key=lambda pair: pair[1])
    pieces = []
    for is_trained, pairs in runs:
        numbers = [number for number, _ in pairs]
        fits = tokenizer is not None and 0 <= min(numbers) <= max(numbers) < len(tokenizer)
        text = tokenizer.decode(numbers) if fits else " ".join(map(str, numbers))
        pieces.append(f"«{text}»" if is_trained else text)
    line = ("" if tokenizer is not None else " ").join(pieces)
    return line if len(line) <= _WIDTH else f"{line[: _WIDTH // 2]} … {line[-_WIDTH // 2 :]}"
