"""NVIDIA's apex, of which training scripts mostly use the fused norms."""

from shardcheck.data.libraries import Library, register

_NORMS = "apex.normalization.fused_layer_norm"

register(
    Library(
        "apex",
        sees_the_cpu=True,
        stand_in_version="0.1",
        plain_versions={
            f"{_NORMS}.FusedLayerNorm": "norms:LayerNorm",
            f"{_NORMS}.FusedRMSNorm": "norms:RMSNorm",
            f"{_NORMS}.MixedFusedLayerNorm": "norms:LayerNorm",
            f"{_NORMS}.MixedFusedRMSNorm": "norms:RMSNorm",
        },
    )
)
