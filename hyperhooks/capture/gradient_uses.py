"""Follows what the script itself does with gradients: a norm for the log is one thing, A-GEM another."""

from __future__ import annotations

from hyperhooks._torch.autograd import is_leaf_node, nodes_behind
from hyperhooks.capture.functions import LEAVES_TORCH, name_of
from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, BackwardStart, Detail, FunctionReturn, Hook, Mode
from hyperhooks.events.optimizers import held_ids
from hyperhooks.rules.runner import Runner
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.origins import ByStorage
from hyperhooks.trace import Backward

_READS_NOTHING = frozenset({"grad", "data", "detach", "zero", "foreach_zero", "requires_grad"})


class GradientUseRecorder(Hook):
    optional = ("on_function_return",)

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._made_from: ByStorage[Backward] = ByStorage()
        """For a gradient, or a tensor of several values that was computed from one: its backward pass."""
        self._latest: Backward | None = None
        self._feeds_inputs = False

    def wants(self, step: int, mode: Mode) -> Detail:
        return (
            Detail.FUNCTIONS | Detail.AFTER_BACKWARD
            if self._runner.schedule.plan.gradient_uses
            else Detail.NONE
        )

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._feeds_inputs = False
        if self._runner.schedule.plan.gradient_uses and event.loss is not None:
            leaves = (node.variable for node in nodes_behind([event.loss.grad_fn]) if is_leaf_node(node))
            known = held_ids(context.run)
            self._feeds_inputs = any(
                type(leaf).__name__ == "Tensor" and id(leaf) not in known for leaf in leaves
            )

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._latest = None
        if self._runner.schedule.plan.gradient_uses and (backwards := self._runner.log.backwards):
            self._latest = backwards[-1]
            self._latest.feeds_inputs = self._feeds_inputs
            for param in event.norms.parameters:
                if (gradient := param.gradient) is not None:
                    self._made_from.set(gradient, self._latest)

    def on_function_return(self, event: FunctionReturn, context: Context) -> None:
        call, latest, name = event.call, self._latest, name_of(event.call.function)
        if latest is None or name in _READS_NOTHING:
            return
        arguments = [tensor for _, tensor in flatten((call.args, call.kwargs))]
        sources = [(tensor, source) for tensor in arguments if (source := self._made_from.get(tensor))]
        if not sources:
            return
        origin = next((source for _, source in sources if source is not latest), latest)
        latest.was_read = True
        latest.reuses_earlier |= origin is not latest or (name in LEAVES_TORCH and sources[0][0].numel() > 1)
        for _, result in flatten(call.args[0] if name == "setitem" else event.result):
            if result.numel() > 1:
                self._made_from.set(result, origin)
