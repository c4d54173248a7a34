"""Records one forward pass of a tensor-parallel model, and gathers it on one rank."""

import contextlib
import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp._flat_param import FlatParameter
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from shardcheck.data.finding import Location
from shardcheck.launch.device import device
from shardcheck.parallel.fsdp import is_fsdp_module
from shardcheck.parallel.parameters import local_part, module_paths, unwrapped
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.arrays import as_array, digest
from shardcheck.record.oracle import coarsest
from shardcheck.record.randomness import RandomState
from shardcheck.record.trees import map_tensors, tensors_in


class CannotFollow(Exception):
    """There is no twin to compare with. The message says why."""


@dataclass(eq=False)
class Value:
    """A tensor of the real forward pass."""

    local: Tensor
    pieces: tuple[Tensor, ...] = ()
    """After gathering: the one tensor that all ranks agree on, or else each rank's own."""

    @property
    def is_column_parallel(self) -> bool:
        local = self.local
        return isinstance(local, DTensor) and any(
            getattr(each, "dim", None) == 0 for each in local.placements
        )

    @property
    def is_sharded(self) -> bool:
        local = self.local
        return isinstance(local, DTensor) and any(isinstance(p, Shard) for p in local.placements)


class Boundary(NamedTuple):
    """The entry to, or the exit from, one call of a module."""

    module: nn.Module
    side: Literal["input", "output"]
    call: int


class Recording:
    """The weights and activations of one call of `root`, which is made inside `watching`."""

    def __init__(self, root: nn.Module) -> None:
        self.root = unwrapped(root)
        # A wrapper has the path of the module inside it, which comes later and so wins.
        by_path = dict(module_paths(root))
        self.paths: dict[nn.Module, str] = {}
        for path, module in by_path.items():
            self.paths.setdefault(module, path)
        self.attributes = {module: dict(vars(module)) for module in self.paths}
        """As they were before the forward pass, which may change them."""
        self.weights: dict[nn.Module, dict[str, Value]] = {}
        """Parameters, buffers and other tensor attributes, as the forward pass used them."""
        self.activations: dict[Boundary, list[Value]] = {}
        self.lines: dict[Boundary, Location | None] = {}
        self.inputs: Any = None
        self.random_state = RandomState.capture()
        self.dtype = torch.float64
        """The coarsest in which the pass computed."""
        self.ranks = 1
        self._units = {unwrapped(each) for each in root.modules() if is_fsdp_module(each)}
        self._calls: Counter[tuple[nn.Module, str]] = Counter()
        self._copies: dict[tuple[int, int], tuple[Tensor, Value]] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """These hooks come after all others, when FSDP has unsharded the weights and cast."""
        with contextlib.ExitStack() as hooks:
            for module in self.paths:
                hooks.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield
        self._copies.clear()

    def _enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if module is self.root and self.inputs is None:
            self.inputs = map_tensors(lambda tensor: self._keep(tensor).local, (args, kwargs))
        if module is self.root or module in self._units:
            # A module's weights may be used without calling it.
            self._keep_weights_of_unit(module)
        else:
            self._keep_weights(module)
        if torch.is_autocast_enabled(device().type):
            self.dtype = coarsest(self.dtype, torch.get_autocast_dtype(device().type))
        self._keep_activations(module, "input", (args, kwargs))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self._keep_activations(module, "output", output)

    def _keep_weights_of_unit(self, module: nn.Module) -> None:
        self._keep_weights(module)
        for child in map(unwrapped, module.children()):
            if child not in self._units:
                self._keep_weights_of_unit(child)

    def _keep_weights(self, module: nn.Module) -> None:
        if module not in self.weights:
            members = {**vars(module), **module._buffers, **module._parameters}
            self.weights[module] = {
                name: self._keep(member)
                for name, member in members.items()
                if isinstance(member, Tensor) and not isinstance(member, FlatParameter)
            }

    def _keep_activations(self, module: nn.Module, side: Any, tree: object) -> None:
        boundary = Boundary(module, side, self._calls[module, side])
        self._calls[module, side] += 1
        self.activations[boundary] = [self._keep(tensor) for tensor in tensors_in(tree)]
        self.lines[boundary] = current_user_line()

    def _keep(self, tensor: Tensor) -> Value:
        """One module's output is often the next one's input, and is then copied only once."""
        key = id(tensor), tensor._version
        if key not in self._copies:
            if tensor.is_floating_point() and tensor.itemsize > 1:
                self.dtype = coarsest(self.dtype, tensor.dtype)
            # Holding the tensor keeps its id from being used again.
            self._copies[key] = tensor, Value(tensor.detach().clone())
        return self._copies[key][1]

    def is_parallel(self, module: nn.Module) -> bool:
        """Whether the module's own weights are sharded."""
        return any(value.is_sharded for value in self.weights.get(module, {}).values())

    def gather(self) -> bool:
        """A collective of the tensor-parallel group. True on the rank that has got everything."""
        weights = [value for held in self.weights.values() for value in held.values()]
        activations = [value for values in self.activations.values() for value in values]
        values = list(dict.fromkeys([*weights, *activations]))
        mesh = _mesh_of(weights)
        self.ranks, group = mesh.size(), mesh.get_group()
        first = dist.get_global_rank(group, 0)
        is_first = dist.get_rank() == first
        outline = [(self.paths[each.module], each.side) for each in self.activations], len(values)
        if any(other != outline for other in _from_all(outline, group)):
            raise CannotFollow("the ranks of a tensor-parallel group call different modules")
        for value in values:
            local = value.local
            whole = local_part(local.full_tensor() if isinstance(local, DTensor) else local).clone()
            summary = whole.shape, digest(as_array(whole))
            pieces: list[Any] = [whole]
            if len(set(_from_all(summary, group))) > 1:
                if isinstance(local, DTensor):
                    raise CannotFollow("a tensor that is declared replicated differs by rank")
                pieces = [None] * self.ranks
                dist.gather_object(whole.cpu(), pieces if is_first else None, first, group)
            if is_first:
                value.pieces = tuple(piece.to(whole.device) for piece in pieces)
        return is_first

    def whole_inputs(self, dim: int | None) -> Any:
        """A copy of the root's arguments. Those that differ by rank are joined along `dim`."""
        values = {id(value.local): value for value in self.root_inputs}

        def whole(tensor: Tensor) -> Tensor:
            pieces = values[id(tensor)].pieces
            return pieces[0].clone() if len(pieces) == 1 else torch.cat(pieces, dim or 0)

        return copy.deepcopy(map_tensors(whole, self.inputs))

    @property
    def root_inputs(self) -> list[Value]:
        return self.activations[Boundary(self.root, "input", 0)]


def _mesh_of(weights: list[Value]) -> DeviceMesh:
    meshes = {each.local.device_mesh for each in weights if isinstance(each.local, DTensor)}
    members = {frozenset(mesh.mesh.flatten().tolist()) for mesh in meshes}
    flat = [mesh for mesh in meshes if mesh.ndim == 1]
    if len(members) > 1 or not flat:
        raise CannotFollow("the weights are sharded over more than one group of ranks")
    return flat[0]


def _from_all(value: object, group: dist.ProcessGroup) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
