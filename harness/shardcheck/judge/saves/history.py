"""The weights and the optimizer's state that a job held after each of its steps."""

import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardcheck.data.checkpoints import Progress, TrainingState
from shardcheck.data.fingerprints import Fingerprint, joined
from shardcheck.data.trace import Trace


class Weight(NamedTuple):
    """A whole parameter. Stages of a pipeline, or shards made by hand, give a name several."""

    name: str
    ranks: tuple[int, ...]
    """Those that hold it, or a part of it."""
    fingerprint: Fingerprint
    model: str | None
    """Tells the job's models apart. None for a frozen weight."""


class History:
    def __init__(self, job: Trace) -> None:
        self._states: dict[Progress, dict[str, dict[int, TrainingState]]] = {}
        for rank in range(job.world_size):
            for state in job.of_rank(rank, TrainingState):
                self._states.setdefault(state.progress, {}).setdefault(state.point, {})[rank] = (
                    state
                )
        self.weights_at = functools.cache(self._weights_at)
        self.trained_at = functools.cache(self._trained_at)

    @property
    def steps(self) -> list[Progress]:
        """From the latest to the earliest."""
        return sorted(self._states, reverse=True)

    def states_at(self, progress: Progress, *points: str) -> Iterator[tuple[int, TrainingState]]:
        """With each one's rank. By default, at all points."""
        for point, by_rank in self._states.get(progress, {}).items():
            if point in points or not points:
                yield from by_rank.items()

    def _weights_at(self, progress: Progress, *points: str) -> list[Weight]:
        weights: list[Weight] = []
        for point, by_rank in self._states.get(progress, {}).items():
            if point in points or not points:
                weights += _wholes(by_rank)
        return weights

    def first_weights(self, model: int) -> list[Weight]:
        return self.weights_at(Progress(model, 0))

    def _trained_at(self, progress: Progress, *points: str) -> list[Weight]:
        """The trainable weights that have moved since the start."""
        first = {each.fingerprint for each in self.first_weights(progress.model)}
        weights = self.weights_at(progress, *points)
        return [
            each for each in weights if each.model is not None and each.fingerprint not in first
        ]

    def saved_states(self, progress: Progress) -> Iterator[tuple[int, TrainingState]]:
        """What a save after that step may have seen."""
        return self.states_at(progress, *(("update", "close") if progress.steps else ("start",)))


def _wholes(by_rank: dict[int, TrainingState]) -> Iterator[Weight]:
    """The n-th rank to hold a region holds it for the n-th copy of the tensor."""
    models = {n: model for state in by_rank.values() for n, model in state.trainable.items()}
    holders: dict[tuple[str, object], dict[object, list[tuple[int, Fingerprint]]]] = {}
    for rank, state in by_rank.items():
        for name, part in state.weights.items():
            if part.numel:
                regions = holders.setdefault((name, part.shape), {})
                regions.setdefault(part.region, []).append((rank, part))
    for (name, _), regions in holders.items():
        copies: dict[Fingerprint, tuple[int, ...]] = {}
        for parts in zip(*regions.values(), strict=False):
            whole = joined(part for _, part in parts)
            copies[whole] = (*copies.get(whole, ()), *(rank for rank, _ in parts))
        yield from (Weight(name, ranks, whole, models.get(name)) for whole, ranks in copies.items())


def sources_of(tensor: Fingerprint, weights: Iterable[Weight]) -> list[Weight]:
    """The weights that it is a copy of."""
    alike = (each for each in weights if each.fingerprint.shape == tensor.shape)
    return [each for each in alike if tensor.is_copy_of(each.fingerprint)]
