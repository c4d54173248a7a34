"""Lightning Fabric, which is packaged both as `lightning.fabric` and as `lightning_fabric`."""

from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import FakeCuda, on_fake_cuda
from shardcheck.patching import override, returning

register(Library("lightning", is_framework=True))
register(Library("lightning_fabric", is_framework=True))


@on_fake_cuda("lightning.fabric.accelerators.cuda", "lightning_fabric.accelerators.cuda")
def _accept_the_cpu(cuda: Any, place: FakeCuda) -> None:
    """Fabric is a library, so it sees the real `torch.cuda` and would find no GPU."""
    import torch.distributed as dist

    parallel_devices = staticmethod(lambda devices: [place(index) for index in devices])
    override(cuda, "num_cuda_devices", dist.get_world_size)
    override(cuda.CUDAAccelerator, "get_parallel_devices", parallel_devices)
    override(cuda.CUDAAccelerator, "setup_device", returning(None))
    override(cuda.CUDAAccelerator, "teardown", returning(None))
