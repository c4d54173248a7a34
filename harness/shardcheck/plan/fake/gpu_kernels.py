"""Makes CPU tensors take the operators that they would take on a GPU, where memory differs.

These kernels are only for a dry run, since the fused attention below leaves out dropout. The
patches cannot be undone in this process.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import optimizer

from shardcheck.fake_cuda.kernels import mask_dropout
from shardcheck.patching import Function, override, override_kernel, patch_everywhere, when_imported

_aten = torch.ops.aten


def fuse_attention() -> None:
    """Makes `scaled_dot_product_attention` choose a fused kernel wherever a GPU would.

    On a CPU, dropout or a learned bias makes it keep the whole attention matrix for backward.
    """
    for key in ("AutogradCPU", "CPU"):
        override_kernel(_aten.scaled_dot_product_attention, key, _attention)
    when_imported("torch.nn.attention.flex_attention", _fuse_flex_attention)


def _fuse_flex_attention(flex: Any) -> None:
    """Compiled for a GPU, it saves what any fused kernel saves. The CPU's has no backward."""

    def attend(
        _real: Function, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
    ) -> Any:
        is_grouped = query.size(1) != key.size(1)
        output = nn.functional.scaled_dot_product_attention(
            query, key, value, enable_gqa=is_grouped
        )
        log_sum_exp = output.new_zeros(output.shape[:-1], dtype=torch.float32)
        if options.get("return_aux"):
            return output, flex.AuxOutput(log_sum_exp, log_sum_exp)
        return (output, log_sum_exp) if options.get("return_lse") else output

    patch_everywhere(flex, "flex_attention", attend)


def use_gpu_defaults() -> None:
    """As on a GPU, dropout saves a bool mask, and optimizers default to `foreach=True`."""
    mask_dropout()
    override(optimizer, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    # It refuses the CPU, and saves what plain batch norm saves.
    override(nn.SyncBatchNorm, "forward", nn.BatchNorm2d.forward)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
    cuda = torch.backends.cuda
    may_fuse = (
        cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    )
    if query.ndim != 4 or not may_fuse:
        return _aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if attn_mask is not None:
        attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
    if query.shape[-1] != value.shape[-1] or (attn_mask is not None and attn_mask.requires_grad):
        return _aten._scaled_dot_product_efficient_attention(
            query, key, value, attn_mask, True, 0.0, is_causal, scale=scale
        )[0]
    return _aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_mask, scale=scale
    )[0]
