"""How much of a pass a hook asks to see."""

from __future__ import annotations

from enum import Flag, auto


class Detail(Flag):
    """Events that cost something, and so come only while a hook asks for them."""

    NONE = 0
    MODULES = auto()
    OUTPUT_GRADIENTS = auto()
    FUNCTIONS = auto()
    OPERATORS = auto()
    TAPE = auto()
    """`TorchCall` comes from inside the model too."""
    AFTER_BACKWARD = auto()
    """Function events go on after backward, up to the next batch or update."""
    COMPILED = auto()
    """The other events come from inside compiled code too, which is recomputed for that."""
