"""torch's native file access and its ways to save, and two libraries that torch always imports.

Every other patch of torch is kept with the feature that needs it.
"""

import inspect
import io
import sys
from concurrent.futures import Future
from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import (
    Function,
    around,
    caller,
    converting,
    override,
    patch,
    patch_everywhere,
)
from shardcheck.patching.user_code import module_of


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


@in_script("torch")
def _watch_saves(torch: Any, rank: ScriptRank) -> None:
    def save(original: Function, /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        def write() -> None:
            original(obj, f, *args, **kwargs)
            if hasattr(f, "flush"):
                f.flush()

        # torch also calls it to pickle a storage, and for each chunk of a distributed checkpoint.
        if module_of(caller(sys._getframe())).startswith("torch."):
            return original(obj, f, *args, **kwargs)
        is_open_file = hasattr(f, "write") and not isinstance(f, io.BytesIO)
        return rank.save(write, getattr(f, "name", None) if is_open_file else f, "torch")

    patch_everywhere(torch, "save", save)


@in_script("torch.distributed.checkpoint.state_dict_saver")
def _watch_distributed_saves(saver: Any, rank: ScriptRank) -> None:
    import torch.distributed as dist

    def save(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        writer, group = given["storage_writer"], given.get("process_group")
        reads = given.get("no_dist") or dist.get_rank(group) == given.get("coordinator_rank", 0)
        path = getattr(writer, "path", None)
        return rank.save(lambda: original(*args, **kwargs), path, "distributed", reads)

    def save_at_once(_start: Function, _executor: Any, staged: Any, **kwargs: Any) -> Future[Any]:
        """In the background, its collectives would get between those of training on gloo."""
        done: Future[Any] = Future()
        done.set_result(
            saver.save(staged.result() if isinstance(staged, Future) else staged, **kwargs)
        )
        return done

    patch(saver, "_save_state_dict", save)
    for executor in ("_ThreadBasedAsyncCheckpointExecutor", "_ProcessBasedAsyncCheckpointExecutor"):
        patch(getattr(saver, executor), "execute_save", save_at_once)
