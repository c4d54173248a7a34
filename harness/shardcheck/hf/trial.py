"""Tries a tiny model once, before any rank starts, to learn which batches it takes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from inspect import signature
from typing import Any

import torch
from torch import nn

from shardcheck.hf.architecture import Architecture
from shardcheck.hf.batches import IMAGE_FORMATS, Batches, ModelInputs, fixed_length, plain_pixels
from shardcheck.hf.shrink.config import cannot_shrink
from shardcheck.hf.shrink.inputs import STAGED_IMAGE

SEQ_LEN = 16
BATCH_SIZE = 4
MOST_PARAMETERS = 20_000_000


def loss_of(model: nn.Module, batch: ModelInputs) -> torch.Tensor:
    loss: torch.Tensor = model(**batch).loss
    return loss


def working_batches(tiny: Architecture) -> Batches:
    """Batches on which `tiny` gives a finite loss, with images if the model takes any."""
    count = sum(parameter.numel() for parameter in tiny.on_meta().parameters())
    if count > MOST_PARAMETERS:
        raise cannot_shrink(tiny.config, f"It still has {count:,} parameters.")
    seq_len = fixed_length(tiny.config, tiny.task) or SEQ_LEN
    text = Batches(tiny.config, tiny.task, seq_len, BATCH_SIZE, STAGED_IMAGE)
    with _single_threaded_and_seeded():
        model = tiny.build()
        if not takes(model, "pixel_values"):
            return _checked(model, text)
        for image_format in IMAGE_FORMATS:
            with suppress(Exception):
                with_images = replace(text, image_format=image_format)
                return _checked(model, _with_placeholders(model, with_images))
        # No format works. An image classifier cannot do without, so let the plain one's error out.
        only_images = tiny.task == "image-classification"
        return _checked(model, replace(text, image_format=plain_pixels) if only_images else text)


def takes(model: Any, argument: str) -> bool:
    """Whether the model's `forward`, or that of a peft model's base, has this parameter."""
    inner = model.get_base_model() if hasattr(model, "peft_config") else model
    return argument in signature(inner.forward).parameters


def _checked(model: nn.Module, batches: Batches) -> Batches:
    """Returns `batches` if the model gives a finite scalar loss on one of them."""
    loss = getattr(model(**batches(torch.Generator())), "loss", None)
    if loss is None or loss.numel() != 1 or not loss.isfinite():
        raise ValueError(f"even without FSDP, its loss is {loss}.")
    return batches


def _with_placeholders(model: Any, batches: Batches) -> Batches:
    """Adds a placeholder token to the text for each embedding that an image turns into."""
    if getattr(batches.config, "image_token_id", None) is None:
        return batches
    owner = next(module for module in model.modules() if hasattr(module, "get_image_features"))
    output = owner.get_image_features(**batches.images(torch.Generator()))
    embeddings = getattr(output, "pooler_output", output)  # transformers 4 returns them bare.
    vectors = sum(part.numel() // part.shape[-1] for part in embeddings)
    return replace(batches, placeholders=vectors // batches.size)


@contextmanager
def _single_threaded_and_seeded() -> Iterator[None]:
    """Runs without autograd, and restores the RNG state afterwards.

    One thread, because CPU ranks may be forked from this process, and a thread pool is not safe
    across a fork.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            yield
    finally:
        torch.set_num_threads(threads)
