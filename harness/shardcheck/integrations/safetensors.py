"""safetensors, which opens files from Rust."""

from typing import Any

from shardcheck.data.libraries import Library, register
from shardcheck.integrations.hooks import FakeCuda, ScriptRank, in_script, on_fake_cuda
from shardcheck.patching import converting, patch, patch_everywhere

register(Library("safetensors", preload="server"))


@in_script("safetensors")
def _redirect_files(safetensors: Any, rank: ScriptRank) -> None:
    patch_everywhere(safetensors, "serialize_file", converting(1, "filename", rank.for_saving))
    patch_everywhere(safetensors, "safe_open", converting(0, "filename", rank.for_reading))


@on_fake_cuda("safetensors", "safetensors.torch")
def _load_onto_the_cpu(module: Any, place: FakeCuda) -> None:
    patch(module, "safe_open", converting(2, "device", place.mapping))
