"""Every private name of torch that hyperhooks uses. `tests/torch_names` keeps them out of all other code.

Importing never fails for a missing name. Using one raises `Unavailable`, which skips the checks that
need it, unless there is a slower or coarser way to the same answer.
"""

from hyperhooks._torch.lookup import Unavailable

__all__ = ["Unavailable"]
