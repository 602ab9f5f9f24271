"""Follows each layer's matmul operands, and ranks the layers by what low precision costs them."""

from __future__ import annotations

import math
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hyperhooks._torch.modules import own_tensors
from hyperhooks.collector.context import Context
from hyperhooks.config import Settings
from hyperhooks.events import Detail, Event, Hook, Mode, ModuleCall, OutputGradient, Root, StepStart
from hyperhooks.events.casts import Cast
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.precision.losses import FP8_OF_OPERAND, Loss, cast_as_if, measure_cast
from hyperhooks.hooks.stats import name_filter
from hyperhooks.tensors.unwrap import is_lazy, local

UNDERFLOW = Code(
    "fp8-underflow",
    Severity.WARNING,
    "one outlier sets the scale, and the matmul no longer sees the ordinary values.",
)
RANKING = Code("precision-ranking", Severity.INFO)

_LISTED = 5
_HARMFUL_SHARE = 0.01


class Operand(NamedTuple):
    root: str
    name: str
    operand: str
    format: str
    what_if: bool


def _is_matmul_layer(module: nn.Module) -> bool:
    weight = own_tensors(module).get("weight")
    looks_up = isinstance(module, (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm))
    return weight is not None and not looks_up and not is_lazy(weight) and weight.dim() > 1


def _casts_itself(module: nn.Module) -> bool:
    return any(kind.__name__ == "Float8Linear" for kind in type(module).__mro__)


class PrecisionHook(Hook):
    checks = (UNDERFLOW.slug,)

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._chooses = name_filter(settings.names)
        self._active = False
        self._layers: dict[tuple[Root, str], bool] = {}
        """Whether each layer that has run casts to fp8 itself."""
        self._casting: tuple[Root, str] | None = None
        self._pending: list[tuple[Operand, Tensor]] = []
        self._worst: dict[Operand, tuple[Loss, int]] = {}

    def on_step_start(self, event: StepStart, context: Context) -> None:
        steps, ranks = self._settings.steps, self._settings.ranks
        self._active = (steps is None or event.step in steps) and (ranks is None or context.run.rank in ranks)

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.MODULES | Detail.OUTPUT_GRADIENTS if self._active else Detail.NONE

    def on_module_call(self, event: ModuleCall, context: Context) -> None:
        if not _is_matmul_layer(event.module):
            return
        layer = (event.root, event.name)
        self._layers[layer] = _casts_itself(event.module)
        self._casting = layer
        if not self._layers[layer]:
            self._imagine(layer, "input", next(iter((*event.args, *event.kwargs.values())), None))
            if event.micro == event.call == 0:
                self._imagine(layer, "weight", event.module.weight)

    def on_output_gradient(self, event: OutputGradient, context: Context) -> None:
        layer = (event.root, event.name)
        if self._layers.get(layer):
            self._casting = layer  # its own backward comes next
        elif layer in self._layers:
            self._imagine(layer, "grad_output", event.gradient)

    def on_cast(self, event: Cast, context: Context) -> None:
        if self._active and self._casting is not None and self._layers[self._casting]:
            self._measure(self._casting, event.operand, False, event.original, event.scale, event.result)

    def _imagine(self, layer: tuple[Root, str], operand: str, value: Any) -> None:
        tensor = local(value) if isinstance(value, Tensor) else None
        if type(tensor) not in (Tensor, nn.Parameter) or tensor is None or tensor.is_meta or tensor.is_nested:
            return
        if (
            tensor.layout is torch.strided
            and tensor.is_floating_point()
            and tensor.element_size() > 1
            and tensor.numel()
        ):
            for dtype in (FP8_OF_OPERAND[operand], torch.float16):
                if dtype is not tensor.dtype:
                    self._measure(layer, operand, True, tensor, *cast_as_if(tensor, dtype))

    def _measure(
        self,
        layer: tuple[Root, str],
        operand: str,
        what_if: bool,
        original: Tensor,
        scale: Tensor,
        result: Tensor,
    ) -> None:
        root, name = layer
        if original.numel() and original.dim() and (self._chooses is None or self._chooses(name)):
            key = Operand(root.name, name, operand, str(result.dtype).removeprefix("torch."), what_if)
            # Most columns of a softmax's gradient are rightly tiny.
            self._pending.append((key, measure_cast(original, scale, result, operand != "grad_output")))

    def on_backward_end(self, event: Event, context: Context) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        device = pending[0][1].device
        table = torch.stack([figures.to(device) for _, figures in pending]).tolist()
        changed = False
        for (key, _), figures in zip(pending, table, strict=True):
            if not all(map(math.isfinite, figures)):
                continue  # the guard speaks of non-finite values
            loss = Loss.of(figures)
            if key not in self._worst or loss.badness > self._worst[key][0].badness:
                self._worst[key], changed = (loss, event.step), True
            if not key.what_if:
                self._judge(key, loss, context)
        if changed:
            context.note("precision", {"layers": self._ranked()})

    def _judge(self, key: Operand, loss: Loss, context: Context) -> None:
        context.passed()
        if min(loss.flushed, loss.rows_lost) > 0.5:
            finding = UNDERFLOW.finding(
                f"The cast to {key.format} turns {loss.flushed:.0%} of this layer's {key.operand} into zeros "
                f"(scale {loss.scale:.3g}).",
                phase="backward" if key.operand == "grad_output" else "forward",
                owner_fqn=key.name,
                facts={"operand": key.operand, "format": key.format, **asdict(loss)},
                remediation="keep this layer out of convert_to_float8_training, or use the rowwise recipe.",
                explains=(UNDERFLOW.slug,),  # the outlier travels on, and the ranking has those layers
            )
            context.report(finding)

    def _ranked(self) -> list[dict[str, Any]]:
        ordered = sorted(self._worst.items(), key=lambda item: item[1][0].badness, reverse=True)
        return [{**key._asdict(), "step": step, **asdict(loss)} for key, (loss, step) in ordered]

    def on_run_end(self, event: Event, context: Context) -> None:
        self.on_backward_end(event, context)
        if any(root.compiled for root in context.run.roots):
            context.blind(
                "casts inside compiled code cannot be seen; TORCHDYNAMO_DISABLE=1 runs it uncompiled"
            )
        else:
            context.skip("no layer cast to fp8, so the figures are a what-if")
        ranked = self._ranked()
        for family in ("float8", "float16"):
            entries: dict[tuple[str, str], dict[str, Any]] = {}
            for entry in ranked:
                if entry["format"].startswith(family):
                    entries.setdefault((entry["root"], entry["name"]), entry)
            if entries:
                self._report_ranking(family, list(entries.values()), context)

    def _report_ranking(self, family: str, entries: list[dict[str, Any]], context: Context) -> None:
        harmed = [entry for entry in entries if entry["flushed"] + entry["saturated"] > _HARMFUL_SHARE]
        verb = "would lose" if all(entry["what_if"] for entry in entries) else "lose"
        lines = [
            f"In {family}, {len(harmed)} of {len(entries)} layers {verb} "
            f"over {_HARMFUL_SHARE:.0%} of an operand's values. The worst:"
        ]
        line = "  {name} ({operand}): {flushed:.1%} flushed, {saturated:.1%} saturated, {snr_db:.0f} dB"
        lines += [line.format(**entry) for entry in entries[:_LISTED]]
        finding = RANKING.finding(
            "\n".join(lines),
            owner_fqn=family,
            facts={"format": family, "keep_in_higher_precision": [entry["name"] for entry in harmed]},
            remediation="keep the layers at the top in higher precision." if harmed else "",
        )
        context.report(finding)
