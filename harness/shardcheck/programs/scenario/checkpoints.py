"""The default way to save and restore a loop, with `torch.distributed.checkpoint`."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from shardcheck.scenario import Loop


def save(loop: Loop, folder: Path) -> None:
    dcp.save(_state_dict(loop), checkpoint_id=folder)
    extras = {}
    for name, extra in loop.extras.items():
        if hasattr(extra, "load_state_dict"):
            extras[name] = extra.state_dict()
    torch.save(extras, _extras_file(folder))


def load(loop: Loop, folder: Path) -> None:
    state = _state_dict(loop)
    if "optimizer" in state:
        # `get_optimizer_state_dict` takes a dummy step, which creates state for parameters that had
        # none. Keep only the FQNs that are in the checkpoint, or `dcp.load` would miss the others.
        saved = dcp.FileSystemReader(folder).read_metadata().planner_data.values()
        trained = {path[2] for path in saved if path[:2] == ("optimizer", "state")}
        by_fqn = state["optimizer"]["state"]
        state["optimizer"]["state"] = {fqn: by_fqn[fqn] for fqn in by_fqn if fqn in trained}
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(loop.model, state["model"])
    if "optimizer" in state:
        lenient = StateDictOptions(strict=False)
        set_optimizer_state_dict(loop.model, _optimizer(loop), state["optimizer"], options=lenient)
    for name, extra in torch.load(_extras_file(folder), weights_only=False).items():
        loop.extras[name].load_state_dict(extra)


def _state_dict(loop: Loop) -> dict[str, Any]:
    state: dict[str, Any] = {"model": get_model_state_dict(loop.model)}
    # Before the first step there is no optimizer state, and asking for it would take a dummy step.
    if loop.index > 0:
        state["optimizer"] = get_optimizer_state_dict(loop.model, _optimizer(loop))
    return state


def _optimizer(loop: Loop) -> Any:
    """The torch optimizer, which accelerate wraps in an `AcceleratedOptimizer`."""
    return getattr(loop.optimizer, "optimizer", loop.optimizer)


def _extras_file(folder: Path) -> Path:
    return folder / f"extras-{dist.get_rank()}.pt"
