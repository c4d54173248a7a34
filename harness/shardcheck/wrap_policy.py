"""A way to apply FSDP, as plain values."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp.wrap import CustomPolicy

from shardcheck.launch.device import device

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_STRATEGIES = {
    # The key is (whether it is HSDP, reshard_after_forward).
    (False, True): fsdp.ShardingStrategy.FULL_SHARD,
    (False, False): fsdp.ShardingStrategy.SHARD_GRAD_OP,
    (True, True): fsdp.ShardingStrategy.HYBRID_SHARD,
    (True, False): fsdp.ShardingStrategy["_HYBRID_SHARD_ZERO2"],
}


@dataclass(frozen=True)
class WrapPolicy:
    """Called with a model, it makes a unit of each of `units` and of the root, as a careful user
    would. It can be a scenario's `wrap`. A model on the meta device is initialised first."""

    units: tuple[str, ...] = ()
    """Paths of modules."""
    version: int = 2
    precision: str = "fp32"
    reduce_in_fp32: bool = False
    reshard_after_forward: bool = True
    replicas: int = 1
    """More than one is HSDP."""
    use_orig_params: bool = True
    """FSDP1 only."""

    def __call__(self, model: nn.Module) -> nn.Module:
        if any(parameter.is_meta for parameter in model.parameters()):
            _initialise(model)
        units = {model.get_submodule(path) for path in self.units}
        return self._fsdp1(model, units) if self.version == 1 else self._fsdp2(model, units)

    def _fsdp1(self, model: nn.Module, units: set[nn.Module]) -> nn.Module:
        # Each unit casts its inputs, as under FSDP2: peft hands its adapters fp32.
        policy = fsdp.MixedPrecision(*self._dtypes, cast_forward_inputs=True)
        return fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=CustomPolicy(lambda module: module in units),
            sharding_strategy=_STRATEGIES[self.replicas > 1, self.reshard_after_forward],
            mixed_precision=policy if policy.param_dtype else None,
            device_id=device(),
            device_mesh=self._mesh() if self.replicas > 1 else None,
            use_orig_params=self.use_orig_params,
        )

    def _fsdp2(self, model: nn.Module, units: set[nn.Module]) -> nn.Module:
        mesh, policy = self._mesh(), fsdp.MixedPrecisionPolicy(*self._dtypes)
        for module in reversed(list(model.modules())[1:]):  # children before their parents
            if policy.param_dtype and isinstance(module, _BATCH_NORMS):
                fsdp.fully_shard(module, mesh=mesh)  # In fp32 like its statistics, as FSDP1 does.
            elif module in units:
                reshard = self.reshard_after_forward
                fsdp.fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        fsdp.fully_shard(model, mesh=mesh, mp_policy=policy)
        return model

    @property
    def _dtypes(self) -> tuple[torch.dtype | None, torch.dtype | None]:
        return PRECISIONS[self.precision], torch.float32 if self.reduce_in_fp32 else None

    def _mesh(self) -> DeviceMesh:
        ranks = dist.get_world_size()
        if self.replicas == 1:
            return init_device_mesh(device().type, (ranks,))
        shape = self.replicas, ranks // self.replicas
        return init_device_mesh(device().type, shape, mesh_dim_names=("replicate", "shard"))


def tie_weights(model: nn.Module) -> None:
    """Asks each module that can to tie its weights, as those of transformers can."""
    for module in model.modules():
        if callable(tie := getattr(module, "tie_weights", None)):
            tie()


def _initialise(model: nn.Module) -> None:
    """Gives the model's meta tensors memory and values, which are the same on all ranks."""
    # Unlike `to_empty`, this keeps ties, and the tensors that already have values.
    real: dict[torch.Tensor, Any] = {}
    emptied = []
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None and tensor.is_meta:
                    if tensor not in real:
                        real[tensor] = _empty_like(tensor)
                    tensors[name] = real[tensor]
                    emptied.append(module)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for module in dict.fromkeys(reversed(emptied)):  # A parent may overrule its children.
            for method in ("reset_parameters", "_reset_parameters"):
                if callable(reset := getattr(module, method, None)):
                    reset()
            # transformers initialises a module from the model, not from the module itself.
            if callable(reset := getattr(model, "_init_weights", None)):
                reset(module)
    tie_weights(model)
    model.to(device())


def _empty_like(tensor: torch.Tensor) -> torch.Tensor:
    empty = torch.empty_like(tensor, device="cpu")
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
