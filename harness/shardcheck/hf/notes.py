"""What a report must say about the distance between the tiny model and the real one."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedConfig

from shardcheck.hf.batches import Batches
from shardcheck.hf.kernels import foreign_kernels
from shardcheck.hf.shrink.config import configs_in
from shardcheck.hf.shrink.layers import layer_drops
from shardcheck.hf.trial import takes


def shrinking_notes(full: nn.Module, tiny: nn.Module) -> Iterator[str]:
    yield f"{type(full).__name__} was shrunk from {_size(full)} to {_size(tiny)} random parameters."
    if lost := _classes_with_parameters(full) - _classes_with_parameters(tiny):
        yield f"Not exercised, since the tiny model has none: {', '.join(sorted(lost))}."


def config_notes(config: PreTrainedConfig, full: nn.Module) -> Iterator[str]:
    saved = set(config.architectures or ())
    if saved and saved.isdisjoint(_classes_with_parameters(full)):
        yield f"Not exercised: {', '.join(sorted(saved))}, as which the model was saved."
    if getattr(config, "quantization_config", None):
        yield "Not exercised: quantisation. The model has ordinary weights."
    for kernel in foreign_kernels(config).values():
        yield f"Not exercised: {kernel}. The model uses torch's own kernels."
    for name in sorted({name for part in configs_in(config) for name in layer_drops(vars(part))}):
        yield f"With {name} above 0, ranks that are seeded differently skip different layers."


def input_notes(config: PreTrainedConfig, tiny: nn.Module, batches: Batches) -> Iterator[str]:
    has_tower = getattr(config, "vision_config", True)
    if takes(tiny, "pixel_values") and has_tower and not batches.layout:
        yield "Not exercised: the vision tower, which takes its images in an unknown layout."
    hears = any(
        takes(tiny, name) for name in ("input_features", "input_values", "audio_input_features")
    )
    if hears and getattr(config, "audio_config", True):
        yield "Not exercised: the audio tower, since the batches hold no sound."


def full_size_notes(batches: Batches) -> Iterator[str]:
    if batches.placeholders:
        yield "Not exercised: the vision tower, which gets no images at full size."


def _size(model: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()):,}"


def _classes_with_parameters(model: nn.Module) -> set[str]:
    return {type(module).__name__ for module in model.modules() if list(module.parameters())}
