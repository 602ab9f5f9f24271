"""Fans each event out to the hooks, and keeps their failures away from training."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from hyperhooks._torch import Unavailable
from hyperhooks._torch.autograd import set_grad_enabled
from hyperhooks._torch.modes import dispatch_modes_set_aside, has_dispatch_modes, no_function_modes
from hyperhooks.collector import Collector
from hyperhooks.collector.context import Context, Rerunner
from hyperhooks.events import Detail, Event, Hook, Mode, RunEnd, Wake
from hyperhooks.events.compiled import Recomputation
from hyperhooks.events.hook import DETAIL_OF_HANDLER
from hyperhooks.events.loop import REPLAY
from hyperhooks.findings import TrainingFault
from hyperhooks.tensors.gpu.launch import launch_waiting, waiting

Subscribers = list[tuple[Callable[[Any, Context], None], Context]]

_ABOUT_THE_LOOP = ("on_wake", "on_step_start", "on_step_end", "on_after_update")
_is_grad_enabled = torch.is_grad_enabled


class _SubscriberTable(dict[tuple[str, Mode], Subscribers]):
    """By handler and mode. An entry is worked out when it is first asked for."""

    def __init__(self, find: Callable[[str, Mode], Subscribers]) -> None:
        self._find = find

    def __missing__(self, key: tuple[str, Mode]) -> Subscribers:
        found = self[key] = self._find(*key)
        return found


class Dispatcher:
    def __init__(self, collector: Collector, rerunner: Rerunner) -> None:
        self._collector = collector
        self._rerunner = rerunner
        self._lost: dict[str, Unavailable] = {}
        self._contexts: list[Context] = []
        self._wanted: dict[Mode, dict[Context, Detail]] = {mode: {} for mode in Mode}
        self._rows = collector.rows
        self.subscribers = _SubscriberTable(self._find_subscribers)
        self._forget_subscribers = self.subscribers.clear

    def add(self, hook: Hook) -> None:
        if all(context.hook is not hook for context in self._contexts):
            self._collector.ledger.declare(hook.checks)
            self._contexts.append(Context(self._collector, hook, self._forget_subscribers, self._rerunner))
            self._forget_subscribers()
            self._drop_deprived()

    def lose(self, events: Iterable[type[Event]], error: Unavailable) -> None:
        """This torch cannot give these events. A hook that took their absence at its word would be wrong."""
        self._lost.update((event.handler, error) for event in events)
        self._drop_deprived()

    def _drop_deprived(self) -> None:
        for handler, error in self._lost.items():
            for context in self._contexts:
                if getattr(context.hook, handler, None) and handler not in context.hook.optional:
                    self._drop(context, error)

    def withdraw_awake(self, reason: str) -> None:
        for context in self._contexts:
            if not context.asleep:
                context.withdraw(reason)

    def finish(self, event: RunEnd, hooks: list[Hook] | None = None) -> None:
        """Give these hooks, or all, their last event."""
        leaving = [c for c in self._contexts if hooks is None or any(c.hook is hook for hook in hooks)]
        self._contexts = [context for context in self._contexts if context not in leaving]
        self._forget_subscribers()
        self.emit(event, [(handler, c) for c in leaving if (handler := getattr(c.hook, event.handler, None))])

    @contextlib.contextmanager
    def only(self, listener: Hook | None) -> Iterator[None]:
        """For the length of a replay, `listener` alone hears events."""
        outer = self._contexts
        self._contexts = []
        if listener is not None:
            self._contexts.append(
                Context(self._collector, listener, self._forget_subscribers, self._rerunner)
            )
        self._forget_subscribers()
        try:
            yield
        finally:
            self._contexts = outer
            self._forget_subscribers()

    @contextlib.contextmanager
    def recomputing(self, recomputation: Recomputation) -> Iterator[None]:
        """Only the hooks that want `Detail.COMPILED` hear of recomputed tensors."""
        self._collector.run.recomputation = recomputation
        self._forget_subscribers()
        try:
            yield
        finally:
            self._collector.run.recomputation = None
            self._forget_subscribers()

    def ask(self, step: int, mode: Mode) -> Detail:
        """What the hooks want of the coming call. Until they are asked again, each gets only that."""
        wanted, total, nothing = {}, Detail.NONE, Detail.NONE
        for context in self._contexts:
            if not context.asleep and (mode in context.hook.modes or mode is REPLAY):
                try:
                    if (detail := context.hook.wants(step, mode)) is not nothing and detail:
                        wanted[context] = detail
                        total |= detail
                except Exception as error:
                    self._drop(context, error)
        if wanted != self._wanted[mode]:
            self._wanted[mode] = wanted
            self._forget_subscribers()
        return total

    def _find_subscribers(self, handler: str, mode: Mode) -> Subscribers:
        return [
            (getattr(context.hook, handler), context)
            for context in self._contexts
            if getattr(context.hook, handler, None) and self._listens(context, handler, mode)
        ]

    def _listens(self, context: Context, handler: str, mode: Mode) -> bool:
        if context.asleep:
            return False
        wanted = self._wanted[mode].get(context, Detail.NONE)
        is_recomputed = self._collector.run.recomputation is not None and handler not in _ABOUT_THE_LOOP
        if is_recomputed and Detail.COMPILED not in wanted:
            return False
        if handler in DETAIL_OF_HANDLER:
            return bool(DETAIL_OF_HANDLER[handler] & wanted)
        return mode in context.hook.modes or mode is REPLAY or handler in ("on_wake", "on_step_start")

    def wake(self, event: Wake) -> None:
        for context in self._contexts:
            context.asleep = False
        self._forget_subscribers()
        self.emit(event)

    def emit(self, event: Event, subscribers: Subscribers | None = None, has_no_modes: bool = False) -> None:
        if subscribers is None:
            subscribers = self.subscribers[event.handler, event.mode]
        if not subscribers:
            return
        if has_dispatch_modes() and not has_no_modes:
            # Under selective checkpointing, a hook's operators would be handed to the model in the recompute.
            with no_function_modes(), dispatch_modes_set_aside():
                return self.emit(event, subscribers, has_no_modes=True)
        self._rows.event_order = self._rows.order
        # The user's modes and tensor subclasses must not hear of a hook's calls.
        with no_function_modes():
            if grad_enabled := _is_grad_enabled():
                set_grad_enabled(False)
            try:
                for handler, context in subscribers:
                    try:
                        handler(event, context)
                        if context.records_together and waiting.measurements:
                            launch_waiting()
                    except TrainingFault:
                        raise
                    except Exception as error:
                        self._drop(context, error)
            finally:
                if grad_enabled or _is_grad_enabled():
                    set_grad_enabled(grad_enabled)

    def _drop(self, context: Context, error: Exception) -> None:
        name = type(context.hook).__name__
        self._contexts = [other for other in self._contexts if other is not context]
        self._forget_subscribers()
        context.give_up(name, error, *context.hook.checks or [name])
