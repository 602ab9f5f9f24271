"""The helpers that torch's functions for saving and loading look up each time that they are called."""

from __future__ import annotations

import re

from hyperhooks._torch.lookup import Name

DISTRIBUTED = "torch.distributed.checkpoint"

WRITERS = (Name("torch.serialization._save"), Name("torch.serialization._legacy_save"))
READERS = (Name("torch.serialization._load"), Name("torch.serialization._legacy_load"))
GATHER_STATE = Name(f"{DISTRIBUTED}.state_dict_saver._stateful_to_state_dict")
"""Both `save` and `async_save` call it, on the training thread."""
READ_IN_PLACE = Name(f"{DISTRIBUTED}.state_dict_loader._load_state_dict")
MAKE_OPTIMIZER_STATE = Name(f"{DISTRIBUTED}.state_dict._init_optim_state")

# What a checkpoint's pickle calls. These are part of the file format, and are never looked up.
REBUILDS = re.compile(
    r"""torch\._utils\._rebuild_(tensor(_v2|_v3)?|parameter(_with_state)?|(sparse_|nested_|q)tensor
        |meta_tensor_no_storage|device_tensor_from_cpu_tensor)
    |torch\._tensor\._rebuild_from_type_v2
    |torch\.serialization\._get_layout""",
    re.VERBOSE,
)
REBUILDS_PARAMETER = re.compile(r"\._rebuild_parameter")
REBUILDS_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
REBUILDS_TENSOR = re.compile(r"\._rebuild_q?tensor")
