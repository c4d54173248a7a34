"""The Hugging Face Hub's client: downloads are kept, and uploads do nothing."""

import os
from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import ScriptRank, in_script
from shardcheck.patching import Function, override, override_everywhere, patch

_HUB_CHANGES = (
    *("batch_", "copy_", "create_", "delete_", "duplicate_", "merge_", "move_"),
    *("permanently_", "preupload_", "super_squash_", "sync_", "update_", "upload_"),
)
"""The prefixes of the methods of `HfApi` that change something on the Hub."""


def _cache_folders() -> list[str]:
    from huggingface_hub import constants

    return [
        constants.HF_HUB_CACHE,
        os.environ.get("HF_DATASETS_CACHE", f"{constants.HF_HOME}/datasets"),
        os.environ.get("HF_MODULES_CACHE", f"{constants.HF_HOME}/modules"),
    ]


register(
    Library(
        "huggingface_hub",
        read_at_import=("HF_", "HUGGINGFACE_"),
        cache_folders=_cache_folders,
        cache_keepers=(
            "filelock.",
            "huggingface_hub._snapshot_download",
            "huggingface_hub.file_download",
        ),
    )
)


@in_script("huggingface_hub.constants")
def _download_through_python(constants: Any, _rank: ScriptRank) -> None:
    # The Xet downloader writes files from Rust, which would bypass the file overlay.
    override(constants, "HF_HUB_DISABLE_XET", True, is_new=True)


@in_script("huggingface_hub.hf_api")
def _change_nothing_on_the_hub(hf_api: Any, _rank: ScriptRank) -> None:
    from concurrent.futures import Future
    from unittest.mock import MagicMock

    def skip(method: Function, _api: Any, *args: Any, **kwargs: Any) -> Any:
        result = MagicMock()
        if method.__name__ == "create_repo":
            name = kwargs.get("repo_id") or args[0]
            result = hf_api.RepoUrl(name if "/" in name else f"local/{name}")
        if not kwargs.get("run_as_future"):
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    # The module's functions are methods of `hf_api.api` that were bound before the patch.
    rebound = {}
    for name in list(vars(hf_api.HfApi)):
        if name.startswith(_HUB_CHANGES):
            patch(hf_api.HfApi, name, skip)
            if hasattr(hf_api, name):
                rebound[hf_api, name] = getattr(hf_api.api, name)
    override_everywhere(rebound)
