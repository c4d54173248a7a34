"""The tensor and context parallelism of `parallelism_config`, in shardcheck's own loop."""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

from shardcheck.hf.batches import IGNORED
from shardcheck.hf.config.tensor_plan import why_no_split
from shardcheck.hf.weights import PackedLinear
from shardcheck.integrations.accelerate import why_no_tensor_parallel
from shardcheck.launch.device import device
from shardcheck.launch.groups import cpu_group
from shardcheck.record.trees import map_tensors
from shardcheck.scenario import Scenario


def obstacle(scenario: Scenario, dimension: str, size: int, is_dry_run: bool) -> str | None:
    """Why this scenario cannot be trained with "tp" or "cp", if it cannot."""
    if scenario.setup or scenario.step:
        return "the scenario has a setup or a step of its own; a script can apply it"
    if is_dry_run and scenario.origin:
        scenario = scenario.origin.full_size(None, None)
    with torch.device("meta"):
        model: Any = scenario.model()
    if dimension == "tp" and is_dry_run:
        is_packed = any(isinstance(module, PackedLinear) for module in model.modules())
        return "4-bit layers cannot be split" if is_packed else why_no_split(model, size)
    if dimension == "tp":
        has_plan = getattr(type(model), "supports_tp_plan", None) and model.supports_tp_plan
        return why_no_tensor_parallel() or (None if has_plan else "the model has no tp_plan")
    generates = hasattr(model, "can_generate") and model.can_generate()
    if not generates or model.config.is_encoder_decoder or model.config.sub_configs:
        return "shardcheck splits only the batches of a causal language model"
    return None


def with_tensor_parallel(model: Any, mesh: Any) -> nn.Module:
    """The model, sharded by its own `tp_plan`. transformers applies one only as it loads."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        loaded = type(model).from_pretrained(
            folder, tp_plan="auto", tp_size=mesh["tp"].size(), device_mesh=mesh
        )
    sharded: nn.Module = loaded.train(model.training)
    return sharded


@contextlib.contextmanager
def own_part(accelerator: Any, batch: Any) -> Iterator[Any]:
    """Gives this rank's part of its batch, and keeps ring attention on until backward is over."""
    parallelism = getattr(accelerator, "parallelism_config", None)
    if parallelism and parallelism.non_data_parallel_size > 1:
        batch = _shared_by(parallelism.non_data_parallel_size, batch)
    if not (parallelism and parallelism.cp_enabled):
        yield batch
        return
    tokens = batch["input_ids"]
    # Labels and positions must be made before the split. Ring attention takes no mask.
    split = {
        "input_ids": tokens.clone(),
        "shift_labels": functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED),
        "position_ids": torch.arange(tokens.size(1), device=tokens.device).repeat(len(tokens), 1),
    }
    # FSDP averages over these ranks, whose parts may have different numbers of labels.
    share = (split["shift_labels"] != IGNORED).sum() / parallelism.cp_size
    buffers = list(split.values())
    with accelerator.maybe_context_parallel(buffers, [1] * len(buffers), set(buffers)):
        yield {**split, "labels": split["shift_labels"], "num_items_in_batch": share}


def _shared_by(neighbours: int, batch: Any) -> Any:
    """The batch of the first of these ranks. accelerate's data loader gives them one too."""
    if dist.get_backend() == "fake":  # A dry run has only rank 0.
        return batch
    batches = [None] * dist.get_world_size()
    dist.all_gather_object(batches, map_tensors(torch.Tensor.cpu, batch), group=cpu_group())
    first = dist.get_rank() // neighbours * neighbours
    return map_tensors(lambda tensor: tensor.to(device()), batches[first])
