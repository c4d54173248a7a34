"""Records what each rank's data loaders give, and gives all of it to one process."""

import pickle
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data._utils.fetch import _BaseDatasetFetcher

from shardcheck.data.finding import Location
from shardcheck.patching import Function, patched
from shardcheck.patching.user_code import current_user_line
from shardcheck.record.arrays import as_array, digest
from shardcheck.record.randomness import RandomState
from shardcheck.record.trees import tensors_in, zip_tensors

Position = tuple[Location | None, int, int]
"""The line that iterates over a loader, which of its passes this is, and which batch of that."""
Collate = Callable[[Any], Any]


@dataclass(frozen=True)
class Batch:
    """Its contents stay pickled until the script has defined the classes that they use."""

    digest: int
    contents: bytes
    is_collated: bool
    """If not, the contents are the samples, which the script's own function can pad together."""

    @classmethod
    def collate(cls, collate: Collate, samples: Any, is_batched: bool) -> tuple["Batch", Any]:
        """Also returns what `collate` made of the samples."""
        before, pickled = random_fingerprint(), pickle.dumps(samples)
        batch = collate(samples)
        checksum = 0
        for tensor in tensors_in(batch):
            checksum = digest(as_array(tensor), checksum)
        checksum = checksum or zlib.crc32(pickled)
        # A function that masks tokens at random would mask others the second time.
        if is_batched and random_fingerprint() == before:
            return cls(checksum, pickled, is_collated=False), batch
        return cls(checksum, pickle.dumps(batch), is_collated=True), batch


def random_fingerprint() -> int:
    """A checksum of the global generators of torch, NumPy and Python."""
    return zlib.crc32(pickle.dumps(RandomState.capture()))


def join(batches: Sequence[Batch], collate: Collate) -> Any:
    """Ranks that share a batch, as under tensor or pipeline parallelism, give it once."""
    distinct = list({batch.digest: batch for batch in batches}.values())
    contents = [pickle.loads(batch.contents) for batch in distinct]
    if not any(batch.is_collated for batch in distinct):
        return collate([sample for samples in contents for sample in samples])
    return zip_tensors(lambda tensors: torch.cat(list(tensors)), contents)


def by_position(ranks: Sequence[Mapping[Position, Batch]]) -> dict[Position, list[Batch]]:
    found: dict[Position, list[Batch]] = {}
    for batches in ranks:
        for position, batch in batches.items():
            found.setdefault(position, []).append(batch)
    return found


def intercept_batches(make_batch: Callable[[Position, Collate, Any, bool], Any]) -> None:
    """Calls `make_batch(position, collate, samples, is_batched)` in place of `collate(samples)`."""
    passes: Counter[Location | None] = Counter()

    @patched(_BaseDatasetFetcher, "__init__")
    def start_pass(original: Function, fetcher: Any, /, *args: Any, **kwargs: Any) -> None:
        original(fetcher, *args, **kwargs)
        line, collate, is_batched = current_user_line(), fetcher.collate_fn, fetcher.auto_collation
        passes[line] += 1
        number = passes[line]
        positions: Iterator[Position] = ((line, number, index) for index in count())
        fetcher.collate_fn = lambda samples: make_batch(
            next(positions), collate, samples, is_batched
        )

    # A worker's batches would be made in another process.
    @patched(DataLoader, "__iter__")
    def without_workers(original: Function, loader: Any) -> Any:
        vars(loader).update(num_workers=0, timeout=0, persistent_workers=False)
        return original(loader)
