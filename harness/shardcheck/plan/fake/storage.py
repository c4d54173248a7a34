"""Counts every tensor storage of this process, and makes large ones that take no memory."""

import enum
import mmap
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shardcheck.patching import override

_SMALLEST_MAPPING = 2**18
# Linux otherwise refuses a mapping larger than its memory. Python names the flag from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Values(enum.IntEnum):
    """How far a storage's contents can be trusted. A result gets the worst of its inputs'."""

    COMPUTED = 0
    CHOSEN = 1
    """The contents follow from indices that were made up for a top-k or an argmax."""
    GUESSED = 2
    """The contents follow from a scalar that was made up, such as a loss."""
    UNKNOWN = 3


@dataclass(eq=False, slots=True)
class Block:
    """The record of one storage. It is kept after the storage is freed, with a size of 0."""

    size: int
    values: Values
    shape: tuple[int, ...]
    """The shape of the tensor for which the storage was allocated."""
    mapped: bool = False
    """The storage is an `mmap` whose pages are never touched, so it takes no real memory."""
    foreign: bool = False
    """The dry run did not see the storage being allocated, as with a data set loaded earlier."""
    resized: bool = False
    """The storage was freed or regrown in place, as FSDP does with unsharded parameters."""
    sources: tuple["Block", ...] = ()
    """The blocks that were concatenated, cast or padded to make this one."""
    cast_of: "Block | None" = None
    on_gpu: bool = False
    """A script has put it on the GPU, or computed it there. See `plan/script/devices.py`."""


class Storages:
    """Keeps a `Block` for each live storage, and calls `on_change(block, bytes)` as sizes change.

    It monkey-patches `UntypedStorage`, which cannot be undone in this process.
    """

    def __init__(self, on_change: Callable[[Block, int], None]) -> None:
        self.real_bytes = 0
        """The memory that this process really spends on the storages."""
        self.allocates_on_gpu = False
        """Sets `Block.on_gpu` of each new storage."""
        self._on_change = on_change
        self._live: dict[int, Block] = {}
        """By the address of the storage's C++ object, `_cdata`."""
        self._finalizers: dict[int, weakref.ref[UntypedStorage]] = {}
        self._follow_resizing()

    def block(self, tensor: Tensor) -> Block:
        """The block behind a tensor; a foreign one if it has not been seen before."""
        storage = tensor.untyped_storage()
        if block := self._live.get(storage._cdata):
            return block
        block = Block(storage.nbytes(), Values.COMPUTED, tuple(tensor.shape), foreign=True)
        return self._add(storage, block)

    def adopt(self, tensor: Tensor, values: Values) -> None:
        """Counts a tensor that a real kernel has just made or written."""
        storage = tensor.untyped_storage()
        if block := self._live.get(storage._cdata):
            block.values = max(block.values, values)
            self._set_size(block, storage.nbytes())
        else:
            self._add(storage, Block(storage.nbytes(), values, tuple(tensor.shape)))

    def allocate(self, nbytes: int, shape: tuple[int, ...]) -> UntypedStorage:
        """A storage whose contents nobody will read or write."""
        mapped = nbytes >= _SMALLEST_MAPPING
        storage = _reserve(nbytes) if mapped else UntypedStorage(nbytes)
        self._add(storage, Block(nbytes, Values.UNKNOWN, shape, mapped))
        return storage

    def move_to_gpu(self, tensor: Tensor) -> None:
        """Counts the tensor's storage as released, and as allocated anew on the GPU."""
        old = self.block(tensor)
        new = replace(old, foreign=False, on_gpu=True)
        self._live[tensor.untyped_storage()._cdata] = new
        self._set_size(old, 0)
        self._count(new, new.size)

    def _add(self, storage: UntypedStorage, block: Block) -> Block:
        key = storage._cdata

        def release(_: object) -> None:
            del self._finalizers[key]
            self._set_size(self._live.pop(key), 0)

        block.on_gpu = self.allocates_on_gpu and not block.foreign
        self._live[key] = block
        self._finalizers[key] = weakref.ref(storage, release)
        self._count(block, block.size)
        return block

    def _set_size(self, block: Block, size: int) -> None:
        if change := size - block.size:
            block.size = size
            self._count(block, change)

    def _count(self, block: Block, change: int) -> None:
        if not block.mapped:
            self.real_bytes += change
        self._on_change(block, change)

    def _follow_resizing(self) -> None:
        """Counts `resize_`. A mapped storage keeps its mapping, and only reports the new size."""
        real_resize, real_nbytes = UntypedStorage.resize_, UntypedStorage.nbytes

        def resize(storage: Any, size: int) -> Any:
            block = self._live.get(storage._cdata)
            if block is None:
                return real_resize(storage, size)
            if not block.mapped:
                real_resize(storage, size)
                block.values = Values.COMPUTED if size else Values.UNKNOWN
            block.resized = True
            self._set_size(block, size)
            return storage

        def nbytes(storage: Any) -> int:
            block = self._live.get(storage._cdata)
            return block.size if block and block.mapped else real_nbytes(storage)

        for name, method in (("resize_", resize), ("nbytes", nbytes), ("size", nbytes)):
            override(UntypedStorage, name, method)


def _reserve(nbytes: int) -> UntypedStorage:
    # Each storage needs its own addresses: FSDP and accelerate tell them apart by `data_ptr()`.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
