"""Reads FSDP's units and local shards.

Nothing here unshards or reshards. `state_dict()`, `summon_full_params` and `reshard()` all change
FSDP's state, so inspecting a model through them would hide some real faults.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable_state import _get_module_state
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from shardcheck.data.layout import UnitSettings
from shardcheck.data.topology import Region
from shardcheck.parallel.parameters import LocalParameter, dtype_name, tensor_in


class _Fsdp2Parameter(LocalParameter):
    def __init__(self, fsdp_param: Any) -> None:
        info = fsdp_param._module_info
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        super().__init__([(info.module, info.param_name), *shared])
        self._fsdp_param = fsdp_param

    @property
    def handle(self) -> Tensor:
        # If the program replaces a parameter after wrapping, FSDP updates `sharded_param` only at
        # the first forward. Until then the module holds the one that will be trained.
        current = tensor_in(self.slots[0])
        is_sharded = self._fsdp_param.sharded_state.name == "SHARDED"
        sharded: Tensor = self._fsdp_param.sharded_param
        return current if is_sharded and isinstance(current, DTensor) else sharded


class _Fsdp1Parameter(LocalParameter):
    """One original parameter's part of this rank's shard of a `FlatParameter`."""

    def __init__(self, flat: Any, index: int) -> None:
        info = flat._param_infos[index]
        shared = [
            (other.module, other.param_name)
            for other in flat._shared_param_infos
            if other.prim_module is info.module and other.prim_param_name == info.param_name
        ]
        super().__init__([(info.module, info.param_name), *shared])
        self._flat, self._index = flat, index
        shard = flat._shard_param_infos[index]
        self._numel: int = shard.numel_in_shard or 0
        self._offset: int = shard.offset_in_shard or 0
        self._start: int = shard.intra_param_start_idx or 0
        # FSDP1 flattens a non-contiguous parameter, such as a channels-last one, in memory order.
        strides = flat._strides[index]
        by_stride = tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
        self._order = None if flat._contiguities[index] else by_stride

    @property
    def handle(self) -> Tensor:
        originals = self._flat._params
        handle: Tensor = self._flat if originals is None else originals[self._index]
        return handle

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._flat._shapes[self._index])

    @property
    def region(self) -> Region:
        return Region((self._start,), (self._numel,), flat=True, order=self._order)

    def weight(self) -> Tensor:
        handle = self.handle
        shard = getattr(self._flat, "_local_shard", self._flat)
        is_sharded_view = handle.numel() == self._numel and handle.dtype == shard.dtype
        if handle is not self._flat and is_sharded_view and handle.untyped_storage().size():
            return self._flattened(handle)
        return self._cut(shard)

    def gradient(self) -> Tensor | None:
        # A gradient of another size than the shard is one that `no_sync` has left unreduced.
        gradient = self.handle.grad
        return None if gradient is None else self.part_of(gradient)

    def part_of(self, tensor: Tensor) -> Tensor | None:
        flat = self._flat
        if self.handle is flat:
            return self._cut(tensor) if tensor.shape == self._flat._sharded_size else None
        return self._flattened(tensor) if tensor.numel() == self._numel else None

    def _flattened(self, tensor: Tensor) -> Tensor:
        if self._order and tensor.ndim > 1:
            tensor = tensor.permute(self._order)
        return tensor.detach().reshape(-1)

    def _cut(self, shard: Tensor) -> Tensor:
        return shard.detach()[self._offset : self._offset + self._numel]


class Fsdp1Unit:
    """A `FullyShardedDataParallel` wrapper, behind the same interface as `Fsdp2Unit`."""

    def __init__(self, wrapper: FullyShardedDataParallel) -> None:
        self.core: Any = wrapper._handle
        """The `FlatParamHandle`, which runs this unit's collectives."""
        self.modules: tuple[nn.Module, ...] = (wrapper,)
        self._wrapper: Any = wrapper

    def parameters(self) -> list[LocalParameter]:
        flat = self.core.flat_param
        return [_Fsdp1Parameter(flat, index) for index in range(flat._num_params)]

    @property
    def is_unsharded(self) -> bool:
        return bool(self.core._training_state.name != "IDLE")

    @property
    def holds_gathered_weights(self) -> bool:
        """Whether its next call will compute with them, and gather nothing."""
        full = getattr(self.core.flat_param, "_full_param_padded", None)
        return full is not None and full.untyped_storage().size() > 0

    @property
    def syncs(self) -> bool:
        """Whether backward reduces the gradients, which it does not under `no_sync`."""
        return bool(self._wrapper._sync_gradients)

    @property
    def compute_device(self) -> torch.device:
        return torch.device(self._wrapper.compute_device)

    @property
    def groups(self) -> tuple[Any, ...]:
        """Its process groups: that of the replicas if it is hybrid, and that of the shards."""
        across_nodes = getattr(self._wrapper, "_inter_node_pg", None)
        return tuple(filter(None, (across_nodes, self._wrapper.process_group)))

    def wait_for_gradients(self) -> None:
        """FSDP1 has already waited for its reductions when backward returns."""

    @property
    def settings(self) -> UnitSettings:
        wrapper, precision = self._wrapper, self._wrapper.mixed_precision
        strategy = wrapper.sharding_strategy.name
        shards, replicas = wrapper.world_size, 1
        if strategy == "NO_SHARD":
            shards, replicas = replicas, shards
        elif "HYBRID" in strategy:
            replicas = wrapper._inter_node_pg.size()
        return UnitSettings(
            version=1,
            strategy=strategy,
            shards=shards,
            replicas=replicas,
            param_dtype=dtype_name(precision.param_dtype),
            reduce_dtype=dtype_name(precision.reduce_dtype or precision.param_dtype),
            offload=wrapper.cpu_offload.offload_params,
            flat=not wrapper._use_orig_params,
        )


