"""The training loop that shardcheck supplies for a `Scenario`."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from shardcheck.errors import BadInput
from shardcheck.launch.device import device
from shardcheck.launch.rank import seed_everything
from shardcheck.record.randomness import RandomState
from shardcheck.record.trees import map_tensors
from shardcheck.scenario import Loop, Scenario

SCHEDULER = "scheduler"
"""The key in `Loop.extras` of what `Scenario.schedule` built."""

_MODEL_SEED = 0
_BATCH_SEED = 1000
_LEARNING_RATE = 1e-3


def batch_generator(rank: int) -> torch.Generator:
    """The generator from which a rank draws its batches. Every run gives a rank the same one."""
    return torch.Generator().manual_seed(_BATCH_SEED + rank)


def build_loop(
    scenario: Scenario,
    rank: int,
    *,
    generator: torch.Generator | None = None,
    on_model: Callable[[nn.Module], None] = lambda model: None,
) -> Loop:
    """Builds the model, wraps it and makes its optimizer. `on_model` gets the unwrapped model."""
    if scenario.origin:
        os.environ.update(scenario.origin.environment)
    model = _build_model(scenario)
    on_model(model)
    if device().type != "cpu" and not any(parameter.is_meta for parameter in model.parameters()):
        model.to(device())
    model, optimizer, extras = _set_up(scenario, model)
    if scenario.schedule:
        extras[SCHEDULER] = scenario.schedule(optimizer)
    generator = generator or batch_generator(rank)
    loop = Loop(
        model,
        optimizer,
        next_batch=lambda: draw_batch(scenario, generator),
        loss=lambda batch: _scalar_loss(scenario, loop.model, batch),
        extras=extras,
    )
    return loop


def draw_batch(scenario: Scenario, generator: torch.Generator) -> Any:
    assert scenario.batch is not None
    batch, target = scenario.batch(generator), device()
    return batch if target.type == "cpu" else map_tensors(lambda tensor: tensor.to(target), batch)


def take_step(scenario: Scenario, loop: Loop) -> None:
    (scenario.step or _default_step)(loop)
    if scenario.schedule:
        loop.extras[SCHEDULER].step()
    loop.index += 1


def _default_step(loop: Loop) -> None:
    loop.loss(loop.next_batch()).backward()
    loop.optimizer.step()
    loop.optimizer.zero_grad()


def _build_model(scenario: Scenario) -> nn.Module:
    """Builds the model from the same seed on all ranks, then restores this rank's RNG state."""
    rng_state = RandomState.capture()
    seed_everything(_MODEL_SEED)
    model = _require_module("model", scenario.model())
    rng_state.restore()
    return model


def _set_up(scenario: Scenario, model: nn.Module) -> tuple[nn.Module, Any, dict[str, Any]]:
    """Returns the wrapped model, the optimizer and `Loop.extras`."""
    if scenario.setup:
        parts = scenario.setup(model)
        if not (isinstance(parts, tuple | list) and len(parts) in (2, 3)):
            raise BadInput(
                f"The scenario's `setup` returned {_described(parts)}.",
                "return (model, optimizer), or (model, optimizer, a dict of extras).",
            )
        return _require_module("setup", parts[0]), parts[1], dict(*parts[2:])
    assert scenario.wrap is not None
    # `fully_shard` works in place, so a `wrap` that returns nothing is complete.
    wrapped = scenario.wrap(model)
    model = model if wrapped is None else _require_module("wrap", wrapped)
    if scenario.optimizer is None:
        return model, torch.optim.AdamW(model.parameters(), lr=_LEARNING_RATE), {}
    optimizer = scenario.optimizer(model)
    if not (scenario.step or hasattr(optimizer, "step")):
        raise BadInput(
            f"The scenario's `optimizer` returned {_described(optimizer)}.",
            "return a torch.optim.Optimizer.",
        )
    return model, optimizer, {}


def _scalar_loss(scenario: Scenario, model: nn.Module, batch: Any) -> Tensor:
    assert scenario.loss is not None
    loss = scenario.loss(model, batch)
    if not (isinstance(loss, Tensor) and loss.numel() == 1):
        raise BadInput(
            f"The scenario's `loss` returned {_described(loss)}, not a scalar tensor.",
            "return one number as a tensor: reduce it with .mean(), or take the output's .loss.",
        )
    return loss


def _require_module(function: str, value: object) -> nn.Module:
    if not isinstance(value, nn.Module):
        raise BadInput(
            f"The scenario's `{function}` gave {_described(value)} for the model.",
            "return the torch.nn.Module.",
        )
    return value


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
