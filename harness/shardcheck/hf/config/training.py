"""Trains a Scenario as a plain accelerate loop does, or as Trainer does: set-up and step."""

import contextlib
import os
import tempfile
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import fsdp_utils, is_peft_model
from torch import nn
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerCallback, TrainingArguments

from shardcheck.hf.config.launch_config import LaunchConfig
from shardcheck.hf.config.model_parallel import own_part, with_tensor_parallel
from shardcheck.hf.config.tensor_plan import split_by_plan
from shardcheck.hf.config.trainer import as_loaded, usual_fsdp
from shardcheck.integrations.accelerate import enable_accelerate_on_cpu
from shardcheck.launch.device import device
from shardcheck.parallel import wrapping
from shardcheck.parallel.fsdp_on_cpu import set_ranks_per_node
from shardcheck.patching import override, patch, returning
from shardcheck.scenario import Loop, Scenario

Prepared = tuple[nn.Module, Any, dict[str, Any]]
"""The wrapped model, the optimizer and `Loop.extras`."""

_LEARNING_RATE = 1e-3


def enter_launch(config: LaunchConfig) -> None:
    """Gives this rank the environment that `accelerate launch` would give it under `config`."""
    ranks = dist.get_world_size()
    os.environ.update(config.environment_on(ranks), ACCELERATE_TORCH_DEVICE=str(device()))
    set_ranks_per_node(config.shape.on(ranks).shards)
    if device().type == "cpu":
        enable_accelerate_on_cpu()


def set_up_accelerate(
    scenario: Scenario, config: LaunchConfig, model: nn.Module, units: set[nn.Module] | None
) -> Prepared:
    """`units`, if given, are wrapped in place of the modules that the config's policy selects."""
    accelerator = Accelerator()
    extras = {"accelerator": accelerator}
    make_optimizer = scenario.optimizer or _adamw
    has_tp = config.mesh_on(dist.get_world_size()).tp > 1
    if has_tp and config.is_for_dry_run:
        if accelerator.mixed_precision != "no":
            _make_master_weights(model)
        split_by_plan(model, accelerator.torch_device_mesh["tp"])
        accept_split_model(accelerator.state.fsdp_plugin)
    elif has_tp:
        paths = wrapping.paths_where(model, (units or ()).__contains__)
        model = with_tensor_parallel(model, accelerator.torch_device_mesh)
        units = units and wrapping.modules_at(paths, model)
    if units is not None:
        wrap_exactly(units, accelerator.state.fsdp_plugin)
    if config.settings.version != 1:
        model, optimizer = accelerator.prepare(model, make_optimizer(model))
        return model, optimizer, extras
    if is_peft_model(model):
        from peft.utils.other import fsdp_auto_wrap_policy

        # Trainer does the same under FSDP1.
        accelerator.state.fsdp_plugin.auto_wrap_policy = fsdp_auto_wrap_policy(model)
    # FSDP1 may replace the parameters, so the optimizer has to come second.
    model = accelerator.prepare(model)
    return model, accelerator.prepare(make_optimizer(model)), extras


def _make_master_weights(model: nn.Module) -> None:
    """accelerate does so by assigning to `.data`, which leaves a DTensor's shard as it is."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def accept_split_model(plugin: Any) -> None:
    """Makes `Accelerator.prepare` take a model that torch's tensor parallelism has split."""
    # That way of loading takes each tensor of rank 0 for the whole one.
    plugin.cpu_ram_efficient_loading = False
    # It would only wrap the other parameters as replicated DTensors, which takes no memory.
    override(Accelerator, "_prepare_tp", lambda _accelerator, *objects: objects)


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE)


def accelerate_step(loop: Loop) -> None:
    accelerator = loop.extras["accelerator"]
    with own_part(accelerator, loop.next_batch()) as batch:
        accelerator.backward(loop.loss(batch))
    loop.optimizer.step()
    loop.optimizer.zero_grad()


class _LoopBegins(Exception):
    """Leaves `Trainer.train` once it has prepared the model and the optimizer."""


class _StopBeforeTheLoop(TrainerCallback):
    def on_train_begin(self, *_args: Any, **_kwargs: Any) -> None:
        raise _LoopBegins


def set_up_trainer(
    scenario: Scenario, config: LaunchConfig, model: nn.Module, units: set[nn.Module] | None
) -> Prepared:
    """Like `set_up_accelerate`, but runs `Trainer.train` up to its loop."""

    class ScenarioTrainer(Trainer):
        def create_optimizer(self, model: nn.Module | None = None) -> Any:
            if scenario.optimizer:
                self.optimizer = scenario.optimizer(self.model if model is None else model)
            # Older versions of transformers have no such parameter.
            return super().create_optimizer() if model is None else super().create_optimizer(model)

        def get_train_dataloader(self) -> Any:
            return DataLoader(range(scenario.steps))  # type: ignore[arg-type]

    with tempfile.TemporaryDirectory() as unused:
        arguments = TrainingArguments(
            output_dir=unused,
            fsdp=usual_fsdp(),  # type: ignore[arg-type]
            fsdp_config=as_loaded(config.data),
            learning_rate=_LEARNING_RATE,
            lr_scheduler_type="constant",
            max_steps=scenario.steps,
            report_to="none",
        )
        trainer: Any = ScenarioTrainer(model, arguments, callbacks=[_StopBeforeTheLoop()])
    if units is not None:
        wrap_exactly(units, trainer.accelerator.state.fsdp_plugin)
    with contextlib.suppress(_LoopBegins):
        trainer.train()
    trainer.current_gradient_accumulation_steps = 1
    extras = {"trainer": trainer, "accelerator": trainer.accelerator}
    return trainer.model_wrapped, trainer.optimizer, extras


def trainer_step(loop: Loop) -> None:
    trainer = loop.extras["trainer"]
    trainer.compute_loss = lambda _model, batch, **_: loop.loss(batch)
    trainer.training_step(loop.model, loop.next_batch())
    trainer.accelerator.clip_grad_norm_(loop.model.parameters(), trainer.args.max_grad_norm)
    loop.optimizer.step()
    loop.model.zero_grad()


def wrap_exactly(modules: Collection[nn.Module], plugin: Any) -> None:
    """Makes accelerate's wrap policy select these modules, for the rest of this process."""

    def selects(module: nn.Module) -> bool:
        return getattr(module, "_checkpoint_wrapped_module", module) in modules

    if getattr(plugin.auto_wrap_policy, "__name__", "") == "transformer_auto_wrap_policy":
        return  # A fix is being tried in place of the config's policy.
    if getattr(plugin, "fsdp_version", 1) == 1:
        plugin.auto_wrap_policy = partial(lambda_auto_wrap_policy, lambda_fn=selects)
    else:
        # Under FSDP2 accelerate silently drops a custom policy, so it must be monkey-patched.
        patch(fsdp_utils, "fsdp2_prepare_auto_wrap_policy", returning(selects))
