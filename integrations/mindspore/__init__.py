"""MindSpore in PyNative mode: `attach(network, optimizer)`. Nothing here imports torch."""

from .watch import attach

__all__ = ["attach"]
