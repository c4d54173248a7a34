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
    dcp.save(_state(loop, with_optimizer=loop.index > 0), checkpoint_id=folder)
    extras = {name: extra.state_dict() for name, extra in _stateful(loop).items()}
    torch.save(extras, _extras_file(folder))


def load(loop: Loop, folder: Path) -> None:
    state = _state(loop, with_optimizer=loop.index > 0)
    if "optimizer" in state:
        # Asking made up state for every parameter, also for those that have never had any.
        saved = dcp.FileSystemReader(folder).read_metadata().planner_data.values()
        trained = {path[2] for path in saved if path[:2] == ("optimizer", "state")}
        made_up = state["optimizer"]["state"]
        state["optimizer"]["state"] = {name: made_up[name] for name in made_up if name in trained}
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(loop.model, state["model"])
    if "optimizer" in state:
        lenient = StateDictOptions(strict=False)
        set_optimizer_state_dict(loop.model, _optimizer(loop), state["optimizer"], options=lenient)
    for name, extra in torch.load(_extras_file(folder), weights_only=False).items():
        loop.extras[name].load_state_dict(extra)


def _state(loop: Loop, with_optimizer: bool) -> dict[str, Any]:
    state: dict[str, Any] = {"model": get_model_state_dict(loop.model)}
    # Reading a fresh optimizer's state makes it take a step.
    if with_optimizer:
        state["optimizer"] = get_optimizer_state_dict(loop.model, _optimizer(loop))
    return state


def _optimizer(loop: Loop) -> Any:
    """accelerate wraps the real one."""
    return getattr(loop.optimizer, "optimizer", loop.optimizer)


def _stateful(loop: Loop) -> dict[str, Any]:
    return {name: extra for name, extra in loop.extras.items() if hasattr(extra, "load_state_dict")}


def _extras_file(folder: Path) -> Path:
    return folder / f"extras-{dist.get_rank()}.pt"
