"""Records statistics of module inputs and outputs, output gradients, parameters and gradients."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from hyperhooks.collector.context import Context
from hyperhooks.commas import split_items
from hyperhooks.config import Ranges
from hyperhooks.events import (
    CompiledCall,
    Detail,
    FinalGradients,
    Hook,
    Mode,
    ModuleCall,
    ModuleReturn,
    OutputGradient,
    Param,
    Root,
    RootCall,
    RunEnd,
    StepStart,
)
from hyperhooks.events.keepers import Share, shape_of_weight, share_of_gradient, share_of_weight
from hyperhooks.events.model import gradients_of
from hyperhooks.files import InputError, suggestion
from hyperhooks.hooks.compiled import BACKWARD_CHECK, FORWARD_CHECK, NO_BACKWARD, CompiledCalls
from hyperhooks.tensors.gpu.launch import launch_waiting
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.norms import widest_float
from hyperhooks.tensors.shards import FlatPiece
from hyperhooks.tensors.unwrap import is_lazy

if TYPE_CHECKING:
    from torch import Tensor

KINDS = ("input", "output", "grad_output", "param", "grad")
CHECK = "statistics"
_MOST_CALLS = 32


def name_filter(patterns: str | Iterable[str] | None) -> Callable[[str], Any] | None:
    """Tells the names that globs choose. A glob that matches a module chooses all that is inside it."""
    patterns = split_items(patterns) if isinstance(patterns, str) else list(patterns or ())
    globs = [
        glob for pattern in patterns for glob in (pattern, f"{pattern}[./]*", pattern.removesuffix(".*"))
    ]
    return re.compile("|".join(map(fnmatch.translate, globs))).match if globs else None


def _unscaled(gradient: Tensor, inverse: Tensor) -> Tensor:
    """Small gradients would vanish in float16. A number on the host needs no copy to the device."""
    wide = gradient.float() if gradient.element_size() == 2 else gradient
    return wide * (inverse if inverse.is_cpu else inverse.to(gradient.device))


class StatsHook(Hook):
    """Records on every `every`-th step among `steps` (such as `"0-3,100"`), for the modules and parameters
    whose names match the globs in `names`. By default: all steps, all names and all `kinds`.
    """

    def __init__(
        self,
        every: int = 1,
        steps: str | Iterable[int] | Ranges | None = None,
        names: str | Iterable[str] | None = None,
        kinds: Collection[str] = KINDS,
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise InputError(f"StatsHook: `every` must be a whole number from 1 up, not {every!r}.")
        kinds = split_items(kinds) if isinstance(kinds, str) else kinds
        for kind in set(kinds) - set(KINDS):
            raise InputError(f"StatsHook: unknown kind '{kind}'. {suggestion(kind, KINDS)}")
        try:
            self.steps = None if steps is None else Ranges.parse(steps)
        except ValueError as error:
            raise InputError(f"StatsHook: `steps`: {error}") from None
        self.every = every
        self.kinds = frozenset(kinds)
        self.model_inputs = "input" in kinds
        """Whether the batch is recorded, which costs far less than every module's inputs."""
        self.modules = True
        """Whether modules are recorded, and not just the batch, parameters and their gradients."""
        self._chooses = name_filter(names)
        self._active = False
        self._weighed: set[Root] = set()
        self._recorded = False
        self._compiled_calls = CompiledCalls()
        if "input" in kinds:  # an event that nobody handles is never made
            self.on_module_call = self.hear_module_call

    def is_due(self, step: int, context: Context) -> bool:
        return step % self.every == 0 and (self.steps is None or step in self.steps)

    def take(self, context: Context, tensor: Tensor, *place: Any, **more: Any) -> None:
        """Record one tensor. `place` is the name, kind and the further positional arguments of `record`."""
        context.record(tensor, *place, **more)

    def wants(self, step: int, mode: Mode) -> Detail:
        if not (self._active and self.modules):
            return Detail.NONE
        detail = Detail.MODULES | Detail.COMPILED if self.kinds & {"input", "output"} else Detail.NONE
        return detail | Detail.OUTPUT_GRADIENTS if "grad_output" in self.kinds else detail

    def on_step_start(self, event: StepStart, context: Context) -> None:
        self._active = self.is_due(event.step, context)
        self._weighed.clear()
        context.records_together = True

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if not self._active:
            return
        call = event.call
        context.follow_batch(event)
        self._weigh(call.root, context)
        comes_as_module_call = self.modules and "input" in self.kinds
        if self.model_inputs and not comes_as_module_call and self._is_chosen(call.name):
            self._take_inputs(
                event.args, event.kwargs, context, call.name, call.root, event.micro, call.count, None
            )

    def hear_module_call(self, event: ModuleCall, context: Context) -> None:
        if "input" in self.kinds and self._is_chosen(event.name):
            place = (event.name, event.root, event.micro, event.call, event.parent)
            self._take_inputs(event.args, event.kwargs, context, *place)

    def _take_inputs(
        self,
        args: Any,
        kwargs: Any,
        context: Context,
        name: str,
        root: Root,
        micro: int,
        call: int,
        parent: str | None,
    ) -> None:
        for slot, tensor in (*flatten(args), *flatten(kwargs)):
            self.take(context, tensor, name, "input", root.name, micro, call, slot, parent)

    def on_module_return(self, event: ModuleReturn, context: Context) -> None:
        if "output" in self.kinds and self._is_chosen(event.name):
            root = event.root.name
            for slot, tensor in flatten(event.output):
                self.take(
                    context, tensor, event.name, "output", root, event.micro, event.call, slot, event.parent
                )

    def on_compiled_call(self, event: CompiledCall, context: Context) -> None:
        self._compiled_calls.hear(event, context)

    def on_output_gradient(self, event: OutputGradient, context: Context) -> None:
        if self._is_chosen(event.name):
            place = (
                event.name,
                "grad_output",
                event.root.name,
                event.micro,
                event.call,
                event.slot,
                event.parent,
            )
            self.take(context, event.gradient, *place)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        if not self._active:
            return
        for root in dict.fromkeys(param.root for param in event.parameters):
            self._weigh(root, context)
        if "grad" not in self.kinds:
            return
        # The same arithmetic as GradScaler's, so that the bits are those that the optimizer gets.
        inverse = (
            None
            if event.scale is None
            else event.scale.to(widest_float(event.scale.device)).reciprocal().float()
        )
        for param, gradient in zip(*gradients_of(event.parameters), strict=True):
            if self._is_chosen(*param.names):
                share = share_of_gradient(param.tensor) or Share(gradient)
                if inverse is not None:
                    share = share._replace(values=_unscaled(gradient, inverse))
                self._take_share(context, share, param, "grad")
                if inverse is not None:
                    launch_waiting()  # or the unscaled copies would pile up

    def _weigh(self, root: Root, context: Context) -> None:
        if root in self._weighed:
            return
        self._weighed.add(root)
        if root.compiled and self.kinds & {"input", "output"}:
            context.blind("no compiled graph was recomputed", FORWARD_CHECK)  # until one is
        if root.compiled and "grad_output" in self.kinds:
            self.lacks_backward(context)
        for param in root.parameters if "param" in self.kinds else ():
            tensor = param.tensor
            share = None if tensor is None or is_lazy(tensor) else share_of_weight(tensor)
            if share is not None and self._is_chosen(*param.names):
                self._take_share(context, share, param, "param")

    def _take_share(self, context: Context, share: Share, param: Param, kind: str) -> None:
        values, piece = share.values, None
        if share.group is not None and (tensor := param.tensor) is not None:
            shape = tuple(shape_of_weight(tensor))
            if values.numel() == math.prod(shape):
                values = values.view(shape)
            else:
                piece = FlatPiece(share.start, shape, tuple(dist.get_process_group_ranks(share.group)))
        self.take(context, values, param.name, kind, param.root.name, piece=piece)

    def lacks_backward(self, context: Context) -> None:
        context.blind(NO_BACKWARD, BACKWARD_CHECK)

    def _is_chosen(self, *names: str) -> bool:
        if self._chooses is None or any(map(self._chooses, names)):
            self._recorded = True
            return True
        return False

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        if not self._recorded and context.run.steps:
            context.skip("no module or parameter had one of the chosen names on a chosen step", CHECK)


class SpotCheckHook(StatsHook):
    """The default mode's full statistics: on the first step, steps 10 and 100, and each thousandth."""

    def __init__(self) -> None:
        super().__init__(kinds=set(KINDS) - {"input"})
        self.model_inputs = True
        self._calls = 0

    def is_due(self, step: int, context: Context) -> bool:
        self._calls = 0
        return step in (context.run.first_step, 10, 100) or step % 1000 == 0

    def wants(self, step: int, mode: Mode) -> Detail:
        return super().wants(step, mode) if self._calls < _MOST_CALLS else Detail.NONE

    def lacks_backward(self, context: Context) -> None:
        context.skip(NO_BACKWARD, BACKWARD_CHECK)  # nobody has asked for them

    def on_root_call(self, event: RootCall, context: Context) -> None:
        # A run that never updates stays at its first step.
        self._calls += 1
        if self._calls <= _MOST_CALLS:
            super().on_root_call(event, context)
