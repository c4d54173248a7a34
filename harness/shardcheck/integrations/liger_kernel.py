"""Liger, whose Triton kernels each sit in an autograd function."""

import inspect
from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import FakeCuda, on_fake_cuda
from shardcheck.patching import override

register(Library("liger_kernel", sees_the_cpu=True))

_PLAIN_VERSIONS = {
    "cross_entropy": ("LigerCrossEntropyFunction", "cross_entropy"),
    "fused_add_rms_norm": ("LigerFusedAddRMSNormFunction", "add_rms_norm"),
    "fused_linear_cross_entropy": ("LigerFusedLinearCrossEntropyFunction", "linear_cross_entropy"),
    "fused_moe": ("LigerFusedMoEFunction", "experts"),
    "geglu": ("LigerGELUMulFunction", "geglu"),
    "layer_norm": ("LigerLayerNormFunction", "layer_norm"),
    "rms_norm": ("LigerRMSNormFunction", "rms_norm"),
    "rope": ("LigerRopeFunction", "rope"),
    "swiglu": ("LigerSiLUMulFunction", "swiglu"),
}
"""For each module of `liger_kernel.ops`, its function, and the one in `fake_cuda.plain.liger`."""


@on_fake_cuda(*(f"liger_kernel.ops.{name}" for name in _PLAIN_VERSIONS))
def _run_as_plain_torch(module: Any, place: FakeCuda) -> None:
    from shardcheck.fake_cuda.plain import liger

    fused_name, plain_name = _PLAIN_VERSIONS[module.__name__.rpartition(".")[2]]
    fused = getattr(module, fused_name)
    signature = inspect.signature(fused.forward)

    def apply(*args: Any, **kwargs: Any) -> Any:
        place.note("Kernels of liger_kernel ran as plain torch.")
        given = signature.bind(None, *args, **kwargs)
        given.apply_defaults()
        del given.arguments["ctx"]
        return getattr(liger, plain_name)(**given.arguments)

    override(fused, "apply", staticmethod(apply))
