"""Ordered messages through torchrun's store, which is all that its nodes are sure to share."""

import dataclasses
import io
import pickle
import sys
import time
import zlib
from collections.abc import Iterator
from typing import Any

from torch.distributed import Store

from shardcheck.errors import BadInput

_CHUNK = 1 << 22  # The store refuses a value above 8 MiB.


class Mailbox:
    """One process writes; any number read."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._count = 0
        self._last_used = time.monotonic()

    @property
    def idle_for(self) -> float:
        return time.monotonic() - self._last_used

    def send(self, message: object) -> None:
        key, data = self._advance(), zlib.compress(pickle.dumps(message), level=1)
        chunks = [data[start : start + _CHUNK] for start in range(0, len(data), _CHUNK)]
        for index, chunk in enumerate(chunks):
            self._store.set(f"{key}/{index}", chunk)  # type: ignore[arg-type]
        self._store.set(key, str(len(chunks)))

    def receive(self, *, only_reader: bool = False) -> Iterator[Any]:
        """What has arrived, without waiting."""
        while self._store.check([f"{self._name}/{self._count}"]):
            key = self._advance()
            keys = [f"{key}/{index}" for index in range(int(self._store.get(key)))]
            data = b"".join(map(self._store.get, keys))
            if only_reader:
                for read in (key, *keys):
                    self._store.delete_key(read)
            yield _OnlyData(io.BytesIO(zlib.decompress(data))).load()

    def _advance(self) -> str:
        self._count += 1
        self._last_used = time.monotonic()
        return f"{self._name}/{self._count - 1}"


class _OnlyData(pickle.Unpickler):
    """The store asks for no password, so a message may build our records and call nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        is_dataclass = isinstance(found, type) and dataclasses.is_dataclass(found)
        is_ours = module.startswith("shardcheck.")
        is_record = is_ours and is_dataclass and "__call__" not in dir(found)
        if is_record or found is BadInput:
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not one of shardcheck's records")
