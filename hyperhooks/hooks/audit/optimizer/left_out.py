"""Tells why parts that have gradients and never change are outside every optimizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from torch.optim import Optimizer

from hyperhooks.events import Param, RunState
from hyperhooks.events.optimizers import held_by, held_ids
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.optimizer.holdings import gradient_of, name_of, source_of
from hyperhooks.hooks.audit.parts import Part, about, describe, in_train_mode, parts_of, shapes_of, size_of
from hyperhooks.hooks.audit.weights import checksum
from hyperhooks.tensors.unwrap import is_distributed

_SYMPTOMS = ("adapter-refrozen", "zero-gradient")
NOT_IN_OPTIMIZER = Code(
    "param-not-in-optimizer",
    Severity.ERROR,
    "this part keeps its initial weights while the rest of the model learns around it.",
    explains=_SYMPTOMS,
)
DETACHED = Code(
    "optimizer-detached-by-wrapper",
    Severity.ERROR,
    "step() changes none of the tensors that the forward pass uses, so the loss stays flat.",
    explains=(*_SYMPTOMS, NOT_IN_OPTIMIZER.slug),
)


class LeftOut:
    """Made just before `optimizer` steps."""

    def __init__(self, parts: list[Part], optimizer: Optimizer, run: RunState) -> None:
        self._parts, self._optimizer, self._run = parts, optimizer, run
        self._parameters = [param for part in parts for param in part.parameters]
        tensors, held = held_by(optimizer), held_ids(run)
        # An optimizer with no gradient at all may hold a model that the loop has put aside for a copy.
        is_fed = any(gradient_of(tensor) is not None for tensor in tensors)
        roots = [
            root
            for root in run.roots
            if (is_fed and root.trained) or any(param.gradient is not None for param in root.parameters)
        ]
        used = {id(param.tensor): param for root in roots for param in root.parameters}
        self._trained = [param for key, param in used.items() if key in held and param.trainable]
        foreign = [tensor for tensor in tensors if id(tensor) not in used]
        self._stale = [tensor for tensor in foreign if gradient_of(tensor) is None]
        self._bare = [tensor for tensor in foreign if gradient_of(tensor) is not None]

    def finding(self, once_frozen: Collection[Param], trains_own_branch: bool) -> Finding | None:
        """With `trains_own_branch`, some trained layer takes nothing from these parts."""
        if self._bare and sum(tensor.numel() for tensor in self._bare) == size_of(self._parameters):
            return self._judge_masters()
        stale = f"holds {len(self._stale):,} tensors that the model no longer uses"
        if self._stale and self._is_wrapped():
            return self._detached(stale)
        if self._stale and (not self._trained or self._was_replaced()):
            cause = f"It {stale}, so they were replaced after it was made."
            return self._not_held(self._parameters, Severity.ERROR, cause)
        if unfrozen := [param for param in self._parameters if param in once_frozen]:
            return self._not_held(unfrozen, Severity.ERROR, "They were unfrozen after it was made.")
        suspects = [param for part in self._parts if not self._is_fixture(part) for param in part.parameters]
        if suspects and not self._trains_only_a_head(suspects, trains_own_branch):
            return self._not_held(suspects, Severity.WARNING, "")
        return self._not_held(self._parameters, Severity.INFO, "That may be meant as a way to freeze them.")

    def _judge_masters(self) -> Finding | None:
        """The optimizer steps copies, as for float32 master weights. Are they ever copied back?"""
        for master, param in list(zip(self._bare, self._parameters, strict=False))[-4:]:
            tensor = param.tensor
            if tensor is None or tensor.shape != master.shape:
                return None
            if checksum(master.detach().to(tensor.dtype)) != checksum(tensor):
                return self._detached("steps copies of the weights, which are never copied back")
        return None

    def _is_wrapped(self) -> bool:
        tensors = [param.tensor for param in self._parameters]
        is_sharded = any(
            is_distributed(t) or type(t).__name__ == "FlatParameter" for t in tensors if t is not None
        )
        if is_sharded and not any(map(is_distributed, self._stale)):
            return True
        whole = any(len(part.parameters) == len(part.root.parameters) for part in self._parts)
        several = len({param.part for param in self._parameters}) > 1
        return not self._trained and not self._bare and (whole or several)

    def _was_replaced(self) -> bool:
        """Other stale tensors, such as those of a head that has not had its turn yet, prove nothing."""
        ranks = Counter(tensor.dim() for tensor in self._stale)
        return not Counter(map(len, shapes_of(self._parameters))) - ranks

    def _is_fixture(self, part: Part) -> bool:
        """A teacher, a perceptual loss or a target network, which the script just did not freeze."""
        if not in_train_mode(part.parameters):
            return in_train_mode(self._trained)
        shapes = shapes_of(part.parameters)
        return not part.name and any(shapes_of(p.parameters) == shapes for p in parts_of(self._trained))

    def _trains_only_a_head(self, left_out: list[Param], trains_own_branch: bool) -> bool:
        """Or only biases, a prompt or an input. Nobody forgets most of a model."""
        trained = self._trained
        if not trained:
            return bool(self._bare)
        share = size_of(trained) / size_of(left_out)
        one_model = len({param.root for param in (*left_out, *trained)}) == 1
        count = len(trained) + len(self._bare)
        if len(left_out) < count or (trains_own_branch and one_model and share > 0.05 and count > 1):
            return False
        order = {param: index for root in self._run.roots for index, param in enumerate(root.parameters)}
        comes_first = max(map(order.__getitem__, left_out)) < min(map(order.__getitem__, trained))
        return share < 0.5 or (comes_first and len(left_out) >= 2 * count)

    def _detached(self, what: str) -> Finding:
        return DETACHED.finding(
            f"{name_of(self._optimizer, self._run)} {what}. Gradients go to {describe(self._parameters)}, "
            "whose weights never change.",
            phase="update",
            remediation="make the optimizer after the model is wrapped, sharded, copied or loaded with "
            "assign=True.",
            **about(self._parameters, source=source_of(self._optimizer, self._run), stale=len(self._stale)),
        )

    def _not_held(self, parameters: list[Param], severity: Severity, cause: str) -> Finding:
        return NOT_IN_OPTIMIZER.finding(
            f"Gradients reach {describe(parameters)}, but these weights never change: they are not in "
            f"{name_of(self._optimizer, self._run)}, nor in any other optimizer.\n{cause}".strip(),
            severity=severity,
            phase="update",
            remediation="make the optimizer last, or call add_param_group(). To freeze a part, call "
            "requires_grad_(False) on it.",
            **about(parameters, source=source_of(self._optimizer, self._run)),
        )
