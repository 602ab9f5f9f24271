"""Watches a library that keeps gradients and updates to itself. Its integration says where to look."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from hyperhooks._torch.tracing import is_compiling, transparent
from hyperhooks.events.keepers import KEEPERS, Keeper
from hyperhooks.events.loop import StageInput
from hyperhooks.runtime.kept_updates import after_kept_update, before_kept_update
from hyperhooks.runtime.patching import observe
from hyperhooks.runtime.probes.backward import Seeds, observe_backward
from hyperhooks.runtime.variables import instances_in_scope

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


@transparent
def _note_arrival(reached: set[int], key: int, gradient: Tensor | None) -> None:
    if gradient is not None and not is_compiling():
        reached.add(key)


class Library:
    """What an integration's `install(library, module)` is given."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._keepers: dict[int, Keeper] = {}
        """By the id of the library's object."""
        self._kinds: dict[type, Callable[[Any], Keeper]] = {}
        self._handles: list[Any] = []
        self._scaling = 0
        runtime.steps.before_first_step.append(self._prepare)
        runtime.updates.before_backward.append(self._before_backward)
        runtime.on_stop(self._forget_all)

    def keeps(self, kind: type, make_keeper: Callable[[Any], Keeper]) -> None:
        """Each object of this class gets a keeper."""
        self._kinds[kind] = make_keeper
        updates = self._runtime.updates

        def before(made: Any, /, *_: Any, **__: Any) -> Any:
            updates.in_library = True  # it may step once on zeros, to make the optimizer's state
            return [made]

        def after(made: list[Any], _: None) -> None:
            self._leave_library()
            self._adopt(made)

        observe(self._runtime, kind, "__init__", before, after, self._leave_library)

    def updates_in(self, kind: type, method: str, holders: Callable[[Any], Sequence[Any]]) -> None:
        """This method makes one update, or skips it, for the objects that `holders` finds in its receiver."""
        updates = self._runtime.updates

        def before(receiver: Any, /, *_: Any, **__: Any) -> Any:
            self._runtime.calls.close_lenses()
            self._remove_hooks()
            keepers = self._adopt(holders(receiver))
            return before_kept_update(updates, keepers) or None

        observe(self._runtime, kind, method, before, partial(after_kept_update, updates), self._leave_library)

    def runs_backward_in(self, owner: Any, function: str, seeds: Callable[..., Seeds]) -> None:
        """This function calls the autograd engine directly. `seeds` is given its arguments."""
        observe_backward(self._runtime, owner, function, seeds)

    def before(self, owner: Any, function: str, listener: Callable[..., None]) -> None:
        observe(self._runtime, owner, function, listener)

    def receives(self, value: Any) -> None:
        """The next call of a model gets this from the stage before, but not as an argument."""
        self._runtime.emit(StageInput(*self._runtime.steps.stamp(), value))

    def scales_next_backward(self, holder: Any, /, *_: Any, **__: Any) -> None:
        """Each of several such objects may have a loss scale of its own."""
        self._scaling = id(holder)

    def loss_scale(self) -> Tensor | float | None:
        keepers = [self._keepers[self._scaling]] if self._scaling in self._keepers else self._keepers.values()
        scales = (keeper.loss_scale() for keeper in keepers if keeper.trained)
        return next((scale for scale in scales if scale is not None), None)

    def _leave_library(self, _: object = None) -> None:
        self._runtime.updates.in_library = False

    def _adopt(self, holders: Sequence[Any]) -> list[Keeper]:
        for holder in holders:
            makers = (make for kind, make in self._kinds.items() if isinstance(holder, kind))
            if id(holder) not in self._keepers and (make := next(makers, None)) is not None:
                keeper = self._keepers[id(holder)] = make(holder)
                weakref.finalize(holder, self._forget, id(holder)).atexit = False
                keeper.trained = {id(tensor) for group in keeper.groups() for tensor in group}
                self._runtime.run.is_pipelined |= keeper.is_pipeline_stage
                KEEPERS.update(dict.fromkeys(map(id, keeper.parameters()), keeper))
                if (optimizer := keeper.optimizer()) is not None:
                    KEEPERS[id(optimizer)] = keeper
                    self._runtime.updates.register(optimizer)
                    self._runtime.steps.wake_reasons.add("optimizer")
        return [self._keepers[id(holder)] for holder in holders if id(holder) in self._keepers]

    def _prepare(self) -> None:
        if self._kinds and not self._keepers:  # they may be older than hyperhooks
            self._adopt(instances_in_scope(tuple(self._kinds)))
        for keeper in [keeper for keeper in self._keepers.values() if keeper.hidden]:
            for param in self._runtime.models.parameters():
                if id(param.tensor) in keeper.trained:
                    param.root.hidden_gradients = keeper.hidden

    def _before_backward(self) -> None:
        """A buffer of zeros does not tell whether a gradient came, so a hook waits for each one's first."""
        if (scale := self.loss_scale()) is not None:
            self._runtime.updates.use_scale(scale)
        for keeper in () if self._handles else list(self._keepers.values()):
            for group in keeper.groups() if len(keeper.reached) < len(keeper.trained) else ():
                self._handles += [
                    tensor.register_hook(partial(_note_arrival, keeper.reached, id(tensor)))
                    for tensor in group
                    if id(tensor) not in keeper.reached and tensor.requires_grad
                ]

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _forget(self, key: int) -> None:
        keeper = self._keepers.pop(key, None)
        for kept in [kept for kept, other in list(KEEPERS.items()) if other is keeper]:
            del KEEPERS[kept]

    def _forget_all(self) -> None:
        self._remove_hooks()
        for key in list(self._keepers):
            self._forget(key)
