"""The run directory. `writer.RunWriter` writes one rank's part, and `load` reads all ranks as one."""

from hyperhooks.store.artifacts import Artifact, RawTensor
from hyperhooks.store.documents import Progress
from hyperhooks.store.run import Run, load

__all__ = ["Artifact", "Progress", "RawTensor", "Run", "load"]
