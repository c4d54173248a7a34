"""accelerate, which without a GPU silently drops FSDP and runs DDP or unsynchronised copies."""

import functools
import inspect
import os
import pkgutil
from typing import Any

from packaging.version import Version

from shardcheck.data.libraries import Library, register
from shardcheck.errors import BadInput
from shardcheck.integrations.hooks import (
    Configuring,
    ScriptRank,
    in_reference,
    in_script,
    when_configuring,
)
from shardcheck.patching import (
    Function,
    patch,
    patch_everywhere,
    returning,
    temporarily,
    when_imported,
)

register(
    Library(
        "accelerate",
        tested=("1.0", "1.16"),
        is_framework=True,
        sees_the_cpu=True,
        preload="server",
        takes_config=True,
    )
)


@functools.cache
def enable_accelerate_on_cpu() -> None:
    """Makes accelerate and Trainer use real FSDP on the CPU. The process group must exist."""
    import accelerate

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    # When a script does not use FSDP, accelerate would pass the index of a GPU to DDP.
    os.environ["ACCELERATE_BYPASS_DEVICE_MAP"] = "true"
    backend = "gloo", accelerate.DistributedType.MULTI_GPU
    patch(accelerate.PartialState, "_prepare_backend", returning(backend))
    patch(accelerate.Accelerator, "__init__", _init_with_autocast)
    patch(accelerate.FullyShardedDataParallelPlugin, "__post_init__", init_plugin_on_cpu)
    when_imported("transformers.training_args", _allow_bf16)


def _allow_bf16(training_args: Any) -> None:
    """Trainer refuses `bf16=True` unless it finds a GPU that supports bf16."""
    patch(training_args, "is_torch_bf16_gpu_available", returning(True))


def _init_with_autocast(init: Function, accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    """accelerate turns autocast off for fp16 on the CPU, so a model would crash on mixed dtypes."""
    import torch

    init(accelerator, *args, **kwargs)
    if accelerator.mixed_precision == "fp16":
        accelerator.native_amp = True
        accelerator.scaler = torch.amp.GradScaler("cpu", enabled=False)


def init_plugin_on_cpu(post_init: Function, plugin: Any) -> None:
    """Makes the FSDP plugin accept `sync_module_states` on the CPU, and not initialise CUDA."""
    import torch

    try:
        with temporarily(torch.cuda, "current_device", returning("cpu")):
            post_init(plugin)
    except RuntimeError:
        # With `sync_module_states` the plugin raises if it finds no GPU. By then it has read every
        # setting, so the error is safe to ignore.
        if not plugin.sync_module_states:
            raise
    if plugin.sync_module_states:
        plugin.param_init_fn = lambda module: module.to_empty(device="cpu", recurse=False)


@in_script("accelerate")
def _use_fsdp_without_a_gpu(_accelerate: Any, rank: ScriptRank) -> None:
    if not rank.has_gpu:
        enable_accelerate_on_cpu()


@when_configuring("accelerate.utils.dataclasses")
def _amend_plugin(dataclasses: Any, configuring: Configuring) -> None:
    def init(original: Function, plugin: Any, /, *args: Any, **kwargs: Any) -> None:
        # What the plugin is not given, it reads from the variables that the config has set.
        has_config = os.environ.get("ACCELERATE_USE_FSDP") == "true" and not (args or kwargs)
        values = configuring.values_for("accelerate config" if has_config else "accelerate plugin")
        original(plugin, *args, **{**kwargs, **values})

    patch(dataclasses.FullyShardedDataParallelPlugin, "__init__", init)


def why_no_tensor_parallel() -> str | None:
    """Why `Accelerator.prepare` would crash on a tensor-parallel model under FSDP2, if it would."""
    import accelerate
    import transformers

    prepare = getattr(accelerate.Accelerator, "_prepare_tp", None)
    if prepare is None or "ReplicateParallel" not in inspect.unwrap(prepare).__code__.co_names:
        return None
    try:
        pkgutil.resolve_name("transformers.integrations.tensor_parallel:ReplicateParallel")
    except (AttributeError, ImportError):
        return (
            f"accelerate {accelerate.__version__} cannot combine tensor parallelism with FSDP2 "
            f"under transformers {transformers.__version__}, from which it imports a "
            "ReplicateParallel that is gone. A real job crashes in Accelerator.prepare"
        )
    return None


@in_script("accelerate.accelerator")
def _explain_a_broken_tensor_parallel(accelerator: Any, _rank: ScriptRank) -> None:
    def prepare(original: Function, /, *args: Any) -> Any:
        try:
            return original(*args)
        except ImportError:
            if (reason := why_no_tensor_parallel()) is None:
                raise
            raise BadInput(
                f"{reason}.",
                "install versions of the two that fit, or launch without an FSDP config and load "
                "the model with distributed_config=DistributedConfig(tp_size=..., fsdp_size=...).",
            ) from None

    if hasattr(accelerator.Accelerator, "_prepare_tp"):  # It came with 1.10.
        patch(accelerator.Accelerator, "_prepare_tp", prepare)


@in_script("accelerate.state")
def _join_the_existing_group(state: Any, rank: ScriptRank) -> None:
    # Under NCCL accelerate calls `init_process_group` itself, with the backend that it needs.
    if not rank.has_nccl:
        patch(state.PartialState, "__init__", rank.joining_group)


@in_script("accelerate.tracking")
def _find_no_trackers(tracking: Any, _rank: ScriptRank) -> None:
    patch_everywhere(tracking, "filter_trackers", lambda *_, **__: [])


@in_reference("accelerate.utils.fsdp_utils")
def _load_without_meshes(fsdp_utils: Any, _: None) -> None:
    """Before 1.16, accelerate takes every parameter for a DTensor as it sends rank 0's weights.

    The reference's parameters are plain tensors, which have no `device_mesh`.
    """
    import accelerate
    import torch

    def load(_original: Function, accelerator: Any, model: Any, whole: Any, **_: Any) -> Any:
        loaded = {}
        for name, empty in model.state_dict().items():
            loaded[name] = torch.empty_like(empty, device=accelerator.device)
            if accelerator.is_main_process:
                loaded[name].copy_(whole[name])
            torch.distributed.broadcast(loaded[name], src=0)
        model.load_state_dict(loaded, assign=True)
        return model

    if (1, 6) <= Version(accelerate.__version__).release[:2] < (1, 16):
        patch(fsdp_utils, "fsdp2_load_full_state_dict", load)
