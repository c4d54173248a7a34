"""Takes the sharding out of FSDP, in place, for the reference run.

[Note: The hollow reference]
The reference is the user's own program, with its own calls to FSDP. FSDP's shell stays: wrap
policies, materialisation, `sync_module_states`, the casts of inputs and buffers, and every method
that a program may call. But no unit gets any parameters, so nothing is flattened, sharded,
gathered or reduced, and each rank keeps the whole model as plain tensors.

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

from shardcheck.parallel.fsdp import Fsdp1Unit, Fsdp2Unit, LiveUnit
from shardcheck.parallel.parameters import Slot, parameter_slots, put_in, tensor_in
from shardcheck.patching import patch, patched, returning


@dataclass(eq=False)
class HollowUnit:
    shell: LiveUnit
    slots: list[Slot]
    """Where the parameters are that FSDP would have taken."""

    def __post_init__(self) -> None:
        first: dict[Tensor, Slot] = {}
        self._sources = {slot: first.setdefault(tensor_in(slot), slot) for slot in self.slots}

    def restore_ties(self) -> None:
        """A unit keeps the ties that it found, even through `load_state_dict(assign=True)`."""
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
    gather: Callable[[HollowUnit], None], release: Callable[[HollowUnit], None]
) -> dict[object, HollowUnit]:
    """Returns the units, which appear as the program wraps its model.

    `gather` and `release` are called wherever FSDP would unshard and reshard one.
    """
    units: dict[object, HollowUnit] = {}

    @patched(FSDPParamGroup, "__init__")
    def make_group(original: Any, group: Any, params: Any, modules: Any, *args: Any) -> None:
        original(group, [], modules, *args)
        units[group] = HollowUnit(Fsdp2Unit(group), _slots_of(params, modules))
        units[group].move_to_storage_device()

    patch(FSDPParamGroup, "unshard", returning(None))
    patch(FSDPParamGroup, "wait_for_unshard", lambda _, group: gather(units[group]))
    for reshard in ("_to_sharded", "_to_sharded_post_forward"):
        patch(FSDPParamGroup, reshard, lambda _, group: release(units[group]))

    @patched(nn.Module, "_apply")
    def convert(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # A DTensor keeps its identity through `to_empty`, and so its ties and its optimizer.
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
            _set_fsdp_flattened(param)  # Tells the enclosing unit that it is taken.

    @patched(_optim_utils, "_get_fqn_to_fsdp_param_info")
    def flat_parameters(_: Any, model: nn.Module) -> dict[str, Any]:
        # Loading an optimizer's state finds the ranks through any one flat parameter.
        wrappers = FullyShardedDataParallel.fsdp_modules(model)
        return {"": SimpleNamespace(state=wrappers[0])} if wrappers else {}

    @patched(fully_sharded_data_parallel, "_flatten_optim_state_dict")
    def load_state(original: Any, optim_state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        # `load_sharded_optimizer_state_dict` gives shards, whatever the model holds.
        return original(_gather_state_dict(optim_state_dict), *args, **kwargs)

    @patched(FullyShardedDataParallel, "forward")
    def forward(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if wrapper not in units:
            return original(wrapper, *args, **kwargs)
        precision = wrapper.mixed_precision
        if precision.cast_forward_inputs:
            args, kwargs = _cast_forward_inputs(precision.param_dtype, *args, **kwargs)
        gather(units[wrapper])
        try:
            return original(wrapper, *args, **kwargs)
        finally:
            release(units[wrapper])

    return units


def _slots_of(parameters: Iterable[Tensor], modules: Sequence[nn.Module]) -> list[Slot]:
    wanted = set(parameters)
    slots = (slot for root in modules for part in root.modules() for slot in parameter_slots(part))
    return [slot for slot in slots if tensor_in(slot) in wanted]
