"""Records statistics of module inputs and outputs, output gradients, parameters and gradients."""

from __future__ import annotations

import fnmatch
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch.distributed as dist
from torch import Tensor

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
from hyperhooks.events.keepers import KEEPERS, shape_of_weight, share_of_gradient, share_of_weight
from hyperhooks.events.model import gradients_of, tensors_of
from hyperhooks.files import InputError, suggestion
from hyperhooks.hooks.compiled import BACKWARD_CHECK, FORWARD_CHECK, NO_BACKWARD, CompiledCalls
from hyperhooks.tensors.gpu.launch import launch_waiting
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.norms import widest_float
from hyperhooks.tensors.shards import FlatPiece
from hyperhooks.tensors.unwrap import PLAIN_TYPES, is_lazy

KINDS = ("input", "output", "grad_output", "param", "grad")
CHECK = "statistics"
_MOST_CALLS = 32
_ROOT, _NAME = attrgetter("root"), attrgetter("name")


def name_filter(patterns: str | Iterable[str] | None) -> Callable[[str], Any] | None:
    """Tells the names that globs choose. A glob that matches a module chooses all that is inside it."""
    patterns = split_items(patterns) if isinstance(patterns, str) else list(patterns or ())
    globs = [
        glob for pattern in patterns for glob in (pattern, f"{pattern}[./]*", pattern.removesuffix(".*"))
    ]
    return re.compile("|".join(map(fnmatch.translate, globs))).match if globs else None


class _Choices(dict[str, bool]):
    """Whether globs choose a name, for the names that have been asked for."""

    def __init__(self, patterns: str | Iterable[str] | None) -> None:
        self._chooses = name_filter(patterns)
        self.takes_all = self._chooses is None

    def __missing__(self, name: str) -> bool:
        chosen = self[name] = self._chooses is None or bool(self._chooses(name))
        return chosen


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
        self._chosen = _Choices(names)
        self._active = False
        self._weighed: set[Root] = set()
        self._recorded = False
        self._compiled_calls = CompiledCalls()
        if "input" in kinds:  # an event that nobody handles is never made
            self.on_module_call = self.hear_module_call

    def is_due(self, step: int, context: Context) -> bool:
        return step % self.every == 0 and (self.steps is None or step in self.steps)

    take: Callable[..., Any] = staticmethod(Context.record)
    """Records one tensor. It is given the context, and the arguments of `Context.record`."""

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
        if self.model_inputs and not comes_as_module_call and self._chosen[call.name]:
            self._take_inputs(
                event.args, event.kwargs, context, call.name, call.root, event.micro, call.count, None
            )

    def hear_module_call(self, event: ModuleCall, context: Context) -> None:
        if "input" in self.kinds and self._chosen[event.name]:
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
        name, output = event.name, event.output
        if "output" in self.kinds and self._chosen[name]:
            for slot, tensor in (("", output),) if type(output) is Tensor else flatten(output):
                self.take(
                    context,
                    tensor,
                    name,
                    "output",
                    event.root.name,
                    event.micro,
                    event.call,
                    slot,
                    event.parent,
                )

    def on_compiled_call(self, event: CompiledCall, context: Context) -> None:
        self._compiled_calls.hear(event, context)

    def on_output_gradient(self, event: OutputGradient, context: Context) -> None:
        if self._chosen[name := event.name]:
            root, slot = event.root.name, event.slot
            self.take(
                context,
                event.gradient,
                name,
                "grad_output",
                root,
                event.micro,
                event.call,
                slot,
                event.parent,
            )

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        if not self._active:
            return
        for root in dict.fromkeys(map(_ROOT, event.parameters)):
            self._weigh(root, context)
        if "grad" not in self.kinds:
            return
        parameters, gradients = gradients_of(event.parameters)
        if event.scale is None:
            return self._take_all(context, parameters, gradients, "grad")
        # The same arithmetic as GradScaler's, so that the bits are those that the optimizer gets.
        inverse = event.scale.to(widest_float(event.scale.device)).reciprocal().float()
        for param, gradient in zip(parameters, gradients, strict=True):
            if self._is_chosen(param):
                self._take_share(context, param, _unscaled(gradient, inverse), "grad")
                launch_waiting()  # or the unscaled copies would pile up

    def _weigh(self, root: Root, context: Context) -> None:
        if root in self._weighed:
            return
        self._weighed.add(root)
        if root.compiled and self.kinds & {"input", "output"}:
            context.blind("no compiled graph was recomputed", FORWARD_CHECK)  # until one is
        if root.compiled and "grad_output" in self.kinds:
            self.lacks_backward(context)
        if "param" in self.kinds:
            self._take_all(context, root.parameters, tensors_of(root.parameters), "param")

    def _take_all(
        self, context: Context, parameters: Sequence[Param], tensors: Sequence[Any], kind: str
    ) -> None:
        roots = set(map(_ROOT, parameters))
        is_plain = self.take is Context.record and self._chosen.takes_all and not KEEPERS
        if is_plain and len(roots) == 1 and PLAIN_TYPES.issuperset(map(type, tensors)):
            self._recorded = True
            return context.record_all(tensors, list(map(_NAME, parameters)), kind, roots.pop().name)
        for param, tensor in zip(parameters, tensors, strict=True):
            if tensor is not None and not is_lazy(tensor) and self._is_chosen(param):
                self._take_share(context, param, tensor, kind)

    def _take_share(self, context: Context, param: Param, values: Tensor, kind: str) -> None:
        """A library may hold the values, or a flat piece of them, elsewhere."""
        weight, piece = param.tensor, None
        if kind == "grad":
            share = share_of_gradient(weight)
        elif (share := share_of_weight(values)) is None:
            return
        else:
            values = share.values
        if share is not None and share.group is not None and weight is not None:
            shape = tuple(shape_of_weight(weight))
            if values.numel() == math.prod(shape):
                values = values.view(shape)
            else:
                piece = FlatPiece(share.start, shape, tuple(dist.get_process_group_ranks(share.group)))
        self.take(context, values, param.name, kind, param.root.name, piece=piece)

    def lacks_backward(self, context: Context) -> None:
        context.blind(NO_BACKWARD, BACKWARD_CHECK)

    def _is_chosen(self, param: Param) -> bool:
        return any(map(self._chosen.__getitem__, param.names))

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        if not (self._recorded or any(self._chosen.values())) and context.run.steps:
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
