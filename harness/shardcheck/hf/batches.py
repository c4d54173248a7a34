"""Batches that a model can learn from in a few steps.

Text counts through a small alphabet from a random start, so each token foretells the next, and a
class decides which half of the alphabet is used or how bright an image is. No shape depends on a
drawn value, so the same code makes batches of fake tensors.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor
from transformers import PretrainedConfig

from shardcheck.hf.shrink.config import configs_in
from shardcheck.hf.shrink.inputs import special_tokens
from shardcheck.options import require_count
from shardcheck.scenario import Resizable

ALPHABET = 16
MASK_EVERY = 4
IGNORED = -100
"""The `ignore_index` of transformers' losses."""
USUAL_LENGTH = 512
USUAL_IMAGE_SIZE = 224

ModelInputs = dict[str, Tensor]
ImageFormat = Callable[[Tensor, PretrainedConfig], ModelInputs]
"""Turns pixels of shape (batch, channels, height, width) into a model's keyword arguments."""


@dataclass(frozen=True)
class Batches(Resizable):
    """Called with a generator, makes one rank's batch."""

    config: PretrainedConfig
    task: str
    seq_len: int
    size: int
    image_size: int
    """Used if the config sets no `image_size`."""
    image_format: ImageFormat | None = None
    """None for text alone."""
    placeholders: int = 0
    """The number of tokens that stand for the image in each text."""

    def __call__(self, generator: Generator) -> ModelInputs:
        if self.task == "image-classification" and self.image_format:
            return self._classified_images(generator)
        if self.task.endswith("classification"):  # ImageGPT's pixels are tokens too
            batch = self._classified_text(generator)
        else:
            tokens = self._counting_tokens(ALPHABET, generator)
            batch = self._language_modelling(tokens)
        return batch | self._placeholders(batch) | self.images(generator)

    def images(self, generator: Generator, brightness: Tensor | float = 0.0) -> ModelInputs:
        if self.image_format is None:
            return {}
        size = _setting(self.config, "image_size", self.image_size)
        height, width = size if isinstance(size, list | tuple) else (size, size)
        channels = _setting(self.config, "num_channels", 3)
        pixels = torch.randn(self.size, channels, height, width, generator=generator)
        return self.image_format(pixels + brightness, self.config)

    def for_real_size(
        self, config: PretrainedConfig, seq_len: int | None, size: int | None
    ) -> "Batches":
        """Batches for the full-size `config`, to be made of fake tensors in a dry run."""
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        # A short model gets half of its positions, since some cannot use all: RoBERTa's start at 2.
        usual = positions // 2 if 0 < positions <= USUAL_LENGTH else USUAL_LENGTH
        seq_len = (fixed_length(config, self.task) or usual) if seq_len is None else seq_len
        size = 1 if size is None else size
        require_count("tokens in a sequence", seq_len)
        require_count("sequences in a batch", size)
        # Models find placeholders by their values, which fake tensors do not have.
        image_format = None if self.placeholders else self.image_format
        return Batches(config, self.task, seq_len, size, USUAL_IMAGE_SIZE, image_format)

    def _language_modelling(self, tokens: Tensor) -> ModelInputs:
        if self.task != "masked-lm":
            return {"input_ids": tokens, "labels": tokens.clone()}
        hidden = torch.arange(self.seq_len) % MASK_EVERY == 0
        return {
            "input_ids": tokens.masked_fill(hidden, self._first_letter() + ALPHABET),
            "labels": tokens.masked_fill(~hidden, IGNORED),
        }

    def _classified_text(self, generator: Generator) -> ModelInputs:
        classes = torch.randint(2, (self.size,), generator=generator)
        half = ALPHABET // 2
        tokens = self._counting_tokens(half, generator) + half * classes[:, None]
        end = getattr(self.config, "eos_token_id", None)
        if self.config.is_encoder_decoder and isinstance(end, int):
            tokens[:, -1] = end  # these models classify the state at the end token
        return {"input_ids": tokens, "labels": self._labels(classes)}

    def _classified_images(self, generator: Generator) -> ModelInputs:
        classes = torch.randint(2, (self.size,), generator=generator)
        brightness = (2 * classes - 1).view(-1, 1, 1, 1)
        return self.images(generator, brightness) | {"labels": self._labels(classes)}

    def _placeholders(self, text: ModelInputs) -> ModelInputs:
        """The entries of `text` that change when image tokens are put before each sequence."""
        if not self.placeholders:
            return {}
        room, token = (self.placeholders, 0), self.config.image_token_id
        changes = {"input_ids": torch.nn.functional.pad(text["input_ids"], room, value=token)}
        if not (self.config.is_encoder_decoder or self.task.endswith("classification")):
            changes["labels"] = torch.nn.functional.pad(text["labels"], room, value=IGNORED)
        if _setting(self.config, "temporal_patch_size"):  # positions in time, height and width
            changes["mm_token_type_ids"] = (changes["input_ids"] == token).long()
        return changes

    def _counting_tokens(self, letters: int, generator: Generator) -> Tensor:
        start = torch.randint(letters, (self.size, 1), generator=generator)
        return self._first_letter() + (start + torch.arange(self.seq_len)) % letters

    def _first_letter(self) -> int:
        """The lowest token id from which the alphabet and the mask token avoid special tokens."""
        special: set[int] = set()
        for part in configs_in(self.config):
            special.update(special_tokens(vars(part)))
        return next(n for n in itertools.count(4) if special.isdisjoint(range(n, n + ALPHABET + 1)))

    def _labels(self, classes: Tensor) -> Tensor:
        count = self.config.num_labels or 2
        if count == 1:
            return classes.float()
        if self.config.problem_type in ("regression", "multi_label_classification"):
            return (classes[:, None] == torch.arange(count)).float()
        return classes


