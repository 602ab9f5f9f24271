"""Reads how a model is spread over the ranks, from its wrappers and its tensors' meshes."""

from __future__ import annotations

import weakref
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from hyperhooks._torch.distributed import PIPELINE_STAGES, process_groups, sharded_groups
from hyperhooks._torch.modules import is_built, named_tensors, parameters_in
from hyperhooks.events import Param, Root
from hyperhooks.events.keepers import KEEPERS
from hyperhooks.events.model import unwrap
from hyperhooks.events.ranks import Bond, Ranks, Replicas, Spread
from hyperhooks.names import is_under
from hyperhooks.runtime.probes.wrappers import FSDP1, Wrappers, loaded
from hyperhooks.tensors.unwrap import is_distributed


def _ranks_of(group: Any) -> Ranks:
    try:
        return tuple(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):  # made outside torch's registry, or destroyed
        return ()


def _along(mesh: Any, *dimensions: int) -> Ranks:
    """The ranks that differ from this one only in these dimensions of a mesh."""
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return ()
    index = tuple(slice(None) if axis in dimensions else at for axis, at in enumerate(coordinate))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def _is_rank_local(param: Param) -> bool:
    """Whether a framework marks a plain tensor as one rank's own."""
    marks = vars(param.tensor)
    return (
        "ds_id" in marks
        or bool(marks.get("tensor_model_parallel"))
        or marks.get("allreduce") is False
        or bool(marks.get("expert"))
        or vars(param.owner()).get("_hf_tp_plan") is not None
    )


