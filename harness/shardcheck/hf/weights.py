"""The values of `--weights`: the dtype in which a full-size model is loaded, or 4-bit packing."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.pytorch_utils import Conv1D

from shardcheck.errors import BadInput
from shardcheck.hf.quantisation import QUANTISED
from shardcheck.options import WEIGHTS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_VALUES_PER_SCALE = 64
"""bitsandbytes keeps an fp32 scale for each block of this many values."""


@dataclass(frozen=True)
class Weights:
    dtype: str = "fp32"
    """A key of `DTYPES`."""
    packed: bool = False
    """The linear layers hold 4 bits for each value."""
    as_saved: bool = False
    """The checkpoint's config decided, and not the user."""

    @property
    def name(self) -> str:
        return "4-bit" if self.packed else self.dtype

    def notes(self) -> tuple[str, ...]:
        notes: tuple[str, ...] = ()
        if self.as_saved:
            notes += (f"The weights are {self.name}, as in the checkpoint; see --weights.",)
        if self.packed:
            notes += (
                f"The 4-bit layers are laid out as by bitsandbytes, with {self.dtype} storage and "
                "no double quantisation. The plan counts 4 of their values as one parameter.",
            )
        return notes


def require_weights(weights: str, lora: bool) -> None:
    if weights not in WEIGHTS:
        raise BadInput(f"{weights!r} is no kind of weights.", f"choose from {', '.join(WEIGHTS)}.")
    if weights == "4bit" and not lora:
        raise BadInput("4-bit weights cannot be trained.", "add --lora, which trains adapters.")


def choose_weights(
    config: PretrainedConfig, weights: str, precision: str | None, lora: bool
) -> Weights:
    """By default the checkpoint's. A `precision` gives the trained weights fp32 master copies."""
    saved = _saved_dtype(config)
    half = "bf16" if saved == "fp32" else saved
    if weights != "auto":
        return Weights(half, packed=True) if weights == "4bit" else Weights(weights)
    if precision == "fp32" or (precision and not lora):
        return Weights()
    if lora and _is_saved_in_4_bits(config):
        return Weights(half, packed=True, as_saved=True)
    return Weights(saved, as_saved=saved != "fp32")


def _saved_dtype(config: PretrainedConfig) -> str:
    for part in (config, config.get_text_config()):
        saved = vars(part).get("dtype") or vars(part).get("torch_dtype")
        for name, dtype in DTYPES.items():
            if str(dtype) in (str(saved), f"torch.{saved}"):
                return name
    return "fp32"


def _is_saved_in_4_bits(config: PretrainedConfig) -> bool:
    settings = getattr(config, QUANTISED, None)
    return isinstance(settings, dict) and bool(settings.get("load_in_4bit"))


def pack_linear_layers(model: Any) -> None:
    """Replaces the layers that transformers would quantise: all linear ones but the head."""
    head = model.get_output_embeddings()
    for path, layer in list(model.named_modules()):
        is_in_base = model.base_model is model or "." in path
        if type(layer) in (nn.Linear, Conv1D) and layer is not head and is_in_base:
            model.set_submodule(path, PackedLinear(layer))


class PackedLinear(nn.Linear):
    """Allocates what bitsandbytes' `Linear4bit` allocates. It is for dry runs: it has no values."""

    def __init__(self, layer: Any) -> None:
        weight = layer.weight
        rows, columns = weight.shape[::-1] if isinstance(layer, Conv1D) else weight.shape
        super().__init__(columns, rows, bias=False, device="meta")
        packed = weight.new_empty(math.ceil(weight.numel() / 2 / weight.itemsize), 1)
        self.weight, self.bias = nn.Parameter(packed, requires_grad=False), layer.bias
        # FSDP does not shard the scales. As bytes, they are also safe from its mixed precision.
        nbytes = math.ceil(weight.numel() / _VALUES_PER_SCALE) * torch.float32.itemsize
        scales = weight.new_empty(nbytes, dtype=torch.uint8)
        self.register_buffer("scales", scales, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        shape = self.out_features, self.in_features
        multiply: Any = _UnpackAndMultiply.apply
        outputs: Tensor = multiply(inputs.to(self.weight.dtype), self.bias, shape)
        return outputs.to(inputs.dtype)


class _UnpackAndMultiply(torch.autograd.Function):
    """The unpacked weight is not saved: backward unpacks it again."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, shape: tuple[int, int]) -> Tensor:
        ctx.shape = shape
        return nn.functional.linear(inputs, inputs.new_zeros(shape), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[Tensor, None, None]:
        return gradient @ gradient.new_zeros(ctx.shape), None, None
