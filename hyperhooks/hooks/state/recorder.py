"""The `state` preset: statistics of buffers, master weights, optimizer state and updates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks._torch.modules import buffer_table
from hyperhooks.collector.context import Context
from hyperhooks.config import Settings
from hyperhooks.events import (
    AfterUpdate,
    BeforeUpdate,
    Event,
    FinalGradients,
    Hook,
    Param,
    Root,
    RootCall,
    StepStart,
)
from hyperhooks.events.optimizers import held_by
from hyperhooks.hooks.stats import name_filter
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import is_lazy

_MASTER_KEYS = ("master_param", "master_weight", "main_param", "fp32_param")
_HALF = (torch.bfloat16, torch.float16)


def _masters(optimizer: Optimizer, roots: Sequence[Root]) -> dict[int, Param]:
    """The model's parameter for each float32 copy that the optimizer steps in its place, by the copy's id."""
    parameters = [param for root in roots for param in root.parameters if param.trainable]
    found = {id(main): p for p in parameters if (main := getattr(p.tensor, "main_param", None)) is not None}
    own, held = {id(param.tensor) for param in parameters}, held_by(optimizer)
    copies = [tensor for tensor in held if id(tensor) not in own and id(tensor) not in found]
    taken = set(map(id, held))
    half = [p for p in parameters if (t := p.tensor) is not None and t.dtype in _HALF and id(t) not in taken]
    # With no link between them, the same shapes in the same order have to do.
    if [tensor.shape for tensor in copies] == [getattr(param.tensor, "shape", None) for param in half]:
        found.update(zip(map(id, copies), half, strict=True))
    return found


class StateHook(Hook):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._chooses = name_filter(settings.names)
        self._active = False
        self._seen: set[Root] = set()
        self._before: dict[int, list[tuple[Param, Tensor, Tensor]]] = {}
        """For each optimizer, what it is about to change and a copy of it."""

    def _is_chosen(self, *names: str) -> bool:
        return self._chooses is None or any(map(self._chooses, names))

    def on_step_start(self, event: StepStart, context: Context) -> None:
        self._active = self._settings.records(event.step, context.run.rank)
        self._seen.clear()

    def on_root_call(self, event: RootCall, context: Context) -> None:
        self._take_buffers(event.call.root, context)

    def _take_buffers(self, root: Root, context: Context) -> None:
        if not self._active or root in self._seen:
            return
        self._seen.add(root)
        for prefix, module in root.named_modules():
            for key, tensor in buffer_table(module).items():
                name = f"{prefix}.{key}".lstrip(".")
                if tensor is not None and not is_lazy(tensor) and self._is_chosen(name):
                    context.record(tensor, name, "buffer", root.name)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        for root in dict.fromkeys(param.root for param in event.parameters) if self._active else ():
            self._take_buffers(root, context)  # a compiled model is never seen to be called
        if self._active and event.optimizer is None:
            tensors = [
                (param, param.tensor) for param in event.norms.parameters if self._is_chosen(*param.names)
            ]
            self._before[id(None)] = [(param, t, t.detach().clone()) for param, t in tensors if t is not None]

    def _stepped(self, event: BeforeUpdate, context: Context) -> Iterator[tuple[Param, Tensor]]:
        known = _masters(event.optimizer, context.run.roots) | {id(p.tensor): p for p in event.parameters}
        for tensor in held_by(event.optimizer):
            if (param := known.get(id(tensor))) is not None and self._is_chosen(*param.names):
                yield param, tensor

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        if not self._active:
            return
        before = self._before[id(event.optimizer)] = []
        for param, tensor in self._stepped(event, context):
            state = event.optimizer.state.get(tensor)
            inside = (
                [state[key] for key in _MASTER_KEYS if key in state] if isinstance(state, Mapping) else []
            )
            main = (
                tensor
                if tensor is not param.tensor
                else getattr(tensor, "main_param", next(iter(inside), None))
            )
            if isinstance(main, Tensor):
                context.record(main, param.name, "main_param", param.root.name)
            if tensor.requires_grad or tensor.grad is not None:
                before.append((param, tensor, tensor.detach().clone()))

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        before = self._before.pop(id(event.optimizer), [])
        for param, tensor, _ in before if event.optimizer is not None else ():
            for slot, value in flatten(event.optimizer.state.get(tensor)):  # type: ignore[union-attr]
                if slot not in _MASTER_KEYS:
                    context.record(value, param.name, "optimizer_state", param.root.name, slot=slot)
        for param, tensor, old in before:
            wide = (
                torch.promote_types(tensor.dtype, torch.float32)
                if tensor.element_size() > 1
                else torch.float32
            )
            context.record(tensor.detach().to(wide) - old.to(wide), param.name, "update", param.root.name)

    def on_step_end(self, event: Event, context: Context) -> None:
        self._before.clear()

    on_run_end = on_step_end
