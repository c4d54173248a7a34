"""Keeps a script's models small enough to check: by `--shrink`, or by refusing them."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardcheck.launch.device import device
from shardcheck.launch.rank import Rank
from shardcheck.patching import when_imported
from shardcheck.programs.script.source import ScriptCommand
from shardcheck.programs.size_limit import SizeLimit, guard_new_models, weight_bytes
from shardcheck.shrink.constructors import shrink_constructors
from shardcheck.shrink.shrinker import Shrinker
from shardcheck.shrink.wrap_policies import wrap_as_at_full_size


def limit_model_size(command: ScriptCommand, rank: Rank, note: Callable[[str], None]) -> ExitStack:
    """Returns the context in which to run the script."""
    fix = "add --shrink, or give the script a smaller model."
    if command.shrink:
        fix = "name the model's sizes with --shrink-set NAME=VALUE, or give it smaller ones."
    limit = SizeLimit(rank, fix)
    guard_new_models(limit)
    shrinker, context = None, ExitStack()
    if command.shrink:
        shrinker = Shrinker(command.shrink_set, rank.emit, note, rank.end)
        shrink_constructors(shrinker)
        wrap_as_at_full_size(shrinker)
        # The models exist by the first step, and a script that is stopped never leaves `context`.
        note_once = functools.cache(shrinker.note_what_was_missed)
        register_optimizer_step_pre_hook(lambda *_: note_once())
        context.callback(note_once)

    def weigh(name: str, model: nn.Module) -> None:
        limit.require(name, weight_bytes(model))

    def patch_transformers(_module: object) -> None:
        from shardcheck.hf import pretrained

        if shrinker:
            pretrained.shrink_pretrained(shrinker)
        else:
            pretrained.weigh_before_loading(weigh)
        if shrinker or device().type == "cpu":
            pretrained.replace_flash_attention(note)

    when_imported("transformers.modeling_utils", patch_transformers)
    return context
