"""safetensors, which opens files from Rust."""

from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations import hooks
from shardcheck.patching import converting, patch, patch_everywhere

register(Library("safetensors", preload="server"))


@hooks.in_script("safetensors")
def _redirect_files(safetensors: Any, rank: hooks.ScriptRank) -> None:
    patch_everywhere(safetensors, "serialize_file", converting(1, "filename", rank.for_saving))
    patch_everywhere(safetensors, "safe_open", converting(0, "filename", rank.for_reading))


@hooks.in_script("safetensors.torch")
def _watch_saves(module: Any, rank: hooks.ScriptRank) -> None:
    patch_everywhere(module, "save_file", rank.saving(1, "filename", "safetensors"))


@hooks.on_fake_cuda("safetensors", "safetensors.torch")
@hooks.on_shared_gpus("safetensors", "safetensors.torch")
def _load_onto_a_real_device(module: Any, place: hooks.FakeCuda) -> None:
    patch(module, "safe_open", converting(2, "device", place.mapping))
