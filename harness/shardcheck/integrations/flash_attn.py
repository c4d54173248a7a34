"""flash-attn. `hf/pretrained.py` replaces the flash attention that transformers would choose."""

from shardcheck.data.libraries import Library, register

_ATTENTION = "flash_attn.flash_attn_interface.flash_attn"

register(
    Library(
        "flash_attn",
        sees_the_cpu=True,
        stand_in_version="2.8.0",
        plain_versions={
            f"{_ATTENTION}_func": "flash_attn:attention",
            f"{_ATTENTION}_kvpacked_func": "flash_attn:attention_kv",
            f"{_ATTENTION}_qkvpacked_func": "flash_attn:attention_qkv",
            f"{_ATTENTION}_varlen_func": "flash_attn:varlen",
            f"{_ATTENTION}_varlen_kvpacked_func": "flash_attn:varlen_kv",
            f"{_ATTENTION}_varlen_qkvpacked_func": "flash_attn:varlen_qkv",
            "flash_attn.losses.cross_entropy.CrossEntropyLoss": "flash_attn:CrossEntropyLoss",
            "flash_attn.ops.rms_norm.RMSNorm": "norms:RMSNorm",
            "flash_attn.ops.triton.layer_norm.RMSNorm": "norms:RMSNorm",
        },
    )
)
