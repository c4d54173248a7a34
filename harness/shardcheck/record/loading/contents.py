"""Recognises samples and datasets by their values."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor

from shardcheck.data.samples import Contents
from shardcheck.record.arrays import as_array, digest
from shardcheck.record.random_calls import patch_order_draws, patch_value_draws, seed_generators

_SAMPLES_READ = 8


def contents_of(dataset: Any) -> Contents | None:
    """None if the indices make no difference, as when the dataset picks a sample at random.

    It reads samples, and patches and seeds the generators, so it belongs in a fork.
    """
    draws = []

    def draw(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        draws.append(original)
        return original(*args, **kwargs)

    def read(index: int) -> list[int]:
        seed_generators(dataset)
        return [_digest(field) for field in _fields(dataset[index])]

    patch_value_draws(draw)
    patch_order_draws(draw)
    samples = []
    for index in np.linspace(0, len(dataset) - 1, _SAMPLES_READ).astype(int).tolist():
        # A field that changes even so is augmented by a generator out of reach.
        pairs = zip(read(index), read(index), strict=False)
        samples.append(tuple(first for first, second in pairs if first == second))
    if len(set(samples)) == 1:
        return None
    return Contents(hash((len(dataset), *samples)), bool(draws))


def digests_of_samples(batch: object) -> tuple[int, ...]:
    """One for each row of a collated batch. Anything else counts as one sample."""
    found = list(_fields(batch))
    arrays = [each for each in found if isinstance(each, np.ndarray) and each.ndim]
    rows = len(max(arrays, key=np.size)) if arrays else 0
    if not rows:
        return (hash(tuple(map(_digest, found))),) if found else ()
    columns = [map(_digest, each) for each in arrays if len(each) == rows]
    return tuple(map(hash, zip(*columns, strict=True)))


def _fields(tree: Any) -> Iterator[object]:
    """The numbers, strings and arrays in a sample or a batch. Other objects are left out."""
    if isinstance(tree, Tensor):
        if type(tree) is Tensor and not (tree.is_meta or tree.is_nested or tree.is_quantized):
            yield as_array(tree)
    elif isinstance(tree, int | float | str | bytes):
        yield tree
    elif hasattr(type(tree), "__array_interface__"):  # An image has one too.
        if not (values := np.asarray(tree)).dtype.hasobject:
            yield values
    elif isinstance(tree, Mapping):
        yield from _fields(list(tree.values()))
    elif isinstance(tree, list | tuple):
        for branch in tree:
            yield from _fields(branch)
    elif is_dataclass(tree) and not isinstance(tree, type):
        yield from _fields([getattr(tree, field.name, None) for field in fields(tree)])


def _digest(field: object) -> int:
    if isinstance(field, np.ndarray | np.generic):
        return digest(np.asarray(field))
    return zlib.crc32(repr(field).encode())
