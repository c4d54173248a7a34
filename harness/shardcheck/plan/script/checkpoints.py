"""Keeps a script's dry run from downloading weights, and from reading or writing large ones."""

import os
import zipfile
from collections.abc import Callable
from concurrent.futures import Future
from fnmatch import fnmatch
from typing import Any

import torch
from torch import nn

from shardcheck.errors import BadInput, Refuse
from shardcheck.hf import diffusion
from shardcheck.hf.diffusion import WEIGHT_FILES
from shardcheck.parallel.parameters import local_part
from shardcheck.patching import Function, patch, patch_everywhere, when_imported
from shardcheck.plan.fake.storage import Storages
from shardcheck.record.trees import tensors_in

_NOT_LOADED = "No pretrained weights were downloaded or read; the models have their shapes."
_LOCATING = ("cache_dir", "repo_type", "revision", "subfolder")


class _NoWeights(dict[str, Any]):
    """Stands for a state dict that was not downloaded."""


def leave_out_weights(storages: Storages, note: Callable[[str], None], refuse: Refuse) -> None:
    def patch_transformers(_module: object) -> None:
        from shardcheck.hf import pretrained

        pretrained.load_without_weights(lambda: note(_NOT_LOADED), note)
        pretrained.replace_flash_attention(note)

    def patch_diffusers(modeling: Any) -> None:
        diffusion.load_without_weights(modeling.ModelMixin, lambda: note(_NOT_LOADED))

    def no_weights(_real: Function, /, *_args: Any, **_kwargs: Any) -> _NoWeights:
        note(_NOT_LOADED)
        return _NoWeights()

    def load_state_dict(real: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], _NoWeights):
            return nn.modules.module._IncompatibleKeys([], [])
        return real(module, *args, **kwargs)

    def patch_peft(loading: Any) -> None:
        patch_everywhere(loading, "load_peft_weights", no_weights)

    when_imported("transformers.modeling_utils", patch_transformers)
    when_imported("diffusers.models.modeling_utils", patch_diffusers)
    when_imported("peft.utils.save_and_load", patch_peft)
    when_imported("huggingface_hub.file_download", _download_no_file, refuse)
    when_imported("huggingface_hub._snapshot_download", _download_no_snapshot, note)
    when_imported("torch.distributed.checkpoint", _skip_distributed_checkpoints, note)
    patch_everywhere(torch.hub, "load_state_dict_from_url", no_weights)
    patch(nn.Module, "load_state_dict", load_state_dict)
    _touch_no_large_tensor(storages)


def _is_weights(filename: str) -> bool:
    return any(fnmatch(filename, pattern) for pattern in WEIGHT_FILES)


def _download_no_file(file_download: Any, refuse: Refuse) -> None:
    def download(real: Function, /, repo_id: str, filename: str, **kwargs: Any) -> Any:
        if kwargs.get("repo_type") not in (None, "model") or not _is_weights(filename):
            return real(repo_id, filename, **kwargs)
        where = {key: kwargs[key] for key in _LOCATING if key in kwargs}
        try:
            return real(repo_id, filename, local_files_only=True, **where)
        except OSError:
            cause = (
                f"The script downloads {filename} of {repo_id}, and a dry run fetches no weights."
            )
            fix = "have it build the model without them, as with pretrained=False, or download it."
            refuse(BadInput(cause, fix))

    patch_everywhere(file_download, "hf_hub_download", download)


def _download_no_snapshot(snapshots: Any, note: Callable[[str], None]) -> None:
    def download(real: Function, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("repo_type") in (None, "model"):
            note(_NOT_LOADED)
            ignored = kwargs.get("ignore_patterns") or []
            ignored = [ignored] if isinstance(ignored, str) else ignored
            kwargs["ignore_patterns"] = [*ignored, *WEIGHT_FILES]
        return real(*args, **kwargs)

    patch_everywhere(snapshots, "snapshot_download", download)


def _skip_distributed_checkpoints(checkpoint: Any, note: Callable[[str], None]) -> None:
    """These need the other ranks to answer. They work in place, so the script loses nothing."""

    def skip(real: Function, /, *_args: Any, **_kwargs: Any) -> Any:
        note("No distributed checkpoint was read or written.")
        done: Future[None] = Future()
        done.set_result(None)
        return done if real.__name__ == "async_save" else None

    for name in ("load", "save", "async_save"):
        patch_everywhere(checkpoint, name, skip)


def _touch_no_large_tensor(storages: Storages) -> None:
    """A large tensor has no contents to write, and one that is only mapped takes no memory."""

    def is_large(contents: object) -> bool:
        if isinstance(contents, nn.Module):
            contents = list(contents.parameters())
        tensors = (local_part(each) for each in tensors_in(contents))
        strided = (each for each in tensors if each.layout == torch.strided and not each.is_meta)
        return any(storages.block(each).mapped for each in strided)

    def save(real: Function, /, obj: object, *args: Any, **kwargs: Any) -> None:
        if is_large(obj):
            with torch.serialization.skip_data():
                real(obj, *args, **kwargs)
        else:
            real(obj, *args, **kwargs)

    def load(real: Function, /, f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f):
            f, kwargs["mmap"] = os.fspath(f), True
        return real(f, *args, **kwargs)

    def save_file(real: Function, /, tensors: object, *args: Any, **kwargs: Any) -> None:
        if not is_large(tensors):
            real(tensors, *args, **kwargs)

    patch(torch, "save", save)
    patch(torch, "load", load)
    when_imported("safetensors.torch", lambda each: patch_everywhere(each, "save_file", save_file))
