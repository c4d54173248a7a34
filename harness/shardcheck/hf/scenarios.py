"""The Scenario behind `--model`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from transformers.utils import logging

from shardcheck.errors import BadInput, reason_of
from shardcheck.hf.architecture import Architecture, for_training
from shardcheck.hf.lora import require_peft
from shardcheck.hf.notes import config_notes, full_size_notes, input_notes, shrinking_notes
from shardcheck.hf.policy import Policy, require_choices
from shardcheck.hf.shrink.config import cannot_shrink, shrink_config
from shardcheck.hf.source import load_config
from shardcheck.hf.tasks import choose_task, require_task
from shardcheck.hf.trial import loss_of, working_batches
from shardcheck.parallel import wrapping
from shardcheck.scenario import Origin, Scenario


def model_scenario(
    model: str,
    *,
    task: str | None = None,
    fsdp: int = 2,
    wrap: Sequence[str] = (),
    min_params: int | None = None,
    precision: str = "fp32",
    lora: bool = False,
    trust_remote_code: bool = False,
    **config_overrides: Any,
) -> Scenario:
    """A tiny, random counterpart of a transformers model, sharded and ready to train.

    `model` is a model type, a hub id or a folder, of which only the config is read.
    The units are the modules of the classes in `wrap`, or those that a threshold of
    `min_params` selects at full size; by default, the model's repeated layers.
    `config_overrides` change the full-size config before it is shrunk.
    Adjust the result with `dataclasses.replace`.
    """
    policy = Policy(fsdp, precision, wrapping.class_names(wrap), adapters=lora)
    require_choices(fsdp, precision, policy.classes, min_params)
    if task is not None:
        require_task(task)
    if lora:
        require_peft()
    with _quiet_transformers():
        config = load_config(model, trust_remote_code=trust_remote_code, **config_overrides)
        task = choose_task(config, task)
        full = Architecture(for_training(config, task), task, lora, trust_remote_code)
        tiny = replace(full, config=shrink_config(full.config))
        with _refusing(full):
            batches = working_batches(tiny)
            real, skeleton = full.on_meta(), tiny.on_meta()
    wrapping.require_classes(policy.classes, real, skeleton)
    if min_params is not None:
        policy = replace(policy, paths=wrapping.paths_by_size(real, min_params))
    at_any_size = (*config_notes(config, real), *input_notes(config, skeleton, batches))

    def full_size(seq_len: int | None, size: int | None) -> Scenario:
        origin = Origin(full_size, notes=(*at_any_size, *full_size_notes(batches)))
        real_batches = batches.for_real_size(full.config, seq_len, size)
        return Scenario(full.build, policy, real_batches, loss_of, name=name, origin=origin)

    name = f"{model} ({task})"
    notes = (*shrinking_notes(real, skeleton), *at_any_size, *policy.notes(skeleton))
    origin = Origin(full_size, notes=notes)
    return Scenario(tiny.build, policy, batches, loss_of, name=name, origin=origin)


@contextmanager
def _refusing(architecture: Architecture) -> Iterator[None]:
    """A model that fails before FSDP touches it says nothing about FSDP."""
    try:
        yield
    except BadInput:
        raise
    except ImportError as error:
        cause = reason_of(error).partition(". ")[0].rstrip(".")
        raise BadInput(f"{cause}.", "install what it needs, and run again.") from error
    except Exception as error:
        raise cannot_shrink(architecture.config, error) from error


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its warnings would be about default configs and tiny ones, which the user never wrote."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
