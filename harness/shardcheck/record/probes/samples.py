"""Which samples each rank trains on."""

import zlib
from operator import length_hint
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from shardcheck.data.facts import FirstSamples
from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.probes.probe import Probe


class SamplesProbe(Probe):
    """Sees which samples a rank loads first. The stages of a pipeline must load the same."""

    def set_up(self) -> None:
        self._has_seen = False
        patch(_BaseDataLoaderIter, "_next_index", self._next_index)

    def _next_index(self, original: Function, iterator: Any) -> Any:
        indices = original(iterator)
        if not (self._has_seen or isinstance(iterator._dataset, IterableDataset)):
            self._has_seen = True
            size, digest = length_hint(iterator._dataset), zlib.crc32(repr(indices).encode())
            self.emit(FirstSamples(size, digest, current_user_line()))
        return indices
