"""Lightning Fabric, under both of its names."""

from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import FakeCuda, on_fake_cuda
from shardcheck.patching import override, returning

register(Library("lightning", is_framework=True))
register(Library("lightning_fabric", is_framework=True))


@on_fake_cuda("lightning.fabric.accelerators.cuda", "lightning_fabric.accelerators.cuda")
def _accept_the_cpu(cuda: Any, place: FakeCuda) -> None:
    import torch.distributed as dist

    def devices(indices: list[int]) -> list[Any]:
        return [place(index) for index in indices]

    override(cuda, "num_cuda_devices", dist.get_world_size)
    override(cuda.CUDAAccelerator, "get_parallel_devices", staticmethod(devices))
    override(cuda.CUDAAccelerator, "setup_device", returning(None))
    override(cuda.CUDAAccelerator, "teardown", returning(None))
