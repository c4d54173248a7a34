"""The set-up and the step of a plain accelerate loop, and of Trainer."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import fsdp_utils, is_peft_model
from torch import nn
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from transformers import Trainer, TrainingArguments

from shardcheck.hf.config.launch_config import LaunchConfig
from shardcheck.integrations.accelerate import enable_accelerate_on_cpu
from shardcheck.launch.device import device
from shardcheck.parallel.fsdp_on_cpu import set_ranks_per_node
from shardcheck.patching import patch, returning
from shardcheck.scenario import Loop, Scenario

Prepared = tuple[nn.Module, Any, dict[str, Any]]
AdjustPlugin = Callable[[Any], None]

_LEARNING_RATE = 1e-3


def enter_launch(config: LaunchConfig) -> None:
    """Makes this rank one that `accelerate launch` started with `config`."""
    ranks = dist.get_world_size()
    os.environ.update(config.environment_on(ranks), ACCELERATE_TORCH_DEVICE=str(device()))
    set_ranks_per_node(config.shape.on(ranks).shards)
    if device().type == "cpu":
        enable_accelerate_on_cpu()


def _set_up_accelerate(
    scenario: Scenario, config: LaunchConfig, model: nn.Module, adjust: AdjustPlugin
) -> Prepared:
    accelerator = Accelerator()
    extras = {"accelerator": accelerator}
    build = scenario.optimizer or _adamw
    if config.settings.version:
        adjust(accelerator.state.fsdp_plugin)
    if config.settings.version != 1:
        model, optimizer = accelerator.prepare(model, build(model))
        return model, optimizer, extras
    if is_peft_model(model):
        use_peft_policy(model, accelerator)
    # FSDP1 may replace the parameters, so the optimizer has to come second.
    model = accelerator.prepare(model)
    return model, accelerator.prepare(build(model)), extras


def _accelerate_step(loop: Loop) -> None:
    loop.extras["accelerator"].backward(loop.loss(loop.next_batch()))
    loop.optimizer.step()
    loop.optimizer.zero_grad()


def _set_up_trainer(
    scenario: Scenario, config: LaunchConfig, model: nn.Module, adjust: AdjustPlugin
) -> Prepared:
    with tempfile.TemporaryDirectory() as unused:
        trainer = _trainer(scenario, config, model, unused)
    adjust(trainer.accelerator.state.fsdp_plugin)
    model = prepare_trainer(trainer)
    return model, trainer.optimizer, {"trainer": trainer, "accelerator": trainer.accelerator}


def _trainer_step(loop: Loop) -> None:
    trainer = loop.extras["trainer"]
    trainer.compute_loss = lambda _model, batch, **_: loop.loss(batch)
    trainer.training_step(loop.model, loop.next_batch())
    trainer.accelerator.clip_grad_norm_(loop.model.parameters(), trainer.args.max_grad_norm)
    loop.optimizer.step()
    loop.model.zero_grad()


def _trainer(scenario: Scenario, config: LaunchConfig, model: nn.Module, folder: str) -> Any:
    class ScenarioTrainer(Trainer):
        def create_optimizer(self, model: nn.Module | None = None) -> Any:
            if scenario.optimizer:
                self.optimizer = scenario.optimizer(self.model if model is None else model)
            return super().create_optimizer(model)

    arguments = TrainingArguments(
        output_dir=folder,
        fsdp=True,  # type: ignore[arg-type]
        fsdp_config=dict(config.data),
        learning_rate=_LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=scenario.steps,
        report_to="none",
    )
    return ScenarioTrainer(model, arguments)


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE)


BY_KIND = {
    "accelerate": (_set_up_accelerate, _accelerate_step),
    "trainer": (_set_up_trainer, _trainer_step),
}


def prepare_trainer(trainer: Any) -> nn.Module:
    """Wraps the model and builds the optimizer, as `Trainer.train` does before its loop."""
    model: nn.Module = trainer._prepare_for_training(trainer.args.max_steps, None, None)[0]
    trainer.current_gradient_accumulation_steps = 1
    return model


def use_peft_policy(model: nn.Module, accelerator: Any) -> None:
    """What Trainer does for a peft model under FSDP1."""
    from transformers.distributed.fsdp import update_fsdp_plugin_peft

    update_fsdp_plugin_peft(model, accelerator)


def wrap_exactly(modules: Collection[nn.Module], plugin: Any) -> None:
    """Makes accelerate's wrap policy select these modules, for the rest of this process."""

    def selects(module: nn.Module) -> bool:
        return getattr(module, "_checkpoint_wrapped_module", module) in modules

    if plugin.fsdp_version == 1:
        plugin.auto_wrap_policy = partial(lambda_auto_wrap_policy, lambda_fn=selects)
    else:
        # Under FSDP2 a policy of the caller's own is silently dropped.
        patch(fsdp_utils, "fsdp2_prepare_auto_wrap_policy", returning(selects))
