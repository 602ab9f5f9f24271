"""Does the model get, and use, what the data offers it?"""

from __future__ import annotations

import re

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, Param, Root
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence.calls import accepted_by, names_taken
from hyperhooks.hooks.audit.data.evidence.feed import Feed
from hyperhooks.hooks.audit.data.evidence.record import Given, Pass
from hyperhooks.hooks.audit.data.evidence.tokens import comes_in_runs, token_inputs
from hyperhooks.hooks.audit.data.evidence.values import is_dense
from hyperhooks.hooks.audit.data.evidence.watch import PassCheck, Watch
from hyperhooks.hooks.modalities import USUAL_MODALITY_FIELDS, is_given

DROPPED = Code(
    "batch-field-dropped",
    Severity.ERROR,
    "the model trains without this input, and the loss still falls.",
    explains=("tower-never-runs", "no-gradient", "zero-gradient"),
)
_FIELDS_OF_PLACEHOLDER = {
    "image": ("pixel_values", "images", "image"),
    "video": ("pixel_values_videos", "videos", "video"),
    "audio": ("input_features", "input_values", "audio_values", "audios", "audio"),
}
# The loss may take labels outside the model, and whether a mask matters is for the check of attention.
_JUDGED_ELSEWHERE = re.compile("label|target|mask|position|^y$")


def _removed_columns(feed: Feed, context: Context) -> set[str]:
    trainer = context.run.trainer
    return set(trainer.columns) - feed.columns if trainer and feed.columns is not None else set()


def where_lost(name: str, feed: Feed, context: Context) -> str:
    if name in feed.shapes:
        return "The batch has it, but the call leaves it out."
    if name in _removed_columns(feed, context):
        return "The dataset has it, but remove_unused_columns takes it out, since forward does not name it."
    if name in feed.example_names or name in (feed.columns or ()):
        return "The examples have it, but it is lost when they are collated."
    return ""


