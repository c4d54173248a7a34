"""Tiny transformers models, their tasks, and accelerate and Trainer configs."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardcheck.hf.config.scenario import configured_scenario, with_config
    from shardcheck.hf.scenarios import model_scenario

__all__ = ["configured_scenario", "model_scenario", "with_config"]


def __getattr__(name: str) -> object:
    """Imports on first use: transformers and accelerate's launcher take seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "model_scenario":
        from shardcheck.hf import scenarios

        return scenarios.model_scenario
    from shardcheck.hf.config import scenario

    return getattr(scenario, name)
