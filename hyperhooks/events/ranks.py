"""What hooks know of a job with several ranks: how a model is spread over them, and how to reach them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol

from hyperhooks.events.loop import Event

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

    from hyperhooks.events.model import Param, Root

Ranks = tuple[int, ...]
MOST_OFFERS = 8


class Bond(str, Enum):
    """Why some ranks' copies of a weight should be equal."""

    DATA = "data-parallel"
    TENSOR = "tensor-parallel"
    UNDECLARED = "undeclared"
    """No wrapper says that they should. The loop may average by hand, or train independent models."""


@dataclass
class Replicas:
    bond: Bond
    ranks: Ranks
    parameters: list[Param] = field(default_factory=list)


@dataclass
class Spread:
    """How one model is spread over the ranks."""

    replicas: list[Replicas] = field(default_factory=list)
    data_parallel: Ranks | None = None
    """The ranks that a wrapper averages gradients over, this one included."""
    other_groups: list[Ranks] = field(default_factory=list)
    """Further process groups that this rank is in. Their members may share a batch on purpose."""
    wrappers: list[weakref.ref[Module]] = field(default_factory=list)
    """The DDP wrappers around the model or its parts."""
    sharded_blocks: set[str] = field(default_factory=set)
    """The modules that FSDP2 gathers and reduces as one."""
    flat_shards: bool = False
    """FSDP1 holds it."""
    is_kept: bool = False
    """A library such as DeepSpeed reduces its gradients."""
    tensor_parallel: bool = False
    pipeline: bool = False
    has_own_parts: bool = False
    """Its data-parallel ranks share some parameters and keep others to themselves, as with experts."""
    averages_weights: bool = False
    """The job has set up local SGD, in which replicas are meant to part between averagings."""


@dataclass
class Reply:
    """Another rank's message, which arrives in the background."""

    sender: int
    done: bool = False
    message: Any = None
    """None if it never came."""


class Peers(Protocol):
    """The other ranks. No method raises, and none waits for more than two seconds."""

    rank: int
    world_size: int

    def swap(self, topic: str, message: Any, to: int, sender: int) -> Reply:
        """Send JSON data to one rank, and expect another's on the same topic. It does not wait."""

    def finish(self, replies: Iterable[Reply]) -> None:
        """Say that nothing more will be sent, and wait for those replies that can still come."""

    def pool(self, topic: str, offer: Any, place: int) -> tuple[list[Any], int]:
        """Up to `MOST_OFFERS` of the offers with the lowest `place`, and how many ranks took part."""

    def collectives(self) -> int:
        """How many collectives the user's code has issued so far on this rank."""


@dataclass(slots=True)
class GroupEnd(Event):
    """The default process group is being destroyed, and with it goes the way to the other ranks."""


@dataclass(slots=True)
class BlockCall(Event):
    """FSDP2 is about to run one of its blocks. This comes on every step, compiled or not."""

    root: Root
    name: str
    args: tuple[Any, ...]


@dataclass(slots=True)
class BlockReturn(Event):
    root: Root
    name: str
    output: Any


@dataclass(slots=True)
class LocalGradients(Event):
    """This rank's own gradients of a block's parameters, just before FSDP2 reduces them."""

    root: Root
    names: Sequence[str]
    gradients: Sequence[Tensor]


@dataclass(slots=True)
class LocalShare(Event):
    """This rank's share of a tensor is about to be summed or gathered with the others'."""

    tensor: Tensor