class Fsdp2Unit:
    """An `FSDPParamGroup`, behind the same interface as `Fsdp1Unit`."""

    def __init__(self, group: Any, is_outermost: bool = False) -> None:
        self.core: Any = group
        self.modules: tuple[nn.Module, ...] = tuple(group.modules)
        self._is_outermost = is_outermost

    def parameters(self) -> list[LocalParameter]:
        return [_Fsdp2Parameter(fsdp_param) for fsdp_param in self.core.fsdp_params]

    @property
    def is_unsharded(self) -> bool:
        return bool(self.core.is_unsharded)

    @property
    def holds_gathered_weights(self) -> bool:
        return self.is_unsharded and getattr(self.core.mesh_info, "shard_mesh_size", 1) > 1

    @property
    def syncs(self) -> bool:
        return bool(self.core.reduce_grads and self.core.all_reduce_grads)

    @property
    def compute_device(self) -> torch.device:
        return torch.device(self.core.device)

    @property
    def groups(self) -> tuple[Any, ...]:
        names = ("replicate_process_group", "shard_process_group")
        return tuple(filter(None, (getattr(self.core.mesh_info, name, None) for name in names)))

    def wait_for_gradients(self) -> None:
        """After `set_is_last_backward(False)`, backward ends while its reduce-scatter runs."""
        module: Any = self.modules[0]
        if not module._get_fsdp_state()._state_ctx.is_last_backward:
            self.core.device_handle.synchronize()

    @property
    def settings(self) -> UnitSettings:
        group = self.core
        param_dtype, reduce_dtype = self._dtypes()
        shards = getattr(group.mesh_info, "shard_mesh_size", 1)
        replicas = getattr(group.mesh_info, "replicate_mesh_size", 1)
        reshards = self._reshards_after_forward()
        if replicas == 1:
            strategy = "FULL_SHARD" if reshards else "SHARD_GRAD_OP"
        elif shards == 1:
            strategy = "NO_SHARD"
        else:
            strategy = "HYBRID_SHARD" if reshards else "_HYBRID_SHARD_ZERO2"
        return UnitSettings(
            version=2,
            strategy=strategy,
            shards=shards,
            replicas=replicas,
            param_dtype=dtype_name(param_dtype),
            reduce_dtype=dtype_name(reduce_dtype),
            offload=isinstance(group.offload_policy, CPUOffloadPolicy),
            divide_factor=group.gradient_divide_factor,
        )

    def _reshards_after_forward(self) -> bool:
        """By default a root does not, but FSDP records that only in the root's first forward."""
        state: Any = _get_module_state(self.modules[0])
        will_be_root = self._is_outermost and state._is_root is None
        if will_be_root and state._auto_reshard_after_forward:
            return False
        return self.core.post_forward_mesh_info is not None

    def _dtypes(self) -> tuple[torch.dtype | None, torch.dtype | None]:
        """Those of computing and of reducing. None means each parameter's own."""
        if torch.__version__ < "2.15":
            policy = self.core.mp_policy
            return policy.param_dtype, policy.reduce_dtype or policy.param_dtype
        # The group no longer keeps the policy, and `param_dtype` no longer sets the reduction's.
        state: Any = _get_module_state(self.modules[0])
        return state._mp_policy.param_dtype, state._mp_policy.reduce_dtype


LiveUnit = Fsdp1Unit | Fsdp2Unit


def units_in(root: nn.Module) -> list[LiveUnit]:
    """The units under `root` that manage at least one parameter, outermost first."""
    units: dict[int, LiveUnit] = {}
    nested: set[nn.Module] = set()
    for module in root.modules():
        if isinstance(module, FullyShardedDataParallel) and module._handle is not None:
            units[id(module)] = Fsdp1Unit(module)
        elif isinstance(module, FSDPModule):
            if is_outermost := module not in nested:
                nested.update(module.modules())
            groups = [group for group in _param_groups(module) if group.fsdp_params]
            units.update({id(group): Fsdp2Unit(group, is_outermost) for group in groups})
    return list(units.values())


def is_fsdp_module(module: nn.Module) -> bool:
    return isinstance(module, FSDPModule | FullyShardedDataParallel)


def casts_to_half(module: nn.Module) -> bool:
    """Whether the module is a unit whose policy rounds its inputs or buffers to 16 bits."""
    if isinstance(module, FullyShardedDataParallel):
        dtypes = [module.mixed_precision.param_dtype, module.mixed_precision.buffer_dtype]
    elif isinstance(module, FSDPModule):
        dtypes = [module._get_fsdp_state()._mp_policy.param_dtype]
    else:
        return False
    return torch.bfloat16 in dtypes or torch.float16 in dtypes


def _param_groups(module: FSDPModule) -> list[Any]:
    """Newer versions of torch allow several groups for each module."""
    state: Any = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []
