"""wandb runs in its disabled mode, because scripts read their settings back from `wandb.config`."""

import os
from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import Function, override, patch, returning

register(Library("wandb", script_environment=(("WANDB_MODE", "disabled"),)))


@in_script("wandb")
def _disable(wandb: Any, _rank: ScriptRank) -> None:
    def init(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        os.environ["WANDB_MODE"] = "disabled"
        return original(*args, **kwargs | {"mode": "disabled"})

    # If wandb is not installed, `import wandb` can still find a `wandb` folder of old logs.
    if hasattr(wandb, "init"):
        patch(wandb, "init", init)
        override(wandb, "login", returning(True))
