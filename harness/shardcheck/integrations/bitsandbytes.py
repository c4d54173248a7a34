"""bitsandbytes, whose quantised layers run for real on its CPU back end."""

from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations import hooks
from shardcheck.patching import override, returning

register(Library("bitsandbytes", sees_the_cpu=True))


@hooks.on_fake_cuda("bitsandbytes.nn.modules")
def _keep_the_gpu_layout(modules: Any, _place: hooks.FakeCuda) -> None:
    """On some CPUs, a layer in eval mode repacks its weight, which on a GPU it never does."""
    override(modules, "has_avx512bf16", returning(False), is_new=True)
