"""Finds weights that were loaded on some ranks only.

FSDP cuts each rank's shard from that rank's own copy. That is harmless if the copies are just
different draws, and then every rank has treated its copy alike. A load shows in the version
counter. One through `.data` or NumPy does not, but it replaces the numbers that the rank drew.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from shardcheck.data.facts import UnevenlyWritten
from shardcheck.data.finding import Location
from shardcheck.data.fingerprints import POSITIONS
from shardcheck.launch.groups import cpu_group
from shardcheck.launch.rank import Rank
from shardcheck.patching import Function, patch
from shardcheck.patching.user_code import user_lines
from shardcheck.record.arrays import as_array, comparable, digest
from shardcheck.record.fingerprints import glimpse
from shardcheck.record.inventory import Inventory
from shardcheck.record.tensors import has_values

_MOST_DRAWS = 4096
# A clamp or a mask changes a few drawn numbers, and in 16 bits a few are equal by chance.
_FEW = 1 / 8


class _Copy(NamedTuple):
    """One rank's whole copy of a weight."""

    version: int
    digest: int
    kept: dict[tuple[Location, ...], float]
    """For each call stack that drew a tensor of its size, the share of the numbers that it has."""


class PartialLoadFinder:
    """Patches the in-place draws with which layers are initialised."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._drawn: deque[tuple[int, tuple[Location, ...], bytes]] = deque(maxlen=_MOST_DRAWS)
        for name in ("normal_", "uniform_"):
            patch(Tensor, name, self._draw)
        patch(nn.init, "_no_grad_trunc_normal_", _counted_as_no_write)

    def report(self, inventory: Inventory, names: Collection[str]) -> None:
        """It is a collective."""
        by_size = defaultdict(list)
        for numel, lines, values in self._drawn:
            by_size[numel].append((lines, values))
        own = {}
        for name in names:
            weight = comparable(parameter := inventory.parameters[name])
            kept = _kept_in(weight, by_size[weight.numel()])
            own[name] = _Copy(parameter.handle._version, digest(as_array(weight)), kept)
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, own, group=cpu_group())
        unlike_rank_zero: dict[tuple[int, ...], list[str]] = {}
        for name in set(names).intersection(*by_rank):
            copies = [each[name] for each in by_rank]
            replaced = _replaced(copies)
            writes = [(copy.version, rank in replaced) for rank, copy in enumerate(copies)]
            signs = tuple((count > writes[0]) - (count < writes[0]) for count in writes)
            if any(signs) and len({copy.digest for copy in copies}) > 1:
                unlike_rank_zero.setdefault(signs, []).append(name)
        # Ranks that differ now one way and now another have a sampler which rejects and redraws.
        if len(unlike_rank_zero) == 1:
            ((signs, found),) = unlike_rank_zero.items()
            rank = next(rank for rank, sign in enumerate(signs) if sign)
            self._rank.emit(UnevenlyWritten(tuple(name for name in names if name in found), rank))

    def _draw(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        drawn = original(*args, **kwargs)
        if torch.compiler.is_compiling() or threading.current_thread() is not self._rank.thread:
            return drawn
        if type(drawn) in (Tensor, nn.Parameter):
            with self._rank.own_code(), _disable_current_modes(), torch._C.DisableTorchFunction():
                if has_values(drawn) and drawn.numel() >= POSITIONS:
                    self._drawn.append((drawn.numel(), user_lines(), glimpse(drawn)))
        return drawn


def _kept_in(
    weight: Tensor, draws: Collection[tuple[tuple[Location, ...], bytes]]
) -> dict[tuple[Location, ...], float]:
    if not (draws and weight.is_floating_point()):
        return {}
    drawn = torch.from_numpy(np.array([np.frombuffer(values) for _, values in draws]))
    cast = drawn.to(weight.dtype).double().numpy()
    shares = (cast == np.frombuffer(glimpse(weight))).mean(axis=1)
    kept: dict[tuple[Location, ...], float] = {}
    for (lines, _), share in zip(draws, shares.tolist(), strict=True):
        kept[lines] = max(share, kept.get(lines, 0.0))
    return kept


def _replaced(copies: Sequence[_Copy]) -> list[int]:
    """The ranks that have lost the numbers of the earliest draw that another rank still has."""
    for lines in copies[0].kept:
        shares = [copy.kept.get(lines) for copy in copies]
        if any(share is not None and share >= 1 - _FEW for share in shares):
            return [r for r, share in enumerate(shares) if share is not None and share <= _FEW]
    return []


def _counted_as_no_write(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`trunc_normal_` writes once more on a rank that happened to draw a value out of range."""
    if tensor.is_inference():
        return original(tensor, *args, **kwargs)
    with torch.autograd._unsafe_preserve_version_counter(tensor):
        return original(tensor, *args, **kwargs)
