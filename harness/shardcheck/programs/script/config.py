"""Applies an accelerate or Trainer config to the script that this rank is about to run."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from accelerate import FullyShardedDataParallelPlugin
from torch import nn
from transformers import TrainingArguments

from shardcheck.errors import BadInput, Refuse, reason_of
from shardcheck.hf.config import notes, trainer
from shardcheck.hf.config.formats import TRAINER
from shardcheck.hf.config.launch_config import LaunchConfig, mesh_of
from shardcheck.hf.config.settings import Settings, trainer_settings
from shardcheck.hf.config.training import enter_launch
from shardcheck.parallel.wrapping import require_classes
from shardcheck.patching import Function, patched


def launch_with(config: LaunchConfig, note: Callable[[str], None], refuse: Refuse) -> None:
    """Sets this rank up as `accelerate launch` would, and passes a Trainer config to Trainer."""
    enter_launch(config)
    if config.kind == "trainer":
        _give_to_trainer(config, note, refuse)
    else:
        _note_trainer_overrides(config, note)

    @patched(FullyShardedDataParallelPlugin, "set_auto_wrap_policy")
    def set_policy(original: Function, plugin: Any, model: nn.Module) -> None:
        try:
            original(plugin, model)
        except ValueError:
            # accelerate says that a class is missing, but not which one was meant.
            try:
                require_classes(config.settings.classes, model, model)
            except BadInput as error:
                where = f"{config.classes_at}: " if config.classes_at else ""
                refuse(BadInput(where + error.cause, error.fix))
            raise


def _give_to_trainer(config: LaunchConfig, note: Callable[[str], None], refuse: Refuse) -> None:
    """Uses the file as the `fsdp_config` of every `TrainingArguments` that the script makes."""
    # `__post_init__` rewrites `fsdp`, and may merge its options into `fsdp_config`. These are the
    # pairs that have been through that.
    completed: list[tuple[object, dict[str, Any]]] = []

    @patched(TrainingArguments, "__post_init__")
    def post_init(original: Function, arguments: Any) -> None:
        if (arguments.fsdp, arguments.fsdp_config) in completed:
            # This is a copy of earlier arguments. Replacing its `fsdp_config` would lose the
            # options that were merged in.
            original(arguments)
            return
        _note_changes(arguments, config, note)
        arguments.fsdp = arguments.fsdp or trainer.usual_fsdp()
        arguments.fsdp_config = trainer.as_loaded(config.data)
        settings = _settings_with(arguments.fsdp, config, refuse)
        original(arguments)
        completed.append((arguments.fsdp, arguments.fsdp_config))
        for text in _describe_settings(settings, arguments, config.world_size):
            note(text)


def _settings_with(fsdp: object, config: LaunchConfig, refuse: Refuse) -> Settings:
    try:
        return trainer_settings(config.data, fsdp)
    except Exception as error:  # Trainer has accepted the file alone, so `fsdp` is to blame.
        cause = f"Trainer refuses the script's fsdp={fsdp!r} with {config.path}: {reason_of(error)}"
        fix = f"change one of the two, or pass fsdp={trainer.usual_fsdp()!r}."
        refuse(BadInput(cause, fix))


def _note_changes(arguments: Any, config: LaunchConfig, note: Callable[[str], None]) -> None:
    """Says how the file changes the `TrainingArguments` that the script wrote."""
    if not arguments.fsdp:
        note(
            "The script's TrainingArguments leave FSDP off, and --config switched it on. "
            f"A real run needs fsdp={trainer.usual_fsdp()!r}, or Trainer ignores {config.path}."
        )
    elif arguments.fsdp is not True:
        note(f"The script's fsdp={arguments.fsdp!r} sets what {config.path} leaves open.")
    if arguments.fsdp_config and arguments.fsdp_config != config.path:
        note(f"{config.path} replaced the script's own fsdp_config.")


def _describe_settings(settings: Settings, arguments: Any, ranks: int) -> Iterator[str]:
    if arguments.bf16 or arguments.fp16:
        settings = replace(settings, precision="bf16" if arguments.bf16 else "fp16")
    yield from notes.effective_settings(TRAINER, settings)
    yield from notes.scaling(settings, mesh_of(settings), ranks)
    yield from notes.needing_gpus(settings)


def _note_trainer_overrides(config: LaunchConfig, note: Callable[[str], None]) -> None:
    @patched(TrainingArguments, "__post_init__")
    def post_init(original: Function, arguments: Any) -> None:
        if arguments.fsdp:
            note(
                "The script's TrainingArguments set fsdp, so Trainer's FSDP settings, "
                f"its defaults included, override those that accelerate reads from {config.path}."
            )
        original(arguments)
