"""Keeps a script's models small enough to check: by `--shrink`, or by refusing them."""

import functools
import re
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardcheck.hf import diffusion
from shardcheck.launch.device import device
from shardcheck.launch.rank import Rank
from shardcheck.patching import when_imported
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.programs.size_limit import SizeLimit, guard_new_models
from shardcheck.shrink.constructors import shrink_constructors
from shardcheck.shrink.shrinker import Shrinker
from shardcheck.shrink.wrap_policies import wrap_as_at_full_size

_WITHOUT_SHRINK = "add --shrink, or give the script a smaller model."
_AT_FULL_SIZE = "`shardcheck plan` and `memory` take the script as it is, at its full size."


def limit_model_size(command: ScriptCommand, rank: Rank, note: Callable[[str], None]) -> ExitStack:
    """Returns the context in which to run the script."""
    shrinker, context = None, ExitStack()
    if command.shrink:
        shrinker = Shrinker(command.shrink_set, rank.emit, note, rank.end)
        shrink_constructors(shrinker)
        wrap_as_at_full_size(shrinker)
        # The models exist by the first step, and a script that is stopped never leaves `context`.
        note_once = functools.cache(shrinker.note_what_was_missed)
        register_optimizer_step_pre_hook(lambda *_: note_once())
        context.callback(note_once)

    def advice() -> str:
        if shrinker:
            return shrinker.advice()
        return f"{_WITHOUT_SHRINK} {_AT_FULL_SIZE}"

    limit = SizeLimit(rank, advice)
    guard_new_models(limit)

    def patch_transformers(_module: object) -> None:
        from shardcheck.hf import pretrained

        if shrinker:
            pretrained.shrink_pretrained(shrinker)
        else:
            pretrained.weigh_before_loading(limit.require)
        if shrinker or device().type == "cpu":
            pretrained.replace_flash_attention(note)

    def patch_diffusers(modeling: Any) -> None:
        if shrinker:
            imports = command.script.imports
            encodes_text = any(re.match(r"transformers|.*Pipeline", name) for name in imports)
            diffusion.shrink_diffusers(modeling.ModelMixin, shrinker, encodes_text)
        else:
            diffusion.weigh_before_loading(modeling.ModelMixin, limit.require)

    when_imported("transformers.modeling_utils", patch_transformers)
    when_imported("diffusers.models.modeling_utils", patch_diffusers)
    return context
