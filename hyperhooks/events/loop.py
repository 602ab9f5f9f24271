"""The events of a training loop. `RootCall` goes to a hook's `on_root_call`, and so on.

Hooks share an event, and its tensors are the run's own. Change neither, and keep no tensor past the step.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer
    from torch.utils.data import DataLoader

    from hyperhooks.events.detail import Detail
    from hyperhooks.events.model import Param, Root
    from hyperhooks.events.norms import GradientNorms


class Mode(str, Enum):
    TRAIN = "train"
    EVAL = "eval"
    """A pass that nothing is learnt from: validation, generation, a teacher under `no_grad`."""
    RECOMPUTE = "recompute"
    """A pass that is run again, by activation checkpointing or by an optimizer's line search."""
    REPLAY = "replay"


# For code that runs for every module: reading a member of an enum costs as much as a call.
TRAIN, RECOMPUTE, REPLAY = Mode.TRAIN, Mode.RECOMPUTE, Mode.REPLAY


@dataclass(eq=False, slots=True)
class Call:
    """One call into a model from outside it. It holds no tensor, so it is safe to keep."""

    root: Root
    name: str
    """Empty for the model itself; a part's name where the loop or a `training_step` calls the parts."""
    mode: Mode
    micro: int
    count: int
    """How often it was called before in this micro-batch."""
    grad_enabled: bool
    doubtful: bool
    """In eval mode with grad on. That is training only if a gradient comes back; see `reached`."""
    detail: Detail
    """The costly events that this call gives. Less than was asked for where they could do harm."""
    reached: bool = False
    """Whether a gradient has come back to its output."""
    spans: list[tuple[int, int, int]] = field(default_factory=list)
    """For each module that has returned in a training call: the range of its autograd nodes, and its id."""

    def module_of(self, node_number: int) -> str | None:
        """The innermost module that made this node; None if it was made outside this call."""
        makers = (self.root.nodes.get(key) for first, end, key in self.spans if first <= node_number < end)
        return next((maker.name for maker in makers if maker is not None), None)


@dataclass(slots=True)
class Event:
    # Not frozen, which would make each one several times slower to create.
    step: int
    micro: int
    """The backward passes that this step has finished."""
    mode: Mode

    handler: ClassVar[str]

    def __init_subclass__(cls) -> None:
        cls.handler = "on" + re.sub("([A-Z])", r"_\1", cls.__name__).lower()


@dataclass(slots=True)
class Wake(Event):
    """The run has changed, so deep checks should look again. It also ends `context.sleep()`."""

    reasons: frozenset[str]
    """Of `start`, `model`, `optimizer`, `unfreeze` and `evaluation`."""
    routine: bool = False
    """One of many in a row, as when each task gets a new model. A costly check should sleep on."""


@dataclass(slots=True)
class StepStart(Event):
    """Before the step's first training forward."""


@dataclass(slots=True)
class LoaderStart(Event):
    """A DataLoader starts a pass. It may be a validation loader, and may run ahead of the step."""

    loader: DataLoader[Any]


@dataclass(slots=True)
class Batch(Event):
    """A DataLoader hands out a batch."""

    loader: DataLoader[Any] | None
    """None if the pass began before hyperhooks was attached."""
    index: int
    batch: Any
    iterator: Any = None


@dataclass(slots=True)
class StageInput(Event):
    """What the next call of a model gets from the pipeline stage before, other than as an argument."""

    value: Any


@dataclass(slots=True)
class RootCall(Event):
    """The loop calls a model, or one of its parts."""

    call: Call
    module: Module
    """What was called: the model, one of its parts, or a wrapper such as DDP."""
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    read_fields: Callable[[], dict[str, Any]]
    _fields: dict[str, Any] | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """The model's inputs by name, with dict and dataclass batches opened up. Read it in the handler.

        Where a part was called, they are the arguments of the model's method that called it, if any.
        A positional argument with no name is `args.0`, and an item of a tuple batch is `batch.0`.
        """
        if self._fields is None:
            self._fields = self.read_fields()
        return self._fields


@dataclass(slots=True)
class RootReturn(Event):
    """A model, or the part that the loop called, has returned."""

    call: Call
    module: Module
    output: Any


@dataclass(slots=True)
class RootFailure(Event):
    """A model, or the part that the loop called, has raised an exception."""

    call: Call
    error: BaseException


