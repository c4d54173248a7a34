"""Reads a file that the script has saved, as a user would, and lists its tensors."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import _disable_current_modes

from shardcheck.data.checkpoints import Format
from shardcheck.data.fingerprints import Fingerprint, joined
from shardcheck.data.topology import Region
from shardcheck.parallel.parameters import local_part, region_of
from shardcheck.record.fingerprints import fingerprint

_NOTHING = Region((), ())


def read_back(path: Any, kind: Format) -> dict[str, Fingerprint]:
    """The floating-point tensors by key. The keys of nested containers are joined by "/".

    `path` may also be a buffer that `torch.save` has written to.
    """
    read = {"torch": _pickled, "safetensors": _safetensors, "distributed": _distributed}[kind]
    with _disable_current_modes(), warnings.catch_warnings(action="ignore"):
        return dict(read(path))


def _pickled(path: Any) -> Iterator[tuple[str, Fingerprint]]:
    # The file is the script's own, and may hold objects of its classes.
    yield from _walk(torch.serialization.load(path, map_location="cpu", weights_only=False), "")


def _safetensors(path: str) -> Iterator[tuple[str, Fingerprint]]:
    from safetensors.torch import load_file

    yield from _walk(load_file(path), "")


def _distributed(path: str) -> Iterator[tuple[str, Fingerprint]]:
    from torch.distributed import checkpoint as dcp
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    is_native = (Path(path) / ".metadata").exists()
    reader = dcp.FileSystemReader(path) if is_native else dcp.HuggingFaceStorageReader(path)
    metadata = reader.read_metadata()
    stored = {
        key: entry
        for key, entry in metadata.state_dict_metadata.items()
        if isinstance(entry, dcp.TensorStorageMetadata)
    }
    tensors = {
        key: torch.zeros(entry.size, dtype=entry.properties.dtype, device="cpu")
        for key, entry in stored.items()
    }
    planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    _load_state_dict(tensors, reader, no_dist=True, planner=planner)
    paths = metadata.planner_data or {}
    for key, found in _walk(tensors, ""):
        # A rank that saves alone writes only its own chunks.
        numel = min(found.numel, sum(prod(chunk.sizes) for chunk in stored[key].chunks))
        yield "/".join(map(str, paths.get(key, [key]))), replace(found, numel=numel)


def _walk(value: Any, key: str) -> Iterator[tuple[str, Fingerprint]]:
    if isinstance(value, nn.Module):
        value = dict(value.named_parameters())
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _walk(inner, f"{key}/{name}" if key else str(name))
    elif isinstance(value, Tensor) and value.dtype.is_floating_point:
        yield key, _fingerprint(value)


def _fingerprint(tensor: Tensor) -> Fingerprint:
    shape = tuple(tensor.shape)
    if isinstance(tensor, DTensor):
        return fingerprint(local_part(tensor), shape, region_of(tensor))
    if not isinstance(tensor, ShardedTensor):
        return fingerprint(torch.empty(0) if tensor.is_meta else tensor, shape, _NOTHING)
    parts = []
    for shard in tensor.local_shards():
        region = Region(tuple(shard.metadata.shard_offsets), tuple(shard.metadata.shard_sizes))
        parts.append(fingerprint(shard.tensor, shape, region))
    return joined(parts or [fingerprint(torch.empty(0), shape, _NOTHING)])
