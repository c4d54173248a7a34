"""torch's native file access, and two libraries that torch always imports.

Every other patch of torch is kept with the feature that needs it.
"""

from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import Function, around, converting, override, patch


def _hub_folder() -> list[str]:
    import torch.hub

    return [torch.hub.get_dir()]


register(
    Library(
        "torch",
        tested=("2.8", "2.14"),
        is_framework=True,
        sees_the_cpu=True,
        preload="server",
        never_preload=("torch.testing._internal",),
        read_at_import=("CUDA_", "PYTORCH_", "TORCH"),
        cache_folders=_hub_folder,
        cache_keepers=("torch.hub",),
    )
)
register(Library("numpy", preload="server"))
register(Library("sympy", preload="server"))


@in_script("torch")
def _redirect_files(torch: Any, rank: ScriptRank) -> None:
    def map_file(
        original: Function, filename: Any, shared: Any = False, *args: Any, **kwargs: Any
    ) -> Any:
        locate = rank.for_editing if shared else rank.for_reading
        return original(locate(filename), shared, *args, **kwargs)

    patch(torch._C.PyTorchFileWriter, "__init__", converting(1, "file_name", rank.for_saving))
    patch(torch._C.PyTorchFileReader, "__init__", converting(1, "file_name", rank.for_reading))
    for method in ("save", "_save_for_mobile"):
        patch(torch._C.ScriptModule, method, converting(1, "filename", rank.for_saving))
    patch(torch._C, "import_ir_module", converting(1, "filename", rank.for_reading))
    patch(torch, "from_file", map_file)
    storage = torch.UntypedStorage
    override(storage, "from_file", staticmethod(around(storage.from_file, map_file)))
