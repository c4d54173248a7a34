"""Reads from a live model which parallelisms shard it, and over which ranks."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardcheck.data.parallelism import KINDS, Parallelism
from shardcheck.parallel.fsdp import LiveUnit
from shardcheck.patching import Function, patch, when_imported

_CONTEXT_PARALLEL_MODULES = (
    "torch.distributed.tensor.experimental._attention",
    "torch.distributed.tensor.experimental._context_parallel._attention",
)
_STACKED_MATRICES = 3


class _Axis(NamedTuple):
    """The ranks along one dimension of a mesh, of which this rank is one."""

    name: str
    ranks: tuple[int, ...]


class MeshWatcher:
    """Patches torch when constructed, to learn of what a model does not hold itself."""

    def __init__(self) -> None:
        self._meshes: list[DeviceMesh] = []
        self._used: dict[_Axis, str] = {}
        patch(DeviceMesh, "__init__", self._make_mesh)
        when_imported("torch.distributed.pipelining.stage", self._watch_stages)
        for name in _CONTEXT_PARALLEL_MODULES:
            when_imported(name, self._watch_context_parallel)

    def _make_mesh(self, init: Function, mesh: DeviceMesh, /, *args: Any, **kwargs: Any) -> None:
        init(mesh, *args, **kwargs)
        # A program may slice its mesh in every forward.
        if mesh.size() == dist.get_world_size() and mesh not in self._meshes:
            self._meshes.append(mesh)

    def _watch_stages(self, stages: Any) -> None:
        def make_stage(init: Function, stage: Any, /, *args: Any, **kwargs: Any) -> None:
            init(stage, *args, **kwargs)
            self._used[_Axis("pp", _ranks_of(stage.group))] = "PP"

        patch(stages._PipelineStageBase, "__init__", make_stage)

    def _watch_context_parallel(self, attention: Any) -> None:
        def shard(original: Function, /, mesh: DeviceMesh, *args: Any, **kwargs: Any) -> Any:
            self._used[_Axis("cp", _ranks_of(mesh.get_group()))] = "CP"
            return original(mesh, *args, **kwargs)

        # The function has moved from one of the two modules to the other.
        function = getattr(attention, "_context_parallel_buffers", None)
        if function and function.__module__ == attention.__name__:
            patch(attention, "_context_parallel_buffers", shard)

    def observe(
        self, modules: Iterable[nn.Module], units: Iterable[LiveUnit], parameters: Iterable[Tensor]
    ) -> Parallelism:
        used = list(self._used.items())
        used += _data_parallel(modules, units)
        used += _model_parallel(parameters, {axis.ranks for axis, kind in used if "FSDP" in kind})
        # FSDP on one rank is still FSDP.
        kinds = {kind for axis, kind in used if len(axis.ranks) > 1 or "FSDP" in kind}
        axes = list(dict.fromkeys(axis for axis, _ in used if len(axis.ranks) > 1))
        mesh = {axis.name: len(axis.ranks) for axis in self._best_mesh(axes)}
        return Parallelism(tuple(kind for kind in KINDS if kind in kinds), mesh)

    def _best_mesh(self, used: list[_Axis]) -> list[_Axis]:
        """The program's own mesh that has most of the axes in use, or else those axes."""
        names = {axis.ranks: axis.name for axis in reversed(used)}
        candidates = []
        for mesh in self._meshes:
            axes = [axis for axis in _axes_of(mesh) if len(axis.ranks) > 1]
            named = [_Axis(axis.name or names.get(axis.ranks, ""), axis.ranks) for axis in axes]
            if all(axis.name for axis in named):
                candidates.append(named)
        unnamed = _independent(used)

        def fit(axes: list[_Axis]) -> tuple[int, ...]:
            ranks = math.prod(len(axis.ranks) for axis in axes)
            in_use = sum(axis.ranks in names for axis in axes)
            # A framework may lay several meshes over the same ranks.
            named_alike = sum(names.get(axis.ranks) == axis.name for axis in axes)
            return ranks, len(axes), in_use, axes is not unnamed, named_alike

        return max([*candidates, unnamed], key=fit)


def tensor_parallel_ranks(units: Iterable[LiveUnit], parameters: Iterable[Tensor]) -> set[int]:
    """The ranks that compute this rank's layers with it. Empty without tensor parallelism."""
    of_fsdp = {axis.ranks for axis, _ in _data_parallel((), units)}
    axes = _model_parallel(parameters, of_fsdp)
    return {rank for axis, kind in axes if kind == "TP" for rank in axis.ranks}


def _independent(axes: list[_Axis]) -> list[_Axis]:
    """Axes that meet only in this rank, outermost first. FSDP may span another parallelism's."""
    chosen: dict[str, _Axis] = {}
    for axis in axes:
        if all(len(set(axis.ranks) & set(other.ranks)) == 1 for other in chosen.values()):
            chosen.setdefault(axis.name, axis)
    return sorted(chosen.values(), key=lambda axis: axis.ranks[0] - axis.ranks[1])


def _data_parallel(
    modules: Iterable[nn.Module], units: Iterable[LiveUnit]
) -> Iterator[tuple[_Axis, str]]:
    for module in modules:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            yield _Axis("dp", _ranks_of(module.process_group)), "DDP"
    for version, groups in dict.fromkeys((unit.settings.version, unit.groups) for unit in units):
        names = ("dp_replicate", "dp_shard") if len(groups) > 1 else ("dp",)
        for name, group in zip(names, groups, strict=True):
            yield _Axis(name, _ranks_of(group)), f"FSDP{version}"


def _model_parallel(
    parameters: Iterable[Tensor], of_fsdp: set[tuple[int, ...]]
) -> Iterator[tuple[_Axis, str]]:
    """A stack of matrices that is split between its matrices holds experts."""
    layouts = dict.fromkeys(
        (each.device_mesh, each.placements, each.ndim)
        for each in parameters
        if isinstance(each, DTensor)
    )
    for mesh, placements, ndim in layouts:
        for axis, placement in zip(_axes_of(mesh), placements, strict=False):
            if not placement.is_replicate() and axis.ranks not in of_fsdp:
                splits_a_stack = ndim == _STACKED_MATRICES and getattr(placement, "dim", None) == 0
                kind = "EP" if splits_a_stack else "TP"
                yield _Axis(axis.name or kind.lower(), axis.ranks), kind


def _axes_of(mesh: DeviceMesh) -> list[_Axis]:
    """Empty for a mesh that has no process groups, or does not have this rank."""
    if mesh.get_coordinate() is None or not getattr(mesh, "_dim_group_names", None):
        return []
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    return [_Axis(name, _ranks_of(mesh.get_group(dim))) for dim, name in enumerate(names)]


def _ranks_of(group: Any) -> tuple[int, ...]:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))
