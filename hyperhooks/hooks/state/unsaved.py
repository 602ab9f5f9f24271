"""Parameters that an optimizer has changed, but that no saved file holds."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Callable, Iterable, Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from hyperhooks._torch.modules import buffer_table, is_built, parts_in
from hyperhooks.collector.context import Context
from hyperhooks.events import AfterUpdate, BeforeUpdate, Event, Hook, Root, Wake
from hyperhooks.events.model import unwrap
from hyperhooks.events.optimizers import held_by
from hyperhooks.events.state import Entry, Scope, StateSaved
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.naming import common_owner, listed
from hyperhooks.hooks.state.holdings import UpdateSpan, Weight, find_holdings
from hyperhooks.hooks.state.omissions import Checkpoint, excuses, full_name
from hyperhooks.hooks.state.slots import Slot
from hyperhooks.tensors.fingerprints import fingerprints_of
from hyperhooks.tensors.unwrap import is_lazy
from hyperhooks.trace.parts import at

CHECK = "trained-but-not-saved"
NOT_SAVED = Code(CHECK, Severity.WARNING, "after a reload, this part is back at its initial weights.")


class UnsavedHook(Hook):
    def __init__(self, scope: Scope, saves_of_other_threads: Callable[[], Iterable[StateSaved]]) -> None:
        self._saves_of_other_threads = saves_of_other_threads
        self._scope = scope
        self._in_models: dict[Slot, Weight] = {}
        self._by_tensor: dict[int, Weight] = {}
        self._bare: dict[int, Weight] = {}
        """Tensors that only an optimizer and a variable hold, by id."""
        self._spans: weakref.WeakKeyDictionary[Optimizer, UpdateSpan] = weakref.WeakKeyDictionary()
        self._by_hand: UpdateSpan | None = None
        self._surveyed: set[UpdateSpan] = set()
        self._open: Checkpoint | None = None
        self._last: Checkpoint | None = None
        self._checkpoints = 0
        self._files: set[str] = set()
        self._reported: set[Weight] = set()

    def on_wake(self, event: Wake, context: Context) -> None:
        if event.reasons != {"evaluation"}:
            self._surveyed.clear()
        if not self.checks and context.run.rank == 0:
            # Only now, since the other ranks may rightly save nothing.
            self.checks = (CHECK,)
            context.skip("no weights were saved while the run was watched")

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        now = context.run.backwards
        span = self._spans.setdefault(event.optimizer, UpdateSpan(now, now))
        if span not in self._surveyed:
            self._survey({id(tensor): tensor for tensor in held_by(event.optimizer)}, span, context)
        span.last = now

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        if event.optimizer is None and self._by_hand not in self._surveyed:
            self._by_hand = self._by_hand or UpdateSpan(context.run.backwards, context.run.backwards)
            tensors = (param.tensor for param in event.parameters)
            self._survey(
                {id(tensor): tensor for tensor in tensors if tensor is not None}, self._by_hand, context
            )

    def _survey(self, tensors: dict[int, Tensor], span: UpdateSpan, context: Context) -> None:
        """Fingerprint what has not been seen before, and note who trains it."""
        run = context.run
        if not self._surveyed or not tensors.keys() <= self._by_tensor.keys():
            self._survey_models(run.roots)
            self._by_tensor = {id(slot.tensor): weight for slot, weight in self._in_models.items()}
        self._surveyed.add(span)
        bare = {key: tensor for key, tensor in tensors.items() if tensor.requires_grad}
        for key in bare.keys() & self._by_tensor.keys():
            self._by_tensor[key].optimizer = span
            del bare[key]
        names = {id(value): name for name, value in self._scope().items()} if bare else {}
        new = [key for key in bare if key in names and key not in self._bare]
        for key, first in zip(new, fingerprints_of(bare[key] for key in new), strict=True):
            self._bare[key] = Weight(names[key], key, tuple(bare[key].shape), first, optimizer=span)
            self._bare[key].may_be_table = bare[key].dim() == 2

    def _survey_models(self, roots: list[Root]) -> None:
        self._in_models = {slot: w for slot, w in self._in_models.items() if slot.owner() is not None}
        new = {
            slot: (param, tensor)
            for root in roots
            for param in root.parameters
            if (owner := param.owner()) is not None and (tensor := param.tensor) is not None
            if (slot := Slot.of(owner, param.key)) not in self._in_models and not is_lazy(tensor)
        }
        fingerprints = fingerprints_of(tensor for _, tensor in new.values())
        for (slot, (param, tensor)), first in zip(new.items(), fingerprints, strict=True):
            weight = self._in_models[slot] = Weight(param.name, id(param.root), tuple(tensor.shape), first)
            weight.may_be_table = tensor.dim() == 2 and not isinstance(slot.owner(), nn.Linear)

    def _live(self, roots: list[Root]) -> Iterator[tuple[Weight, Tensor]]:
        """What is still part of a model: a merged adapter is not."""
        variables = self._scope() if len(roots) > 1 or self._bare else {}
        labels = {
            id(unwrap(value)): name for name, value in reversed(list(variables.items())) if is_built(value)
        }
        for root in roots:
            model = root.module
            present = set(map(id, parts_in(model))) if model is not None else set()
            label = labels.get(id(model), root.kind) if len(roots) > 1 else ""
            for param in root.parameters:
                owner, tensor = param.owner(), param.tensor
                weight = self._in_models.get(Slot.of(owner, param.key)) if owner is not None else None
                if weight is not None and tensor is not None and id(owner) in present:
                    weight.name, weight.model, weight.label = param.name, id(root), label
                    yield weight, tensor
        held = [tensor for optimizer in list(self._spans) for tensor in held_by(optimizer)]
        for value in (*variables.values(), *held) if self._bare else ():
            if id(value) in self._bare and issubclass(type(value), Tensor):
                yield self._bare[id(value)], value

    def on_state_saved(self, event: StateSaved, context: Context) -> None:
        known = [*self._in_models.values(), *self._bare.values()]
        if self._checkpoints and all(weight.saved or weight.optimizer is None for weight in known):
            return
        if event.path:
            self._files.add(event.path)
        contents = event.contents()
        widths = {size for weight in known for size in weight.shape[-1:]}
        sizes = {math.prod(weight.shape) for weight in known}
        shapes = [entry.shape or () for entry in contents.weights]
        has_weights = any(math.prod(shape) in sizes for shape in shapes)
        if not (
            has_weights or contents.optimizers or any(widths.intersection(shape[-1:]) for shape in shapes)
        ):
            return
        checkpoint = self._open = self._open or Checkpoint(event.step, None)
        checkpoint.optimizers += contents.optimizers
        checkpoint.moments.update(entry.shape for entry in contents.moments)
        # Pickle saves each tensor by itself, and all of them at one moment.
        if has_weights and not (checkpoint.weights and event.kind == "other"):
            live = dict(self._live(context.run.roots))
            for weight, now in zip(live, fingerprints_of(live.values()), strict=True):
                weight.now = now
            checkpoint.weights = list(live) or checkpoint.weights
        found = find_holdings(contents, checkpoint.weights)
        for weight in found.held:
            weight.saved |= weight.trained
        checkpoint.widths |= found.widths
        foreign = _without_buffers(found.foreign, context.run.roots)
        checkpoint.foreign += foreign if contents.complete else ["a part too large to go through"]
        if event.kind != "other" and (found.held or found.stale):
            checkpoint.held |= found.held
            checkpoint.stale |= found.stale
            checkpoint.evidence += found.evidence + len(found.stale)
            checkpoint.paths += [event.path] if event.path else []
            checkpoint.source = checkpoint.source or event.source

    def on_step_start(self, event: Event, context: Context) -> None:
        checkpoint = self._close(context)
        if checkpoint is None:
            return
        # A later save may still hold the rest, so a short run is judged at its end.
        steps, count = context.run.steps, self._checkpoints
        if (count >= 3 or steps >= 100) if checkpoint.optimizers else (count >= 3 and steps >= 1000):
            self._judge(checkpoint, context, last=False)
        elif all(weight.saved for weight in checkpoint.weights if weight.trained):
            context.passed(CHECK)
        else:
            context.skip("a checkpoint lacks a trained part, which a later save may still hold", CHECK)

    def on_run_end(self, event: Event, context: Context) -> None:
        self._close(context)
        if self._last is not None:
            self._judge(self._last, context, last=True)

    def _close(self, context: Context) -> Checkpoint | None:
        for save in self._saves_of_other_threads():
            self.on_state_saved(save, context)
        checkpoint, self._open = self._open, None
        if checkpoint is None:
            return None
        if self.checks:  # a pass or a finding for this checkpoint replaces this
            context.blind("no saved file has trained parameters in a form that could be recognised", CHECK)
        if checkpoint.evidence < 2 or not any(w.trained for w in checkpoint.weights):
            return None
        if not any(weight.trained for weight in checkpoint.held):
            # With none of the trained weights, it is a checkpoint only if it has the rest as they were.
            untouched = [w for w in checkpoint.held if not w.changed and w.now and w.now.constant is None]
            if self._checkpoints or not (untouched or checkpoint.stale):
                return None
        else:
            self._checkpoints += 1
        self._last = checkpoint
        return checkpoint if self._checkpoints else None

    def _judge(self, checkpoint: Checkpoint, context: Context, last: bool) -> None:
        lacking = [w for w in checkpoint.weights if w.trained and not w.saved and w not in self._reported]
        excused = excuses(lacking, checkpoint, context.run, self._files) if lacking else {}
        forgotten = [weight for weight in lacking if weight not in excused]
        if forgotten:
            self._reported.update(forgotten)
            context.report(_describe(forgotten, checkpoint, None), CHECK)
        elif excused and last:
            context.report(_describe(list(excused), checkpoint, next(iter(excused.values()))), CHECK)
        context.passed(CHECK)


def _without_buffers(entries: list[Entry], roots: list[Root]) -> list[str]:
    """Their keys. A buffer, such as a causal mask, is no parameter either, but nothing was merged into it."""
    modules = (module for root in roots for _, module in root.named_modules()) if entries else ()
    buffers = {
        (key, tuple(tensor.shape))
        for module in modules
        for key, tensor in buffer_table(module).items()
        if tensor is not None and not is_lazy(tensor)
    }
    return [entry.key for entry in entries if (entry.key.rpartition(".")[2], entry.shape) not in buffers]


def _describe(weights: list[Weight], checkpoint: Checkpoint, excuse: str | None) -> Finding:
    names = list(map(full_name, weights))
    files = list(dict.fromkeys(map(os.path.basename, checkpoint.paths)))
    held = sum(weight.trained for weight in checkpoint.held)
    message = (
        f"Training has changed {listed(names)}, but no saved file holds the new values.\n"
        f"The save{at(checkpoint.source)}{f' ({listed(files)})' if files else ''} has "
        f"{held:,} of the {sum(weight.trained for weight in checkpoint.weights):,} trained tensors."
    )
    if checkpoint.stale.intersection(weights):
        message += " It has these under their names, but with the values from before training."
    return NOT_SAVED.finding(
        f"{message}\nThis may be meant: {excuse}." if excuse else message,
        severity=Severity.INFO if excuse else Severity.WARNING,
        phase="save",
        owner_fqn=common_owner(names) or names[0],
        facts={
            "parameters": names[:40],
            "count": len(names),
            "files": files[:8],
            "source": checkpoint.source,
        },
        remediation="save every parameter that is trained. With PEFT, list the module in `modules_to_save`.",
    )
