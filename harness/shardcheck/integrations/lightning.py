"""Lightning, whose Fabric and Trainer are also packaged under names of their own."""

from contextlib import ExitStack
from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import (
    Configuring,
    FakeCuda,
    ScriptRank,
    in_script,
    on_fake_cuda,
    when_configuring,
)
from shardcheck.patching import Function, override, patch, patch_everywhere, returning

register(Library("lightning", is_framework=True))
register(Library("lightning_fabric", is_framework=True))


@on_fake_cuda("lightning.fabric.accelerators.cuda", "lightning_fabric.accelerators.cuda")
def _accept_the_cpu(cuda: Any, place: FakeCuda) -> None:
    """Fabric is a library, so it sees the real `torch.cuda` and would find no GPU."""
    import torch.distributed as dist

    parallel_devices = staticmethod(lambda devices: [place(index) for index in devices])
    override(cuda, "num_cuda_devices", dist.get_world_size)
    override(cuda.CUDAAccelerator, "get_parallel_devices", parallel_devices)
    override(cuda.CUDAAccelerator, "setup_device", returning(None))
    override(cuda.CUDAAccelerator, "teardown", returning(None))


@when_configuring(
    *("lightning.fabric.strategies.fsdp", "lightning_fabric.strategies.fsdp"),
    *("lightning.pytorch.strategies.fsdp", "pytorch_lightning.strategies.fsdp"),
)
def _amend_strategy(fsdp: Any, configuring: Configuring) -> None:
    def init(original: Function, /, *args: Any, **kwargs: Any) -> None:
        values = dict(configuring.values_for("lightning"))
        if isinstance(names := values.get("auto_wrap_policy"), frozenset):
            # It selects what the set of classes does. Here they are known only by their names.
            values["auto_wrap_policy"] = lambda module, recurse, **_: (
                recurse or type(module).__name__ in names
            )
        original(*args, **{**kwargs, **values})

    patch(fsdp.FSDPStrategy, "__init__", init)


@when_configuring(
    *("lightning.fabric.fabric", "lightning_fabric.fabric"),
    *("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"),
)
def _amend_arguments(module: Any, configuring: Configuring) -> None:
    def init(original: Function, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **{**kwargs, **configuring.values_for("lightning", is_of_fsdp=False)})

    patch(getattr(module, "Trainer", None) or module.Fabric, "__init__", init)


@in_script("lightning.fabric.utilities.cloud_io", "lightning_fabric.utilities.cloud_io")
def _watch_saves(cloud_io: Any, rank: ScriptRank) -> None:
    """It has `torch.save` write to memory."""
    patch_everywhere(cloud_io, "_atomic_save", rank.saving(1, "filepath", "torch"))


@in_script("lightning.pytorch.trainer.call", "pytorch_lightning.trainer.call")
def _take_requests(calls: Any, rank: ScriptRank) -> None:
    def call_hooks(
        original: Function, trainer: Any, hook: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        # Checkpoints are among the monitoring callbacks, which come last.
        is_last = hook == "on_train_batch_end" and kwargs.get("monitoring_callbacks") is not False
        request = rank.after_step() if is_last else "go on"
        with ExitStack() as stack:
            for callback in trainer.checkpoint_callbacks if request != "go on" else ():
                if interval := getattr(callback, "_every_n_train_steps", 0):
                    callback._every_n_train_steps = 1
                    stack.callback(setattr, callback, "_every_n_train_steps", interval)
            result = original(trainer, hook, *args, **kwargs)
        if request == "stop":
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
            if trainer.check_val_every_n_epoch:
                trainer.check_val_every_n_epoch = 1
        return result

    patch(calls, "_call_callback_hooks", call_hooks)
