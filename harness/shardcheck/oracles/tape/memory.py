"""Keeps a record for each run of bytes in a storage.

Going by memory makes views, in-place operators, `.data` and FSDP's buffers all alike.
"""

import bisect
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from shardcheck.oracles.tape.graph import Geometry

Record = TypeVar("Record")


class Run(NamedTuple, Generic[Record]):
    start: int
    stop: int
    origin: int
    """Where the tensor began that was written. Later writes may have cut the run short."""
    record: Record


_START, _STOP = attrgetter("start"), attrgetter("stop")


def extent(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage from a tensor's first element to its last."""
    start = int(tensor.storage_offset()) * tensor.itemsize
    nbytes = tensor.nbytes if tensor.is_contiguous() else Geometry.of(tensor).nbytes
    return start, start + nbytes


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class Memory(Generic[Record]):
    def __init__(self) -> None:
        self._runs: dict[int, list[Run[Record]]] = {}
        # A weak reference lets the data go, and keeps a storage's id from being used again.
        self._storages: list[StorageWeakRef] = []

    def under(self, tensor: Tensor) -> list[Run[Record]]:
        """The runs that overlap the tensor's extent, in order."""
        if not (runs := self._runs.get(storage_id(tensor))):
            return []
        return runs[_overlap(runs, *extent(tensor))]

    def write(self, tensor: Tensor, record: Record | None) -> None:
        """Gives the tensor's whole extent this record, or with None no record."""
        start, stop = extent(tensor)
        key = storage_id(tensor)
        if start == stop or (record is None and key not in self._runs):
            return
        if key not in self._runs:
            self._runs[key] = []
            self._storages.append(StorageWeakRef(tensor.untyped_storage()))
        runs = self._runs[key]
        overlap = _overlap(runs, start, stop)
        old, new = runs[overlap], [] if record is None else [Run(start, stop, start, record)]
        if old and old[0].start < start:
            new.insert(0, old[0]._replace(stop=start))
        if old and old[-1].stop > stop:
            new.append(old[-1]._replace(start=stop))
        runs[overlap] = new


def _overlap(runs: list[Run[Record]], start: int, stop: int) -> slice:
    first = bisect.bisect_right(runs, start, key=_STOP)
    return slice(first, bisect.bisect_left(runs, stop, key=_START) if start < stop else first)
