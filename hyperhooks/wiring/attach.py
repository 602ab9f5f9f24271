"""Watching a run from code."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from hyperhooks.config import switch
from hyperhooks.events import Hook, TrainerFacts
from hyperhooks.events.ending import is_failure, is_interactive, status_after
from hyperhooks.events.model import unwrap
from hyperhooks.findings import NO_TRAINING, Check, Finding, Lapse, TrainingFault, Verdict, verdict_of
from hyperhooks.rules import Rule
from hyperhooks.runtime.holdings import inner_optimizer
from hyperhooks.wiring import session as sessions
from hyperhooks.wiring.exit_status import fail_at_exit
from hyperhooks.wiring.older_optimizers import OlderOptimizers
from hyperhooks.wiring.session import Session
from hyperhooks.wiring.settings import Choice, load_settings

Plugin = Rule | Hook | type[Hook] | str | os.PathLike[str]

_attachments: list[Attachment] = []


class Attachment:
    """What `attach` returns: the run's findings and checks so far, and the way to end it."""

    def __init__(self, session: Session | None, hooks: list[Hook], kinds: set[str]) -> None:
        self._session = session
        self._hooks = hooks
        self._kinds = kinds
        self._in_block = False
        self._progress = self._read_progress()

    def _read_progress(self) -> object:
        session = self._session
        return session and (session.runtime.steps.started, session.run.backwards)

    def _is_superseded(self, kinds: set[str]) -> bool:
        """A notebook cell that is run again starts a new run, in place of the one that it left open."""
        same_model = not (kinds and self._kinds) or bool(kinds & self._kinds)
        return same_model and not self._in_block and self._read_progress() != self._progress

    @property
    def findings(self) -> list[Finding]:
        return [] if self._session is None else self._session.collector.findings

    @property
    def checks(self) -> list[Check]:
        return [] if self._session is None else self._session.collector.checks

    @property
    def verdict(self) -> Verdict:
        """As far as the run has got."""
        return verdict_of(self.findings, self.lapses)

    @property
    def lapses(self) -> list[Lapse]:
        return [NO_TRAINING] if self._session is None else self._session.collector.lapses

    @property
    def path(self) -> Path | None:
        """The run directory, once there is one."""
        return None if self._session is None else self._session.collector.path

    def __fspath__(self) -> str:
        if self.path is None:
            raise FileNotFoundError("hyperhooks has written no record of this run")
        return str(self.path)

    def follow(self, trainer: TrainerFacts | None) -> None:
        """For integrations: number the steps as this trainer does."""
        if self._session is not None and trainer is not None:
            self._session.run.trainer = trainer

    def close(self, error: BaseException | None = None) -> None:
        """Detach. The run ends with its last attachment, or with the process if the variable started it."""
        session = self._session
        if session is None or self not in _attachments:
            return
        _attachments.remove(self)
        if session.closed:
            return
        if session.from_variable or any(other._session is session for other in _attachments):
            session.leave(self._hooks, may_raise=not is_failure(error))
        else:
            session.close(status_after(error))

    def __enter__(self) -> Attachment:
        self._in_block = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(error)

    def __repr__(self) -> str:
        return f"<hyperhooks: {self.verdict}, {len(self.findings)} findings, record at {self.path}>"

    def _repr_html_(self) -> str | None:
        """For a notebook: the run as far as it has got."""
        if self._session is None or self.path is None:
            return None
        from hyperhooks.report.notebook.run import ShownRun

        if not self._session.closed:
            self._session.runtime.shield(self._session.collector.flush)
        return ShownRun(self.path)._repr_html_()


def _each(value: Any, kind: type, what: str) -> list[Any]:
    if isinstance(value, Mapping):
        value = value.values()
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, (kind, str)) else [value]
    for item in items:
        if item is not None and not isinstance(item, kind):
            raise TypeError(
                f"hyperhooks.attach: {what} must be a {kind.__name__} or several, not {item!r:.80}."
            )
    return [item for item in items if item is not None]


def attach(
    model: Module | Iterable[Module] | None = None,
    optimizer: Optimizer | Iterable[Optimizer] | None = None,
    hooks: Hook | Iterable[Hook] | None = None,
    *,
    plugins: Plugin | Iterable[Plugin] | None = None,
    config: Choice = None,
    strict: bool | str | None = None,
    dir: str | os.PathLike[str] | None = None,
) -> Attachment:
    """Watch these models and optimizers; with no model, all that the process trains.

    `hooks` take the place of the default hooks, while `plugins` are added to them. `config` is what
    `HYPERHOOKS` takes, or a mapping of config keys. Use the result in a `with` block, or leave it open until
    `close()` or the process's end.
    """
    models = _each(model, Module, "`model`")
    optimizers = [inner_optimizer(item) for item in _each(optimizer, Optimizer, "`optimizer`")]
    own_hooks = _each(hooks, Hook, "`hooks`")
    if switch() == "0":
        return Attachment(None, [], set())
    settings = load_settings(config, strict=strict, dir=dir)
    added = load_settings({"plugins": plugins}).plugins
    settings = settings.model_copy(update={"plugins": [*settings.plugins, *added]})
    kinds = {type(unwrap(item)).__name__ for item in models}
    for earlier in [earlier for earlier in reversed(_attachments) if earlier._is_superseded(kinds)]:
        try:
            earlier.close()
        except TrainingFault:  # the earlier run's fault must not stop the new one
            if not is_interactive():
                fail_at_exit()
    session = sessions.start_from_variable() if switch() else sessions.current()
    if session is None:
        session = Session(settings)
        session.start(defaults=hooks is None)
    else:
        own_hooks = session.join(settings, defaults=hooks is None) + own_hooks
    session.add_hooks(own_hooks)
    session.runtime.shield(_watch, session, models, optimizers)
    _attachments.append(Attachment(session, own_hooks, kinds))
    return _attachments[-1]


def _watch(session: Session, models: list[Module], optimizers: list[Optimizer]) -> None:
    runtime = session.runtime
    session.run.discovers |= not models
    for model in models:
        runtime.models.watch(model)
    runtime.given_optimizers.update(map(id, optimizers))
    were_given = bool(optimizers)
    if not (were_given or session.from_variable):
        session.older_optimizers = session.older_optimizers or OlderOptimizers(runtime)
        optimizers = session.older_optimizers.find()
    for optimizer in optimizers:
        facts = runtime.updates.register(optimizer)
        facts.left_over = not were_given and optimizer in sessions.used_before
