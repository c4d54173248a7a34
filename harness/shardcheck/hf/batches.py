"""Batches that a model can learn from in a few steps.

Text counts through a small alphabet from a random start, so each token foretells the next, and a
class decides which half of the alphabet is used or how bright an image is. No shape depends on a
drawn value, so the same code makes batches of fake tensors.
"""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Generator, Tensor
from transformers import PreTrainedConfig

from shardcheck.hf.images import Layout, setting
from shardcheck.hf.shrink.config import configs_in
from shardcheck.hf.shrink.inputs import special_tokens
from shardcheck.options import require_count
from shardcheck.scenario import Resizable

ALPHABET = 16
MASK_EVERY = 4
IGNORED = -100
USUAL_LENGTH = 512
USUAL_IMAGE_SIZE = 224

Batch = dict[str, Tensor]


@dataclass(frozen=True)
class Batches(Resizable):
    """Called with a generator, makes one rank's batch."""

    config: PreTrainedConfig
    task: str
    seq_len: int
    size: int
    image_size: int
    """For a config that names none."""
    layout: Layout | None = None
    """None for text alone."""
    placeholders: int = 0
    """The number of tokens that stand for the image in each text."""

    def __call__(self, generator: Generator) -> Batch:
        if self.task == "image-classification" and self.layout:
            return self._classified_images(generator)
        if self.task.endswith("classification"):  # ImageGPT's pixels are tokens too
            batch = self._classified_text(generator)
        else:
            tokens = self._count(ALPHABET, generator)
            batch = self._masked(tokens) if self.task == "masked-lm" else _copied(tokens)
        return batch | self._placeholders(batch) | self.images(generator)

    def images(self, generator: Generator, brightness: Tensor | float = 0.0) -> Batch:
        if self.layout is None:
            return {}
        size = setting(self.config, "image_size", self.image_size)
        height, width = size if isinstance(size, list | tuple) else (size, size)
        channels = setting(self.config, "num_channels", 3)
        pixels = torch.randn(self.size, channels, height, width, generator=generator)
        return self.layout(pixels + brightness, self.config)

    def for_real_size(
        self, config: PreTrainedConfig, seq_len: int | None, size: int | None
    ) -> Self:
        positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
        # Not all of the positions: RoBERTa's start at 2.
        usual = positions // 2 if 0 < positions <= USUAL_LENGTH else USUAL_LENGTH
        seq_len = (fixed_length(config, self.task) or usual) if seq_len is None else seq_len
        size = 1 if size is None else size
        require_count("tokens in a sequence", seq_len)
        require_count("sequences in a batch", size)
        # Models find placeholders by their values, which fake tensors do not have.
        layout = None if self.placeholders else self.layout
        real = replace(self, config=config, seq_len=seq_len, size=size, layout=layout)
        return replace(real, image_size=USUAL_IMAGE_SIZE, placeholders=0)

    def _masked(self, tokens: Tensor) -> Batch:
        hidden = torch.arange(self.seq_len) % MASK_EVERY == 0
        return {
            "input_ids": tokens.masked_fill(hidden, self._first_letter() + ALPHABET),
            "labels": tokens.masked_fill(~hidden, IGNORED),
        }

    def _classified_text(self, generator: Generator) -> Batch:
        classes = torch.randint(2, (self.size,), generator=generator)
        half = ALPHABET // 2
        tokens = self._count(half, generator) + half * classes[:, None]
        end = getattr(self.config, "eos_token_id", None)
        if self.config.is_encoder_decoder and isinstance(end, int):
            tokens[:, -1] = end  # these models classify the state at the end token
        return {"input_ids": tokens, "labels": self._labels(classes)}

    def _classified_images(self, generator: Generator) -> Batch:
        classes = torch.randint(2, (self.size,), generator=generator)
        brightness = (2 * classes - 1).view(-1, 1, 1, 1)
        return self.images(generator, brightness) | {"labels": self._labels(classes)}

    def _placeholders(self, text: Batch) -> Batch:
        if not self.placeholders:
            return {}
        room, token = (self.placeholders, 0), self.config.image_token_id
        changes = {"input_ids": torch.nn.functional.pad(text["input_ids"], room, value=token)}
        if not (self.config.is_encoder_decoder or self.task.endswith("classification")):
            changes["labels"] = torch.nn.functional.pad(text["labels"], room, value=IGNORED)
        if setting(self.config, "temporal_patch_size"):  # positions in time, height and width
            changes["mm_token_type_ids"] = (changes["input_ids"] == token).long()
        return changes

    def _count(self, letters: int, generator: Generator) -> Tensor:
        start = torch.randint(letters, (self.size, 1), generator=generator)
        return self._first_letter() + (start + torch.arange(self.seq_len)) % letters

    def _first_letter(self) -> int:
        """Where the alphabet and the mask after it meet no special token."""
        parts = configs_in(self.config)
        special = {token for part in parts for token in special_tokens(vars(part))}
        return next(n for n in itertools.count(4) if special.isdisjoint(range(n, n + ALPHABET + 1)))

    def _labels(self, classes: Tensor) -> Tensor:
        count = self.config.num_labels or 2
        if count == 1:
            return classes.float()
        if self.config.problem_type in ("regression", "multi_label_classification"):
            return (classes[:, None] == torch.arange(count)).float()
        return classes


def _copied(tokens: Tensor) -> Batch:
    return {"input_ids": tokens, "labels": tokens.clone()}


def fixed_length(config: PreTrainedConfig, task: str) -> int | None:
    """The only length on which the model trains, for the few that have one."""
    if getattr(config, "axial_pos_embds", False):
        return int(math.prod(config.axial_pos_shape))
    if config.model_type == "perceiver" and task == "masked-lm":
        return int(config.max_position_embeddings)
    return None
