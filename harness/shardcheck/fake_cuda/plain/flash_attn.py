"""flash-attn's attention and cross entropy. Attention takes (batch, tokens, heads, width)."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from shardcheck.errors import NeedsGpu


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    **others: Any,
) -> Tensor:
    if used := [name for name, value in others.items() if value is not None and value is not False]:
        raise NeedsGpu(f"Flash attention with {used[0]} needs a GPU.")
    groups = q.shape[2] // k.shape[2]
    keys, values = (each.repeat_interleave(groups, dim=2).float() for each in (k, v))
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys)
        scores = scores * (q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        # How far each key lies before each query. The last query is aligned with the last key.
        queries = torch.arange(k.shape[1] - q.shape[1], k.shape[1])
        lag = queries[:, None] - torch.arange(k.shape[1])
        if alibi_slopes is not None:
            scores = scores - alibi_slopes[..., None, None] * lag.abs()
        before, after = window_size[0], 0 if causal else window_size[1]
        hidden = ((lag > before) & (before >= 0)) | ((-lag > after) & (after >= 0))
        weights = torch._safe_softmax(scores.masked_fill(hidden, -torch.inf), -1)
        weights = nn.functional.dropout(weights, dropout_p)
        return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype).contiguous()


def attention_qkv(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(-3)
    return attention(q, k, v, *args, **kwargs)


def attention_kv(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(-3)
    return attention(q, k, v, *args, **kwargs)


def varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """The sequences lie end to end, and `cu_seqlens` are their boundaries."""
    parts = []
    spans = (itertools.pairwise(each.tolist()) for each in (cu_seqlens_q, cu_seqlens_k))
    for (start, stop), (first, last) in zip(*spans, strict=True):
        inputs = q[None, start:stop], k[None, first:last], v[None, first:last]
        parts.append(attention(*inputs, *args, **kwargs)[0])
    return torch.cat(parts)


def varlen_qkv(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    q, k, v = qkv.unbind(-3)
    return varlen(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def varlen_kv(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(-3)
    return varlen(q, k, v, *args, **kwargs)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        inplace_backward: bool = False,
        **others: Any,
    ) -> None:
        if used := [name for name, value in others.items() if value]:
            raise NeedsGpu(f"flash-attn's cross entropy with {used[0]} needs a GPU.")
        super().__init__(
            ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
        self.logit_scale = logit_scale

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input.float() * self.logit_scale, target)
