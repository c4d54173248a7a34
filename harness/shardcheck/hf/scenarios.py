"""The Scenario behind `--model`, and notes on how its tiny model differs from the real one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import transformers
from packaging.version import Version
from torch import nn
from transformers import PretrainedConfig
from transformers.utils import logging

from shardcheck.errors import BadInput, reason_of
from shardcheck.hf.architecture import Architecture, for_training
from shardcheck.hf.batches import Batches
from shardcheck.hf.kernels import foreign_kernels
from shardcheck.hf.lora import Lora, require_targets
from shardcheck.hf.optimizers import EIGHT_BIT, NamedOptimizer
from shardcheck.hf.policy import Policy, require_choices
from shardcheck.hf.shrink.config import cannot_shrink, configs_in, shrink_config
from shardcheck.hf.source import load_config
from shardcheck.hf.tasks import choose_task, require_task
from shardcheck.hf.trial import loss_of, takes, working_batches
from shardcheck.hf.weights import Weights, choose_weights, require_weights
from shardcheck.parallel import wrapping
from shardcheck.patching.versions import broken_install
from shardcheck.scenario import Origin, Scenario
from shardcheck.shrink.layers import layer_drops

_OLDEST_TRANSFORMERS = "4.57"
_AUDIO_INPUTS = ("input_features", "input_values", "audio_input_features")


def model_scenario(
    model: str,
    *,
    task: str | None = None,
    fsdp: int = 2,
    wrap: Sequence[str] = (),
    min_params: int | None = None,
    precision: str | None = None,
    lora: bool = False,
    trust_remote_code: bool = False,
    weights: str = "auto",
    lora_rank: int | None = None,
    lora_targets: Sequence[str] = (),
    optimizer: str | None = None,
    **config_overrides: Any,
) -> Scenario:
    """A tiny, random counterpart of a transformers model, sharded and ready to train.

    `model` is a model type, a hub id or a folder, of which only the config is read.
    The units are the modules of the classes in `wrap`, or those that a threshold of
    `min_params` selects at full size; by default, the model's repeated layers.
    `weights` are those of the full-size model, by default its checkpoint's; the tiny one has fp32.
    `lora_rank` and `lora_targets` imply `lora`.
    `config_overrides` change the full-size config before it is shrunk.
    Adjust the result with `dataclasses.replace`.
    """
    _require_transformers()
    adapters = _adapters(lora, lora_rank, lora_targets)
    classes = wrapping.class_names(wrap)
    policy = Policy(fsdp, precision or "fp32", classes, adapters=adapters is not None)
    require_choices(fsdp, precision, policy.classes, min_params)
    if task is not None:
        require_task(task)
    require_weights(weights, policy.adapters)
    full_optimizer = None if optimizer is None else NamedOptimizer(optimizer)
    with _quiet_transformers():
        config = load_config(model, trust_remote_code=trust_remote_code, **config_overrides)
        task = choose_task(config, task)
        full = Architecture(for_training(config, task), task, adapters, trust_remote_code)
        tiny = replace(full, config=shrink_config(full.config))
        with _errors_as_bad_input(full):
            if adapters and adapters.targets:
                require_targets(adapters, replace(tiny, lora=None).on_meta())
            batches = working_batches(tiny)
            full_meta, tiny_meta = full.on_meta(), tiny.on_meta()
    wrapping.require_classes(policy.classes, full_meta, tiny_meta)
    if min_params is not None:
        policy = replace(policy, paths=wrapping.paths_by_size(full_meta, min_params))
    at_any_size = (*_config_notes(config, full_meta), *_input_notes(config, tiny_meta, batches))
    name = f"{model} ({task})"

    chosen = choose_weights(config, weights, precision, policy.adapters)

    def full_size(seq_len: int | None, size: int | None, plain: bool = False) -> Scenario:
        loaded = Weights() if plain and chosen.as_saved else chosen
        notes = (*loaded.notes(), *_quantisation_note(config, loaded), *at_any_size)
        if batches.placeholders:
            notes += ("Not exercised: the vision tower, which gets no images at full size.",)
        origin = Origin(full_size, notes=notes)
        real_batches = batches.for_real_size(full.config, seq_len, size)
        parts = replace(full, weights=loaded).build, policy, real_batches, loss_of, full_optimizer
        return Scenario(*parts, name=name, origin=origin)

    notes = (*_shrinking_notes(full_meta, tiny_meta), *_quantisation_note(config, Weights()))
    notes += (*at_any_size, *policy.notes(tiny_meta))
    if weights not in ("auto", "fp32"):
        notes += (f"Not exercised: {chosen.name} weights. Those of the tiny model are fp32.",)
    if optimizer == EIGHT_BIT:
        notes += ("Not exercised: 8-bit optimizer state. The tiny model is trained by AdamW.",)
    tiny_optimizer = NamedOptimizer("adamw") if optimizer == EIGHT_BIT else full_optimizer
    origin = Origin(full_size, notes=notes)
    return Scenario(tiny.build, policy, batches, loss_of, tiny_optimizer, name=name, origin=origin)


def _adapters(lora: bool, rank: int | None, targets: Sequence[str]) -> Lora | None:
    if not (lora or targets or rank is not None):
        return None
    return Lora(Lora.rank if rank is None else rank, wrapping.class_names(targets))


def _require_transformers() -> None:
    if Version(transformers.__version__).release < Version(_OLDEST_TRANSFORMERS).release:
        raise BadInput(
            f"--model needs transformers {_OLDEST_TRANSFORMERS} or newer, "
            f"and {transformers.__version__} is installed.",
            "check your training script with `shardcheck run --shrink`, or upgrade transformers.",
        )


@contextmanager
def _errors_as_bad_input(architecture: Architecture) -> Iterator[None]:
    """A model that fails before FSDP touches it is bad input, and not a finding about FSDP."""
    try:
        yield
    except BadInput:
        raise
    except ImportError as error:
        cause = reason_of(error).partition(". ")[0].rstrip(".")
        raise BadInput(f"{cause}.", "install what it needs, and run again.") from error
    except Exception as error:
        raise broken_install(error) or cannot_shrink(architecture.config, error) from error


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Silences transformers' warnings about default and tiny configs that the user never wrote."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _shrinking_notes(full: nn.Module, tiny: nn.Module) -> Iterator[str]:
    yield f"{type(full).__name__} was shrunk from {_size(full)} to {_size(tiny)} random parameters."
    if lost := _classes_with_parameters(full) - _classes_with_parameters(tiny):
        yield f"Not exercised, since the tiny model has none: {', '.join(sorted(lost))}."


def _quantisation_note(config: PretrainedConfig, weights: Weights) -> Iterator[str]:
    if getattr(config, "quantization_config", None) and not weights.packed:
        yield "Not exercised: quantisation. The model has ordinary weights."


def _config_notes(config: PretrainedConfig, full: nn.Module) -> Iterator[str]:
    saved = set(config.architectures or ())
    if saved and saved.isdisjoint(_classes_with_parameters(full)):
        yield f"Not exercised: {', '.join(sorted(saved))}, as which the model was saved."
    for kernel in foreign_kernels(config).values():
        yield f"Not exercised: {kernel}. The model uses torch's own kernels."
    drops: set[str] = set()
    for part in configs_in(config):
        drops.update(layer_drops(vars(part)))
    for name in sorted(drops):
        yield f"With {name} above 0, ranks that are seeded differently skip different layers."


def _input_notes(config: PretrainedConfig, tiny: nn.Module, batches: Batches) -> Iterator[str]:
    has_tower = getattr(config, "vision_config", True)
    if takes(tiny, "pixel_values") and has_tower and not batches.image_format:
        yield "Not exercised: the vision tower, which takes its images in an unknown layout."
    hears = any(takes(tiny, name) for name in _AUDIO_INPUTS)
    if hears and getattr(config, "audio_config", True):
        yield "Not exercised: the audio tower, since the batches hold no sound."


def _size(model: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()):,}"


def _classes_with_parameters(model: nn.Module) -> set[str]:
    return {type(module).__name__ for module in model.modules() if list(module.parameters())}
