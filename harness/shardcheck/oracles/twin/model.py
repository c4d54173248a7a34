"""Builds the unsharded twin of a recorded model."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from shardcheck.oracles.twin.recording import CannotFollow, Recording
from shardcheck.parallel.parameters import join_path, unwrapped

# The hooks and `forward` wrappers that these modules define are the parallelism itself.
_PARALLELISERS = (
    "torch.distributed",
    "torchtitan.protocols",
    "transformers.distributed",
    "transformers.integrations.tensor_parallel",
)
_FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")


@dataclass(frozen=True)
class Fusion:
    """A column-parallel layer whose output is cut into parts, such as a gate and a value."""

    layer: nn.Module
    sizes: tuple[int, ...]

    def order(self, ranks: int) -> Tensor:
        """The rows that make up each part in turn, if every rank cuts its own shard alike."""
        # No -1 in the shape, since `MoreHeads` may be applied and would take this for heads.
        rows = torch.arange(sum(self.sizes)).view(ranks, sum(self.sizes) // ranks)
        parts = rows.split([size // ranks for size in self.sizes], dim=1)
        return torch.cat([part.flatten() for part in parts])


def build_twin(
    recording: Recording, orders: Mapping[nn.Module, Tensor]
) -> dict[nn.Module, nn.Module]:
    """The twin of each module. `orders` rearranges the rows of some layers."""
    twins = {module: _copy(module, recording.attributes[module]) for module in recording.paths}
    for module, twin in twins.items():
        for name, child in module._modules.items():
            twin._modules[name] = None if child is None else twins[unwrapped(child)]
        for name, value in recording.weights.get(module, {}).items():
            if len(value.pieces) > 1:
                path = join_path(recording.paths[module], name)
                raise CannotFollow(f"{path} differs by rank, and is not a DTensor")
            tensor = value.pieces[0]
            if module in orders and value.is_column_parallel:
                tensor = tensor[orders[module]]
            _put(twin, name, tensor.clone() if name in twin._buffers else tensor)
    return twins


def _copy(module: nn.Module, attributes: Mapping[str, Any]) -> nn.Module:
    kind = type(module)
    twin: nn.Module = object.__new__(kind.__bases__[-1] if FSDPModule in kind.__bases__ else kind)
    members = vars(twin)
    for name, value in attributes.items():
        if isinstance(value, MethodType) and value.__self__ is module:
            value = MethodType(value.__func__, twin)
        members[name] = value.copy() if type(value) in (dict, list, set) else value
    for name, empty in vars(nn.Module()).items():
        if "hooks" in name:
            members[name] = attributes[name].copy() if "_forward" in name else empty
    for name in _FORWARD_HOOKS:
        for key in [key for key, hook in members[name].items() if _parallelises(hook)]:
            del members[name][key]
    if _parallelises(members.get("forward")):
        del members["forward"]
    members["_modules"] = {}
    members.pop("_compiled_call_impl", None)
    return twin


def _parallelises(function: Any) -> bool:
    function = getattr(function, "func", function)  # That of a `functools.partial`.
    # `functools.wraps` copies `__module__`, but not the globals.
    modules = (
        getattr(function, "__globals__", {}).get("__name__"),
        getattr(function, "__module__", ""),
    )
    return any(str(each).startswith(_PARALLELISERS) for each in modules)


def _put(twin: nn.Module, name: str, tensor: Tensor) -> None:
    vars(twin).pop(name, None)
    if name in twin._parameters:
        twin._parameters[name] = nn.Parameter(tensor, requires_grad=False)
    elif name in twin._buffers:
        twin._buffers[name] = tensor
    else:
        vars(twin)[name] = tensor
