"""The fused norms of apex and flash-attn. They compute in fp32, and return the input's dtype."""

from typing import Any

import torch
from torch import Tensor, nn


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0) -> Tensor:
    normed = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return (normed if weight is None else normed * (weight.float() + offset)).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    shape = x.shape[-1:] if weight is None else weight.shape
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    return nn.functional.layer_norm(x.float(), shape, weight, bias, eps).to(x.dtype)


class LayerNorm(nn.LayerNorm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, **_: Any
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, self.eps)


class RMSNorm(nn.RMSNorm):
    def __init__(
        self, normalized_shape: Any, eps: float = 1e-5, elementwise_affine: bool = True, **rest: Any
    ) -> None:
        where = rest.get("device"), rest.get("dtype")
        super().__init__(normalized_shape, eps, elementwise_affine, *where)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps or 0.0)
