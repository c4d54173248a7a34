"""One pass of a `DataLoader`: what it has given so far, and what it has yet to give."""

import contextlib
import time
from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import IterableDataset

from shardcheck.data.samples import Epoch, Streamed
from shardcheck.patching.user_code import current_user_line, is_users, stack
from shardcheck.record.fork import yielded_in_fork
from shardcheck.record.loading.contents import contents_of, digests_of_samples
from shardcheck.record.loading.loop import trains_on_every_batch
from shardcheck.record.loading.samplers import (
    beneath_subsets,
    chain_of,
    indices_in,
    is_torchs_own,
    length_of,
    sampling_of,
)

# Two shuffles of a billion samples still have about ten of this many in common.
_MOST_INDICES = 100_000
_MOST_STREAMED = 4096
_SAMPLER_SECONDS, _FORK_SECONDS = 1.0, 8.0


class Pass:
    """It keeps no reference to the loader's iterator, whose workers end when that is freed."""

    def __init__(self, iterator: Any) -> None:
        self.dataset, self.rest = iterator._dataset, iterator._sampler_iter
        self.is_stream = isinstance(self.dataset, IterableDataset)
        self.location = current_user_line()
        self.backward_passes = 0
        self.number: int | None = None
        """That of its dataset, once it is known to be trained on."""
        self.is_wanted = True
        """Whether anything is left to record."""
        self.batch_shapes: list[tuple[int, ...]] = []
        self.is_split: bool | None = None
        self._sampler, self._is_batched = iterator._index_sampler, iterator._auto_collation
        self._workers = iterator._num_workers
        frames = (frame for frame in stack() if is_users(frame.f_code.co_filename))
        self._loop = next(((frame.f_code, frame.f_lineno) for frame in frames), None)
        self._batches: list[Any] = []
        self._samples = 0

    def add_indices(self, batch: object) -> None:
        if self.is_wanted and not self.is_stream:
            self._add(indices_in(batch, self._is_batched), _MOST_INDICES)

    def add_batch(self, batch: object) -> None:
        if self.is_wanted and self.is_stream:
            self._add(digests_of_samples(batch), _MOST_STREAMED)

    def _add(self, samples: Any, limit: int) -> None:
        self._batches.append(samples)
        self._samples += len(samples)
        self.is_wanted = self._samples < limit

    def take_streamed(self) -> Streamed | None:
        if self.number is None or not (self.is_stream and self._batches):
            return None
        batches, self._batches = tuple(self._batches), []
        return Streamed(self.number, self.location, self._workers, bool(self.is_split), batches)

    def work_out(self, number: int) -> Epoch:
        batch_size = max(map(len, self._batches), default=0)
        epoch = Epoch(number, self.location, batch_size, bool(self.is_split), b"")
        for fields in yielded_in_fork(self._fields_of_epoch, _FORK_SECONDS):
            epoch = replace(epoch, **fields)
        self.is_wanted = False
        return epoch

    def _fields_of_epoch(self) -> Iterator[dict[str, Any]]:
        """The user's code may fail in a fork, so what needs least of it comes first."""
        deadline, is_whole = time.process_time() + _SAMPLER_SECONDS, False
        while self.is_wanted and not is_whole and time.process_time() < deadline:
            try:
                self.add_indices(next(self.rest))
            except StopIteration:
                is_whole = True
        indices = (index for batch in self._batches for index in batch)
        source, samples = beneath_subsets(self.dataset, indices)
        yield {"packed": array("q", samples).tobytes(), "is_whole": is_whole}
        yield {"batches": len(self._batches) if is_whole else length_of(self._sampler)}
        yield {"is_read_to_the_end": bool(self._loop and trains_on_every_batch(*self._loop))}
        if is_torchs_own(chain_of(self._sampler, self.dataset)):
            yield {"may_move_on": False}
        elif is_whole:
            with contextlib.suppress(Exception):
                first = indices_in(next(iter(self._sampler)), self._is_batched)
                yield {"may_move_on": first != self._batches[0]}
        yield {"sampling": sampling_of(self._sampler, self.dataset)}
        yield {"contents": contents_of(source)}
