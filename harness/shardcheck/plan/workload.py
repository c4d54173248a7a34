"""Fits a Scenario to a Workload: its size, its step, and checkpointing."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardcheck.data.quantities import counted
from shardcheck.errors import BadInput, reason_of
from shardcheck.options import Workload
from shardcheck.parallel.wrapping import layers_of
from shardcheck.scenario import Loop, Scenario, is_resizable

_POSITION_OFFSET = 2
"""RoBERTa and similar models number their positions from 2, so they take 2 tokens fewer."""


def at_full_size(scenario: Scenario, workload: Workload, plain: bool = False) -> Scenario:
    """The scenario that a dry run takes: a shrunk model is replaced by the full-size one."""
    if scenario.origin and is_resizable(scenario.model):
        full = scenario.origin.full_size(workload.seq_len, workload.batch_size, plain)
        # Without a launch config, replace only the model and the generated batch, since the
        # user may have replaced the scenario's wrap policy or loop.
        batch = full.batch if is_resizable(scenario.batch) else scenario.batch
        grown = replace(scenario, model=full.model, batch=batch, origin=full.origin)
        if is_resizable(scenario.optimizer):
            grown = replace(grown, optimizer=full.optimizer)
        scenario = full if scenario.origin.has_config else grown
    if (workload.seq_len or workload.batch_size) and not is_resizable(scenario.batch):
        raise BadInput(
            "A sequence length or batch size applies to --model; a Scenario brings its own batch.",
            "leave it out, and set the size in the scenario's `batch`.",
        )
    if workload.forward_only:
        step = _forward_without_labels if is_resizable(scenario.batch) else _forward_with_loss
        scenario = replace(scenario, step=step, schedule=None)
    if workload.checkpointing:
        scenario = with_model_changed(scenario, enable_checkpointing)
    return scenario


def pad(batch: Any, scenario: Scenario, workload: Workload) -> str | None:
    """Gives a generated text batch a padding mask in place, as most real batches have one.

    Returns a sentence that describes the batch, or None if the batch is the user's own.
    """
    if not is_resizable(scenario.batch):
        return None
    if "input_ids" not in batch:
        if workload.seq_len:
            raise BadInput("This model takes images, not sequences.", "leave the length out.")
        return f"Each rank's batch is {counted(len(batch['labels']), 'image')}."
    size, length = batch["input_ids"].shape
    described = f"Each rank's batch is {size:,} x {length:,} tokens"
    if workload.unpadded:
        return f"{described}, without padding."
    mask = batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    mask[0, max(1, length - 1) :] = 0
    return f"{described}, with padding and so with an attention mask; see --unpadded."


def require_positions(model: nn.Module, workload: Workload, error: BaseException) -> None:
    """Raises `BadInput` if the crash `error` is explained by too long a sequence.

    This cannot be checked beforehand: only models with learned position embeddings are limited
    by `max_position_embeddings`.
    """
    positions = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    if workload.seq_len and 0 < positions < workload.seq_len + _POSITION_OFFSET:
        raise BadInput(
            f"The model has {positions:,} positions, and fails on {workload.seq_len:,} tokens: "
            f"{reason_of(error)}",
            "give a shorter sequence length.",
        )


def loads_whole(scenario: Scenario, workload: Workload) -> bool:
    """Whether the unsharded model is put on the GPU before it is wrapped.

    With a launch config it is not: accelerate leaves it on the host, and FSDP moves each unit.
    """
    if workload.load == "auto":
        return not (scenario.origin and scenario.origin.has_config)
    return workload.load == "device"


def with_model_changed(scenario: Scenario, change: Callable[[nn.Module], object]) -> Scenario:
    def build() -> nn.Module:
        model = scenario.model()
        if isinstance(model, nn.Module):  # Otherwise `build_loop` reports the mistake.
            change(model)
        return model

    return replace(scenario, model=build)


def enable_checkpointing(model: nn.Module) -> None:
    """Turns on activation checkpointing: by transformers' method, or else around each layer."""
    for module in model.modules():
        if getattr(module, "supports_gradient_checkpointing", False):
            old_name: Any = module.gradient_checkpointing_enable
            getattr(module, "activation_checkpointing_enable", old_name)()
            return
    layers = layers_of(model) or layers_of(model, with_torch_classes=True)
    if not layers:
        raise BadInput(
            f"{type(model).__name__} has no repeated layers to checkpoint.",
            "leave checkpointing out, and call torch.utils.checkpoint in the model.",
        )
    for layer in layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)


def _forward_with_loss(loop: Loop) -> None:
    loop.loss(loop.next_batch())


def _forward_without_labels(loop: Loop) -> None:
    """The forward pass of inference: given labels, a transformers model would compute a loss."""
    batch = loop.next_batch()
    labels = batch.pop("labels")
    if loop.model.config.is_encoder_decoder and labels.shape == batch["input_ids"].shape:
        batch["decoder_input_ids"] = labels
    loop.model(**batch)
