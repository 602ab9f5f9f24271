"""Which of the watched parameters each optimizer trains."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from hyperhooks._torch.training import takes_step_hooks
from hyperhooks.events import Param, RunState
from hyperhooks.events.model import tensors_of
from hyperhooks.events.optimizers import trained_by
from hyperhooks.runtime.models import Models


def inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper, which is the one that really steps."""
    while not takes_step_hooks(optimizer) or "param_groups" not in vars(optimizer):
        inner = vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer"))
        if hasattr(inner, "__dict__") and not isinstance(inner, Optimizer):
            inner = vars(inner).get("optimizer")  # a library's wrapper lies between
        if not isinstance(inner, Optimizer):
            break
        optimizer = inner
    return optimizer


class Holdings:
    """Optimizers are kept by id or weakly, so that none is kept alive."""

    def __init__(self, run: RunState, models: Models) -> None:
        self._run, self._models = run, models
        self._known: dict[int, list[Param]] = {}
        self._by_tensor: dict[int, Param] | None = None
        self._complete: WeakKeyDictionary[Optimizer, tuple[list[int], list[Param], list[Param]]]
        self._complete = WeakKeyDictionary()
        """For an optimizer whose tensors were all found: their ids, the watched parameters, and its own."""

    def forget(self) -> None:
        """A model or an optimizer may have other tensors by now."""
        self._known.clear()
        self._by_tensor = None

    def of(self, optimizer: Optimizer) -> list[Param]:
        if id(optimizer) not in self._known:
            self._known[id(optimizer)] = self._find(optimizer)
        return self._known[id(optimizer)]

    def _find(self, optimizer: Optimizer) -> list[Param]:
        tensors, watched = list(map(id, trained_by(optimizer))), self._models.parameters()
        earlier = self._complete.get(optimizer)
        if earlier is not None and earlier[0] == tensors and earlier[1] is watched:
            return earlier[2]
        if self._by_tensor is None:
            self._by_tensor = dict(zip(map(id, tensors_of(watched)), watched, strict=True))
        holding = [param for param in map(self._by_tensor.get, tensors) if param is not None]
        # A tensor that is missing may only be swapped out for now, as FSDP's are during forward.
        if len(holding) == len(tensors):
            self._complete[optimizer] = (tensors, watched, holding)
        return holding

    def unheld(self) -> list[Param]:
        """The trainable parameters of trained models that no optimizer has."""
        held = {param for optimizer in list(self._run.optimizers) for param in self.of(optimizer)}
        if len(held) == len(self._models.parameters()):
            return []
        trained = (root for root in self._run.roots if root.trained)
        return [
            param for root in trained for param in root.parameters if param not in held and param.trainable
        ]