@dataclass(slots=True)
class ModuleCall(Event):
    """A module is about to run."""

    root: Root
    name: str
    """A module that is missing from the model's tree is `parent.<Class>`."""
    module: Module
    call: int
    """How often this module was called before in this micro-batch."""
    parent: str | None
    grad_enabled: bool
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


@dataclass(slots=True)
class ModuleReturn(Event):
    """A module has returned."""

    root: Root
    name: str
    module: Module
    call: int
    parent: str | None
    output: Any


@dataclass(slots=True)
class OutputGradient(Event):
    """The gradient of a module's output, as backward computes it: still scaled under a GradScaler."""

    root: Root
    name: str
    call: int
    parent: str | None
    slot: str
    gradient: Tensor


@dataclass(slots=True)
class FunctionCall(Event):
    """A torch function or tensor method is about to run, in a model or in the loss code after it."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    root: Root | None
    name: str | None
    """The innermost running module; None outside the model."""
    grad_enabled: bool


@dataclass(slots=True)
class FunctionReturn(Event):
    """A torch function or tensor method has returned."""

    call: FunctionCall
    result: Any


@dataclass(slots=True)
class BackwardStart(Event):
    """A backward pass is about to run."""

    outputs: Sequence[Any]
    """What backward starts from."""
    loss: Tensor | None
    """The first of them, if it is one number. Under a GradScaler it is scaled."""
    scaled: bool
    calls: Sequence[Call]
    """The training calls since the last backward."""


@dataclass(slots=True)
class BackwardEnd(Event):
    """Backward has returned. More micro-batches may add to these gradients."""

    norms: GradientNorms
    """Reading them waits for the device, so leave that to `FinalGradients` on ordinary steps."""
    calls: Sequence[Call]


@dataclass(slots=True)
class GradientsReduced(Event):
    """A pipeline schedule has ended. It has reduced and scaled the gradients since its last backward."""

    norms: GradientNorms


@dataclass(slots=True)
class FinalGradients(Event):
    """These parameters' gradients are reduced and not yet clipped, and their update is next.

    It comes once for each optimizer, and again if another backward follows before the update.
    """

    optimizer: Optimizer | None
    """None where no optimizer holds the model. Then it follows each backward, and no `BeforeUpdate` comes."""
    parameters: Sequence[Param]
    """The optimizer's, with or without a gradient, and the trainable ones that no optimizer holds."""
    norms: GradientNorms
    """Unscaled, and taken when backward or a library's reduction ended: before any clipping, even by hand."""
    scale: Tensor | None
    """What `.grad` still has to be divided by."""


@dataclass(slots=True)
class Unscale(Event):
    """A GradScaler unscales this optimizer's gradients."""

    optimizer: Optimizer


@dataclass(slots=True)
class Clip(Event):
    """`torch.nn.utils` is about to clip these tensors' gradients. It may have been given none."""

    tensors: Sequence[Tensor]
    limit: float
    total_norm: Tensor | None
    """None for clipping by value."""
    scaled: bool
    """Whether any of the gradients still carries a GradScaler's scale."""


@dataclass(slots=True)
class BeforeUpdate(Event):
    """An optimizer is about to change the weights."""

    optimizer: Optimizer
    parameters: Sequence[Param]
    in_backward: bool
    applies_gradients: bool
    """The gradients go into the weights as they are now: the step is torch's own, and no hook precedes it."""


@dataclass(slots=True)
class AfterUpdate(Event):
    """The weights have been updated."""

    optimizer: Optimizer | None
    """None for an update made by hand, which is noticed at the next training forward."""
    parameters: Sequence[Param]


@dataclass(slots=True)
class UpdateSkipped(Event):
    """A GradScaler or a library found bad gradients. It comes in place of `AfterUpdate`.

    `BeforeUpdate` comes first only under a library, if this rank could not tell that it would skip.
    """

    optimizer: Optimizer
    scale: float


@dataclass(slots=True)
class StepEnd(Event):
    """At the first training forward after an update, or at the end of the run."""

    loss: float | None
    """The unscaled sum of what the step's backward passes started from."""


@dataclass(slots=True)
class RunEnd(Event):
    """The run ends, or this hook is detached. It reaches sleeping hooks too."""
