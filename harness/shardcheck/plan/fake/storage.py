"""Counts every tensor storage of this process, and makes large ones that take no memory."""

import enum
import mmap
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from shardcheck.patching import override

_SMALLEST_MAPPING = 2**18
# Linux otherwise refuses a mapping larger than its memory. Python names the flag from 3.13 on.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


class Values(enum.IntEnum):
    """What a storage holds. A result is never better known than the inputs."""

    COMPUTED = 0
    CHOSEN = 1
    """It follows from indices that were made up for a top-k or an argmax."""
    GUESSED = 2
    """It follows from a number that was made up."""
    UNKNOWN = 3


@dataclass(eq=False, slots=True)
class Block:
    """One storage, which this record outlives."""

    size: int
    values: Values
    shape: tuple[int, ...]
    """That of the tensor for which it was made."""
    mapped: bool = False
    """Its addresses are reserved and never touched."""
    foreign: bool = False
    """It was there before the run, as a data set is."""
    resized: bool = False
    """It was freed or regrown in place, as FSDP does with a gathered unit."""
    sources: tuple["Block", ...] = ()
    """The blocks of which it is a copy."""


class Storages:
    """Calls `on_change(block, bytes)` at each allocation and release. Patches torch for good."""

    def __init__(self, on_change: Callable[[Block, int], None]) -> None:
        self.real_bytes = 0
        """The memory that this process really spends on the storages."""
        self._on_change = on_change
        self._live: dict[int, tuple[Block, weakref.ref[UntypedStorage]]] = {}
        self._follow_resizing()

    def block(self, tensor: Tensor) -> Block:
        """The block behind a tensor; a foreign one if it has not been seen before."""
        storage = tensor.untyped_storage()
        if entry := self._live.get(storage._cdata):
            return entry[0]
        block = Block(storage.nbytes(), Values.COMPUTED, tuple(tensor.shape), foreign=True)
        return self._add(storage, block)

    def adopt(self, tensor: Tensor, values: Values) -> None:
        """Counts a tensor that a real kernel has just made or written."""
        storage = tensor.untyped_storage()
        if entry := self._live.get(storage._cdata):
            entry[0].values = max(entry[0].values, values)
            self._set_size(entry[0], storage.nbytes())
        else:
            self._add(storage, Block(storage.nbytes(), values, tuple(tensor.shape)))

    def allocate(self, nbytes: int, shape: tuple[int, ...]) -> UntypedStorage:
        """A storage whose contents nobody will read or write."""
        mapped = nbytes >= _SMALLEST_MAPPING
        storage = _reserve(nbytes) if mapped else UntypedStorage(nbytes)
        self._add(storage, Block(nbytes, Values.UNKNOWN, shape, mapped))
        return storage

    def _add(self, storage: UntypedStorage, block: Block) -> Block:
        key = storage._cdata

        def release(_: object) -> None:
            del self._live[key]
            self._set_size(block, 0)

        self._live[key] = block, weakref.ref(storage, release)
        self._count(block, block.size)
        return block

    def _set_size(self, block: Block, size: int) -> None:
        if change := size - block.size:
            block.size = size
            self._count(block, change)

    def _count(self, block: Block, change: int) -> None:
        self.real_bytes += 0 if block.mapped else change
        self._on_change(block, change)

    def _follow_resizing(self) -> None:
        real_resize, real_nbytes = UntypedStorage.resize_, UntypedStorage.nbytes

        def resize(storage: Any, size: int) -> Any:
            block = self._live.get(storage._cdata, (None,))[0]
            if block is None:
                return real_resize(storage, size)
            if not block.mapped:
                real_resize(storage, size)
                block.values = Values.COMPUTED if size else Values.UNKNOWN
            block.resized = True
            self._set_size(block, size)
            return storage

        def nbytes(storage: Any) -> int:
            block = self._live.get(storage._cdata, (None,))[0]
            return block.size if block and block.mapped else real_nbytes(storage)

        for name, method in (("resize_", resize), ("nbytes", nbytes), ("size", nbytes)):
            override(UntypedStorage, name, method)


def _reserve(nbytes: int) -> UntypedStorage:
    # Addresses of its own, since FSDP and accelerate tell storages apart by `data_ptr()`.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    return torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