class DroppedFields(PassCheck):
    checks = ("batch-fields",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._passes = 0
        self._roots: set[Root] = set()
        self._accepted: dict[str, str | None] = {}
        """The names that the models take, each with the line of a call."""
        self._received: set[str] = set()
        self._swallowed: dict[str, str | None] | None = None
        self._with_gradient: set[Param] = set()
        self._ran: set[str | None] = set()
        self._output_shapes: set[tuple[int, ...]] = set()
        self._reported: set[str] = set()

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        self._passes += 1
        self._with_gradient.update(event.norms.parameters)
        self._with_gradient.intersection_update(p for root in context.run.roots for p in root.parameters)
        self._ran |= seen.modules
        self._output_shapes.update(shape[1:] for shape in seen.output_shapes)
        for call in seen.calls:
            self._received.update(name for name, value in call.fields.items() if is_given(value))
            if call.whole and call.root not in self._roots:
                self._roots.add(call.root)
                self._accepted.update(dict.fromkeys(accepted_by(call), call.source))
        if seen.calls and not any(self._has_features(call, seen) for call in seen.calls):
            for tokens in token_inputs(seen)[:1]:
                self._judge_placeholders(seen, tokens.name, tokens.ids, context)
        if seen.calls and seen.calls[0].whole and seen.calls[0].watched:
            unused = [name for name, value in seen.unused.items() if value.is_floating_point()]
            always = unused if self._swallowed is None else self._swallowed.keys() & unused
            self._swallowed = dict.fromkeys(always, seen.calls[0].source)

    def _has_features(self, call: Given, seen: Pass) -> bool:
        """Whether anything came with the ids that could stand for the placeholders."""
        if call.module is None:
            return any(len(shape) > 2 for shape in self.watch.feed.shapes.values())
        return not call.whole or any(
            is_given(value)
            if name in USUAL_MODALITY_FIELDS
            else _is_features(value) and name not in call.grids
            for name, value in call.fields.items()
            if name not in seen.unused
        )

    def _judge_placeholders(self, seen: Pass, ids_name: str, ids: np.ndarray, context: Context) -> None:
        call = seen.calls[0]
        unused = [
            name for name, value in seen.unused.items() if _is_features(value) and name not in call.grids
        ]
        for modality, names in _FIELDS_OF_PLACEHOLDER.items():
            token = next((token for token in self.watch.special[modality] if (ids == token).any()), None)
            known = () if token is None else (*accepted_by(call), *unused)
            name = next((name for name in names if name in known), None)
            if token is None or name is None:
                continue
            lost = where_lost(name, self.watch.feed, context)
            if unused:
                lost = f"The model is given {', '.join(unused)}, but its forward never uses that."
            if comes_in_runs(ids, token) or ((ids == token).any(1).all() and (lost or len(ids) > 3)):
                message = (
                    f"{ids_name} holds {modality} tokens (id {token}), but {name} never takes their place."
                )
                self._report(name, f"{message}\n{lost}".rstrip(), call.source, Severity.ERROR, context)
                self._reported.update(unused)

    def conclude(self, context: Context) -> None:
        if self._roots:
            context.passed()
            self._judge_missing(context)
            self._judge_swallowed(context)
        elif self._passes:
            context.blind("the model itself was not called, only its parts or a compiled function")
        self._roots, self._accepted = set(), {}

    def _judge_missing(self, context: Context) -> None:
        feed = self.watch.feed
        offered = {*feed.example_names, *feed.shapes, *_removed_columns(feed, context)}
        for name in sorted((offered & self._accepted.keys()) - self._received):
            tail = feed.shapes.get(name, ())[1:]
            # It may go to another model, or be the target that the output is compared with.
            if _JUDGED_ELSEWHERE.search(name) or (
                tail and tail in self.watch.argument_shapes | self._output_shapes
            ):
                continue
            if name in USUAL_MODALITY_FIELDS:
                matters = self._received.isdisjoint(USUAL_MODALITY_FIELDS) or self._has_idle_tower()
            else:
                matters = name != "token_type_ids" and self._has_idle_tower()
            message = f"The model takes {name}, but got it in none of its first passes."
            message += f"\n{where_lost(name, feed, context)}"
            self._report(name, message, self._accepted[name], self._grade(matters), context)

    def _judge_swallowed(self, context: Context) -> None:
        for name, source in (self._swallowed or {}).items():
            if name in USUAL_MODALITY_FIELDS:
                modules = (module for root in self._roots for _, module in root.named_modules())
                matters = self._has_idle_tower() or any(name in names_taken(module) for module in modules)
            else:
                matters = name in self._accepted and self._has_idle_tower()
            if (matters or name in self._accepted) and not _JUDGED_ELSEWHERE.search(name):
                message = f"The model is given {name}, but its forward never uses it."
                self._report(name, message, source, self._grade(matters), context)

    def _has_idle_tower(self) -> bool:
        """Whether trainable modules never ran. A pooler that runs and feeds no loss is none."""
        return any(
            param.trainable
            and param not in self._with_gradient
            and param.name.rpartition(".")[0] not in self._ran
            for root in self._roots
            for param in root.parameters
        )

    def _grade(self, matters: bool) -> Severity:
        return Severity.WARNING if matters and self._passes > 1 else Severity.INFO

    def _report(
        self, name: str, message: str, source: str | None, severity: Severity, context: Context
    ) -> None:
        if name in self._reported:
            return
        self._reported.add(name)
        finding = DROPPED.finding(
            f"{message}\nThe model is called from {source}.",
            severity=severity,
            phase="data",
            owner_fqn=name,
            facts={"field": name, "source": source},
            remediation=f"carry {name} through the dataset, the collator and every forward on the way.",
        )
        context.report(finding)


def _is_features(value: object) -> bool:
    return is_dense(value) and value.is_floating_point() and value.dim() > 1