def fixed_length(config: PretrainedConfig, task: str) -> int | None:
    """The sequence length, for the few models that train on only one."""
    if getattr(config, "axial_pos_embds", False):
        return int(math.prod(config.axial_pos_shape))
    if config.model_type == "perceiver" and task == "masked-lm":
        return int(config.max_position_embeddings)
    return None


def _setting(config: PretrainedConfig, name: str, default: object = None) -> Any:
    """The value of `name` in `config`, or else in the first of its sub-configs that sets it."""
    for part in configs_in(config):
        if value := getattr(part, name, None):
            return value
    return default


def plain_pixels(pixels: Tensor, config: PretrainedConfig) -> ModelInputs:
    return {"pixel_values": pixels}


def _several_per_text(pixels: Tensor, config: PretrainedConfig) -> ModelInputs:
    return {"pixel_values": pixels[:, None]}


def _pixels_with_sizes(pixels: Tensor, config: PretrainedConfig) -> ModelInputs:
    return {"pixel_values": pixels, "image_sizes": torch.tensor([pixels.shape[2:]] * len(pixels))}


def _overview_and_tile(pixels: Tensor, config: PretrainedConfig) -> ModelInputs:
    tiles = torch.stack([pixels, pixels], dim=1)
    return _pixels_with_sizes(pixels, config) | {"pixel_values": tiles}


def _patches_with_shapes(pixels: Tensor, config: PretrainedConfig) -> ModelInputs:
    patches, side = _patches(pixels, config)
    return {
        "pixel_values": patches,
        "pixel_attention_mask": torch.ones(patches.shape[:2], dtype=torch.long),
        "spatial_shapes": torch.full((len(pixels), 2), side),
    }


def _patches_with_positions(pixels: Tensor, config: PretrainedConfig) -> ModelInputs:
    patches, side = _patches(pixels, config)
    positions = torch.cartesian_prod(torch.arange(side), torch.arange(side))
    return {"pixel_values": patches, "image_position_ids": positions.repeat(len(pixels), 1, 1)}


def _patches_with_grids(pixels: Tensor, config: PretrainedConfig) -> ModelInputs:
    patches, side = _patches(pixels, config)
    frames = _setting(config, "temporal_patch_size", 1)
    return {
        "pixel_values": patches.flatten(0, 1).repeat(1, frames),
        "image_grid_thw": torch.tensor([[1, side, side]] * len(pixels)),
    }


def _patches(pixels: Tensor, config: PretrainedConfig) -> tuple[Tensor, int]:
    """A row for each patch, and the number of patches along a side."""
    size = _setting(config, "patch_size")
    rows = torch.nn.functional.unfold(pixels, size, stride=size).transpose(1, 2)
    return rows.contiguous(), pixels.shape[-1] // size


IMAGE_FORMATS: tuple[ImageFormat, ...] = (
    plain_pixels,
    _several_per_text,
    _pixels_with_sizes,
    _overview_and_tile,
    _patches_with_shapes,
    _patches_with_positions,
    _patches_with_grids,
)
"""The ways in which models take images. No config says which, so `working_batches` tries each."""
