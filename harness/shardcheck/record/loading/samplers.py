"""Asks a loader's samplers what they do. That advances and patches them, so it needs a fork."""

import contextlib
import math
import operator
import zlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, SubsetRandomSampler

from shardcheck.data.samples import Sampling
from shardcheck.record.arrays import digest
from shardcheck.record.random_calls import patch_order_draws, patch_value_draws

# The attributes in which a sampler keeps the one that it wraps, and the number of ranks.
_INNER = ("batch_sampler", "sampler", "_sampler", "dataset")
_WAYS = ("num_replicas", "num_processes", "world_size")


class _Drew(BaseException):
    """Stops a sampler before it spends seconds on shuffling a huge dataset."""


def indices_in(batch: Any, is_batched: bool) -> list[int]:
    """A key that is no integer is replaced by a negative digest."""
    if isinstance(batch, np.ndarray | Tensor):
        batch = batch.tolist()
    is_several = isinstance(batch, list | range) or (is_batched and isinstance(batch, tuple))
    return [_as_integer(key) for key in (batch if is_several else [batch])]


def _as_integer(key: Any) -> int:
    try:
        return operator.index(key) % 2**63
    except TypeError:
        return -1 - zlib.crc32(repr(key).encode())


def beneath_subsets(dataset: Any, indices: Iterable[int]) -> tuple[Any, list[int]]:
    """The dataset that holds the samples, and their indices in that."""
    found = list(indices)
    while type(dataset) is Subset:
        dataset, found = dataset.dataset, [int(dataset.indices[index]) for index in found]
    return dataset, found


def chain_of(sampler: Any, dataset: object) -> list[Any]:
    """The sampler and those that it wraps, the outermost first."""
    chain: list[Any] = []
    while not any(sampler is each for each in (None, dataset, *chain)):
        chain.append(sampler)
        attributes = getattr(sampler, "__dict__", {})
        sampler = next((attributes[name] for name in _INNER if name in attributes), None)
    return chain


def is_torchs_own(chain: list[Any]) -> bool:
    """Those keep no count of epochs themselves."""
    return all(type(each).__module__.startswith("torch.") for each in chain)


def sampling_of(sampler: Any, dataset: Any) -> Sampling:
    chain = chain_of(sampler, dataset)
    listed = chain[-1].indices if isinstance(chain[-1], SubsetRandomSampler) else chain[-1]
    choices, choices_digest = len(dataset), 0
    if isinstance(listed, list | range | np.ndarray | Tensor) and np.ndim(listed[0]) == 0:
        choices, choices_digest = len(listed), _digest_of_set(listed)
    subset: Any = dataset
    while type(subset) is Subset:
        choices_digest = _digest_of_set(subset.indices, choices_digest)
        subset = subset.dataset
    return Sampling(
        choices,
        choices_digest,
        ways=math.prod(map(_ways, chain)),
        repeats=any(getattr(each, "replacement", False) is True for each in chain)
        or (length_of(chain[-1]) or 0) > len(dataset),
        shuffles=_draws(sampler),
    )


def length_of(sampler: object) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):
        return len(sampler) if isinstance(sampler, Sized) else None
    return None


def _digest_of_set(indices: Any, seed: int = 0) -> int:
    return digest(np.sort(np.array(indices_in(indices, is_batched=True))), seed)


def _ways(sampler: object) -> int:
    found: Iterator[object] = (getattr(sampler, name, None) for name in _WAYS)
    return next((each for each in found if isinstance(each, int) and each > 0), 1)


def _draws(sampler: Any) -> bool:
    is_asking = True

    def draw(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_asking:
            raise _Drew
        return original(*args, **kwargs)

    patch_value_draws(draw)
    patch_order_draws(draw)
    try:
        with contextlib.suppress(Exception):
            next(iter(sampler))
    except _Drew:
        return True
    finally:
        is_asking = False
    return False