class Survey:
    """One look at the process. It holds the user's objects, so drop it soon."""

    def __init__(self, wrappers: Wrappers) -> None:
        self._objects = list(wrappers.alive.values())
        self._uses_local_sgd = wrappers.uses_local_sgd
        self._meshes: dict[tuple[int, tuple[int, ...]], Ranks] = {}

    def _all(self, *kinds: type) -> list[Any]:
        return [item for item in self._objects if isinstance(item, kinds)]

    def _along(self, mesh: Any, *dimensions: int) -> Ranks:
        key = (id(mesh), dimensions)
        if key not in self._meshes:
            self._meshes[key] = _along(mesh, *dimensions)
        return self._meshes[key]

    def _around(self, root: Root, *kinds: type) -> list[Any]:
        """The wrappers that hold the model or a part of it."""
        tensors = {id(param.tensor) for param in root.parameters}
        wrappers = (wrapper for wrapper in self._all(*kinds) if is_built(wrapper))
        return [wrapper for wrapper in wrappers if not tensors.isdisjoint(map(id, parameters_in(wrapper)))]

    def spread(self, root: Root) -> Spread:
        spread = Spread(averages_weights=self._uses_local_sgd)
        stages = self._all(*loaded(*PIPELINE_STAGES))
        spread.pipeline = any(id(unwrap(stage.submod)) in root.nodes for stage in stages)
        groups: dict[tuple[Bond, Ranks], list[Param]] = {}
        settled = self._read_ddp(root, spread, groups) | self._read_engines(root, spread)
        self._read_fsdp2(root, spread)
        self._read_meshes(root, spread, groups, settled)
        order = {param: index for index, param in enumerate(root.parameters)}
        spread.replicas = [
            Replicas(bond, ranks, sorted(members, key=order.__getitem__))
            for (bond, ranks), members in groups.items()
            if len(ranks) > 1
        ]
        spread.has_own_parts = self._has_own_parts(root, spread)
        declared = {
            group for wrapper in self._around(root, DistributedDataParallel) for group in _groups_of(wrapper)
        }
        declared |= {group for _, module in root.named_modules() for group in _groups_of(module)}
        others = set(process_groups()) - declared - {dist.group.WORLD}
        spread.other_groups = [_ranks_of(group) for group in others]
        return spread

    def _has_own_parts(self, root: Root, spread: Spread) -> bool:
        shared = {param for group in spread.replicas if group.bond is Bond.DATA for param in group.parameters}
        for param in root.parameters:
            tensor: Any = param.tensor
            mesh = tensor.device_mesh if is_distributed(tensor) else None
            if mesh is not None and set(self._along(mesh, *range(mesh.ndim))).issuperset(
                spread.data_parallel or ()
            ):
                shared.add(param)
        return 0 < len(shared) < len(root.parameters)

    def _read_ddp(
        self, root: Root, spread: Spread, groups: dict[tuple[Bond, Ranks], list[Param]]
    ) -> set[Param]:
        """Returns the parameters that DDP either replicates or has been told to leave alone."""
        settled: set[Param] = set()
        for wrapper in self._around(root, DistributedDataParallel):
            ranks = _ranks_of(getattr(wrapper, "process_group", None))
            if not (ranks and hasattr(wrapper, "reducer")):
                continue
            spread.wrappers.append(weakref.ref(wrapper))
            spread.data_parallel = spread.data_parallel or ranks
            names = {id(tensor): name for name, tensor in named_tensors(wrapper.module)}
            for param in root.parameters:
                if id(param.tensor) in names and param not in settled:
                    settled.add(param)
                    if names[id(param.tensor)] not in wrapper.parameters_to_ignore:
                        groups.setdefault((Bond.DATA, ranks), []).append(param)
        return settled

    def _read_engines(self, root: Root, spread: Spread) -> set[Param]:
        """Returns the parameters that are plain tensors and yet only shards."""
        for keeper in {KEEPERS.get(id(param.tensor)) for param in root.parameters}:
            if keeper is not None and (group := keeper.data_parallel_group()) is not None:
                spread.data_parallel, spread.is_kept = _ranks_of(group) or None, True
                spread.pipeline |= keeper.is_pipeline_stage
        flat: set[int] = set()
        for wrapper in self._around(root, *loaded(FSDP1)):
            spread.data_parallel = spread.data_parallel or _ranks_of(wrapper.process_group) or None
            spread.flat_shards = True
            flat.update(map(id, parameters_in(wrapper)))
        return {param for param in root.parameters if id(param.tensor) in flat}

    def _read_fsdp2(self, root: Root, spread: Spread) -> None:
        for node in root.nodes.values():
            for group in sharded_groups(node.module()) if node.module() is not None else ():
                spread.sharded_blocks.add(node.name)
                info = group.mesh_info
                axes = (getattr(info, name, None) for name in ("replicate_mesh_dim", "shard_mesh_dim"))
                ranks = self._along(info.mesh, *(axis for axis in axes if axis is not None))
                # Experts are sharded over fewer ranks than the rest.
                spread.data_parallel = max(spread.data_parallel or (), ranks, key=len) or None

    def _read_meshes(
        self, root: Root, spread: Spread, groups: dict[tuple[Bond, Ranks], list[Param]], settled: set[Param]
    ) -> None:
        data = set(spread.data_parallel or ())
        tensor_groups: set[Ranks] = set()
        for param in root.parameters:
            tensor: Any = param.tensor
            for axis, placement in enumerate(tensor.placements if is_distributed(tensor) else ()):
                ranks = self._along(tensor.device_mesh, axis)
                bond = Bond.DATA if data.issuperset(ranks) else Bond.TENSOR
                if placement.is_replicate():
                    groups.setdefault((bond, ranks), []).append(param)
                if bond is Bond.TENSOR and len(ranks) > 1 and not _is_rank_local(param):
                    tensor_groups.add(ranks)
        spread.tensor_parallel = bool(tensor_groups)
        for param in root.parameters:
            tensor = param.tensor
            if tensor is None or _is_rank_local(param):
                continue
            covered = (
                self._along(tensor.device_mesh, *range(tensor.device_mesh.ndim))
                if is_distributed(tensor)
                else ()
            )
            # What the plan left out, such as a norm's weight, is replicated without saying so.
            for ranks in sorted(tensor_groups):
                if len(set(ranks).intersection(covered)) < 2:
                    groups.setdefault((Bond.TENSOR, ranks), []).append(param)
            sharded = any(is_under(param.name, block) for block in spread.sharded_blocks)
            if not (
                covered or sharded or param in settled or (not data and (tensor_groups or spread.pipeline))
            ):
                groups.setdefault((Bond.UNDECLARED, spread.data_parallel or self._world()), []).append(param)

    def _world(self) -> Ranks:
        if (0, ()) not in self._meshes:
            self._meshes[0, ()] = tuple(range(dist.get_world_size()))
        return self._meshes[0, ()]


def _groups_of(module: Any) -> list[Any]:
    """The process groups over which a wrapper reduces gradients."""
    infos = [group.mesh_info for group in sharded_groups(module)]
    names = ("process_group", "shard_process_group", "replicate_process_group")
    return [vars(holder)[name] for holder in (module, *infos) for name in names if name in vars(holder)]
