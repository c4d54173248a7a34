"""Liger's autograd functions. Its modules, and its changes to a model's forward, stay its own.

So a fused loss still reads `lm_head.weight` without calling `lm_head`, which matters to FSDP.
Each function takes the arguments of Liger's `forward` by their names.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardcheck.fake_cuda.plain import norms


def rms_norm(X: Tensor, W: Tensor | None, eps: float, offset: float, **_: Any) -> Tensor:
    return norms.rms_norm(X, W, eps, offset)


def add_rms_norm(X: Tensor, R: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
    return rms_norm(X + R, **rest), X + R


def layer_norm(X: Tensor, W: Tensor, B: Tensor | None, eps: float, **_: Any) -> Tensor:
    return norms.layer_norm(X, W, B, eps)


def swiglu(
    a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0, **_: Any
) -> Tensor:
    return functional.silu(a * gate_multiplier) * b * down_multiplier


def geglu(a: Tensor, b: Tensor, **_: Any) -> Tensor:
    return functional.gelu(a, approximate="tanh") * b


def experts(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    gate, up = torch.einsum("th,tkih->tki", x, gate_up_proj[top_k_index]).chunk(2, dim=-1)
    outputs = torch.einsum("tki,tkhi->tkh", swiglu(gate, up), down_proj[top_k_index])
    return (outputs * top_k_weights[..., None]).sum(1).to(x.dtype)


def rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, rotary_dim: int | None = None, **_: Any
) -> tuple[Tensor, Tensor]:
    """`q` and `k` are (batch, heads, tokens, width). The first `rotary_dim` entries rotate."""
    half = (rotary_dim or cos.shape[-1]) // 2
    cos, sin = (each.reshape(-1, 1, q.shape[2], each.shape[-1])[..., :half] for each in (cos, sin))

    def rotate(x: Tensor) -> Tensor:
        first, second, rest = x.tensor_split([half, 2 * half], dim=-1)
        rotated = first * cos - second * sin, second * cos + first * sin
        return torch.cat([*rotated, rest], dim=-1).to(x.dtype)

    return rotate(q), rotate(k)


def cross_entropy(
    _input: Tensor,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    weight: Tensor | None = None,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    use_token_scaling: bool = False,
    **options: Any,
) -> Any:
    """Returns the loss, and then each further result that this version of Liger has a flag for."""
    logits = _input.float()
    if softcap:
        logits = softcap * torch.tanh(logits / softcap)
    counted = target != ignore_index
    labels = target * counted
    losses = functional.cross_entropy(
        logits, target, weight, None, ignore_index, None, "none", label_smoothing
    )
    z_losses = lse_square_scale * logits.logsumexp(-1).square() * counted
    if use_token_scaling:
        scale = logits.detach().softmax(-1).gather(-1, labels[:, None])[:, 0]
        losses, z_losses = losses * scale, z_losses * scale
    tokens = counted.sum().clamp(min=1)
    if reduction == "mean":
        losses = losses / (tokens if weight is None else (weight[labels] * counted).sum())
        z_losses = z_losses / tokens
    predicted = logits.argmax(-1)
    accuracy = ((predicted == target) & counted).float()
    if reduction != "none":
        losses, z_losses, accuracy = losses.sum(), z_losses.sum(), accuracy.sum() / tokens
    further = {
        "return_z_loss": z_losses.detach(),
        "return_token_accuracy": accuracy,
        "return_predicted_tokens": predicted.masked_fill(~counted, -1),
    }
    asked = [value if options[flag] else None for flag, value in further.items() if flag in options]
    return (losses + z_losses, *asked) if asked else losses + z_losses


def linear_cross_entropy(
    _input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ce_weight: Tensor | None = None,
    **rest: Any,
) -> Any:
    return cross_entropy(functional.linear(_input, weight, bias), weight=ce_weight, **rest)
