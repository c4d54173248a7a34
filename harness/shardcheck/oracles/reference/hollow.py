"""Takes the sharding out of FSDP, in place, for the reference run.

[Note: The hollow reference]
The reference is the user's own program, with its own calls to FSDP. FSDP's shell stays: wrap
policies, materialisation, `sync_module_states`, the casts of inputs and buffers, and every method
that a program may call. But no unit gets any parameters, so nothing is flattened, sharded,
all-gathered or reduced, and each rank keeps the whole model as plain tensors. The remaining patches
here redo what FSDP does only for a unit with parameters, such as FSDP1's cast of a unit's inputs.

Two modules put back what training needs. `replicas.py` casts the weights wherever FSDP would
unshard them, and averages the gradients with a plain all-reduce. `dtensor_facade.py` answers the
user's code when it expects DTensors.

Rebinding `fully_shard` would not do: libraries import FSDP from its inner modules, and would run
the real thing as their own reference.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed._state_dict_utils import _gather_state_dict
from torch.distributed.fsdp import (
    FullyShardedDataParallel,
    _init_utils,
    _optim_utils,
    fully_sharded_data_parallel,
)
from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.utils import _cast_forward_inputs
from torch.utils import swap_tensors
from torch.utils._pytree import tree_map_only

from shardcheck.parallel.fsdp import Fsdp1Unit, Fsdp2Unit, LiveUnit
from shardcheck.parallel.parameters import Slot, parameter_slots, put_in, slots_under, tensor_in
from shardcheck.patching import patch, patched, returning


@dataclass(eq=False)
class HollowUnit:
    """A real FSDP unit that was given no parameters, with those that it would have managed."""

    shell: LiveUnit
    slots: list[Slot]
    """Where the modules keep the parameters that FSDP would have taken."""

    def __post_init__(self) -> None:
        # For each slot, the first slot that holds the same tensor.
        first: dict[Tensor, Slot] = {}
        self._sources = {slot: first.setdefault(tensor_in(slot), slot) for slot in self.slots}

    def restore_ties(self) -> None:
        """Ties weights again, as FSDP's ties survive even `load_state_dict(assign=True)`."""
        for slot, source in self._sources.items():
            if slot != source and isinstance(tensor := getattr(*source, None), nn.Parameter):
                put_in(slot, tensor)

    def move_to_storage_device(self) -> None:
        """Puts the weights where FSDP keeps its shards: on the CPU only under CPU offload."""
        device = torch.device("cpu") if self.shell.settings.offload else self.shell.compute_device
        for slot in self.slots:
            tensor = getattr(*slot, None)
            if isinstance(tensor, nn.Parameter) and not tensor.is_meta and tensor.device != device:
                tensor.data = tensor.data.to(device)


def hollow_out_fsdp(
    unshard: Callable[[HollowUnit], None], reshard: Callable[[HollowUnit], None]
) -> dict[object, HollowUnit]:
    """Patches FSDP for the rest of this process. See [Note: The hollow reference].

    The returned dictionary fills as the program wraps its model, keyed by FSDP1's wrapper or
    FSDP2's parameter group. `unshard` and `reshard` are called wherever FSDP would do so to a unit.
    """
    units: dict[object, HollowUnit] = {}

    @patched(FSDPParamGroup, "__init__")
    def make_group(original: Any, group: Any, params: Any, modules: Any, *args: Any) -> None:
        original(group, [], modules, *args)
        units[group] = HollowUnit(Fsdp2Unit(group), _slots_of(params, modules))
        units[group].move_to_storage_device()

    patch(FSDPParamGroup, "unshard", returning(None))
    patch(FSDPParamGroup, "wait_for_unshard", lambda _, group: unshard(units[group]))
    for method in ("_to_sharded", "_to_sharded_post_forward"):
        patch(FSDPParamGroup, method, lambda _, group: reshard(units[group]))

    @patched(nn.Module, "_apply")
    def convert(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # `to_empty` swaps a DTensor parameter in place, so its ties and its optimizer still refer
        # to it. A plain parameter is replaced instead, and must be swapped back to match.
        before = {slot: tensor_in(slot) for slot in parameter_slots(module)}
        result = original(module, *args, **kwargs)
        for slot, old in before.items():
            is_replaced = isinstance(old, nn.Parameter) and tensor_in(slot) is not old
            if is_replaced and any(slot in unit.slots for unit in units.values()):
                swap_tensors(old, tensor_in(slot))
                put_in(slot, cast(nn.Parameter, old))
        return result

    @patched(_init_utils, "_init_param_handle_from_params")
    def make_handle(_: Any, wrapper: Any, params: list[nn.Parameter], module: nn.Module) -> None:
        if params:
            units[wrapper] = HollowUnit(Fsdp1Unit(wrapper), _slots_of(params, [module]))
            units[wrapper].move_to_storage_device()
        for param in params:
            _set_fsdp_flattened(param)  # Keeps the enclosing unit from taking this parameter.

    @patched(_optim_utils, "_get_fqn_to_fsdp_param_info")
    def flat_parameters(_: Any, model: nn.Module) -> dict[str, Any]:
        # When FSDP1 loads an optimizer's state, it finds the process group through any one flat
        # parameter. A hollow model has none, so this provides a stand-in.
        wrappers = FullyShardedDataParallel.fsdp_modules(model)
        return {"": SimpleNamespace(state=wrappers[0])} if wrappers else {}

    @patched(fully_sharded_data_parallel, "_flatten_optim_state_dict")
    def load_state(original: Any, optim_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        # `load_sharded_optimizer_state_dict` gives shards, whatever the model holds.
        whole = _gather_state_dict(optim_state_dict)
        # A unit's parameters share one `step` tensor there, which each would then advance.
        return original(tree_map_only(Tensor, Tensor.clone, whole), *args, **kwargs)

    @patched(FullyShardedDataParallel, "forward")
    def forward(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if wrapper not in units:
            return original(wrapper, *args, **kwargs)
        precision = wrapper.mixed_precision
        if precision.cast_forward_inputs:
            args, kwargs = _cast_forward_inputs(precision.param_dtype, *args, **kwargs)
        unshard(units[wrapper])
        try:
            return original(wrapper, *args, **kwargs)
        finally:
            reshard(units[wrapper])

    return units


def _slots_of(parameters: Iterable[Tensor], modules: Sequence[nn.Module]) -> list[Slot]:
    wanted = set(parameters)
    slots = (slot for root in modules for slot in slots_under(root))
    return [slot for slot in slots if tensor_in(slot) in wanted]
