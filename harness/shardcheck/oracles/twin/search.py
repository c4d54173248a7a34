"""Looks for the unsharded model that a recording agrees with, and says what that shows."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from shardcheck.data.forward import Deviation, TwinCompared
from shardcheck.oracles.twin.constants import Change, MoreHeads, knows_of_ranks, possible_changes
from shardcheck.oracles.twin.model import Fusion
from shardcheck.oracles.twin.recording import CannotFollow, Recording
from shardcheck.oracles.twin.set_up import SetUp
from shardcheck.oracles.twin.trial import Trial
from shardcheck.parallel.parameters import join_path

_MOST_TRIALS = 300
_MOST_CHANGES = 4
# A gate and a value; query, key and value; an LSTM's gates; adaptive layer norm.
_USUAL_PARTS = (2, 3, 4, 6)


@dataclass(frozen=True)
class _Guess:
    """How the unsharded model differs from the modules as they are, and how far that got."""

    trial: Trial
    changes: tuple[Change, ...] = ()
    fusions: tuple[Fusion, ...] = ()


def compare_with_twin(recording: Recording, set_up: SetUp) -> TwinCompared:
    for module, attributes in recording.attributes.items():
        for name, first in set_up.first_values.get(module, {}).items():
            if type(attributes.get(name)) is int and attributes[name] * recording.ranks == first:
                attributes[name] = first  # As after `attention.n_heads //= tp_size`.
    split = [value.local for value in recording.root_inputs if len(value.pieces) > 1]
    if not split:
        return _Search(recording, set_up, None).conclude()
    # Nothing says along which dimension the inputs are split. Under a wrong one, the first sharded
    # layer does not agree.
    for dim in range(min(tensor.ndim for tensor in split)):
        search = _Search(recording, set_up, dim)
        if search.plain.has_met_shards:
            return search.conclude()
    raise CannotFollow("the ranks' inputs differ, and no way to join them fits")


class _Search:
    def __init__(self, recording: Recording, set_up: SetUp, dim: int | None) -> None:
        self._recording, self._set_up, self._dim = recording, set_up, dim
        self._trials = 0
        self.plain = self._try((), ()).trial

    def conclude(self) -> TwinCompared:
        best = _Guess(self.plain)
        # The deviation that each fusion has removed.
        removed: dict[Fusion, Deviation | None] = {}
        while not best.trial.matches and (better := self._improve(best)):
            unfused = self._try(better.changes, best.fusions).trial
            removed.update(dict.fromkeys(better.fusions[len(best.fusions) :], unfused.deviation))
            best = better
        ranks, trial = self._recording.ranks, best.trial
        if trial.crash:
            raise CannotFollow(f"{trial.place} does not run on whole weights ({trial.crash})")
        if trial.deviation:
            self._require_proof(best)
            return TwinCompared(ranks, trial.deviation)
        if fused := [each for each in best.fusions if not self._is_on_purpose(each)]:
            names = tuple(join_path(self._recording.paths[each.layer], "weight") for each in fused)
            return TwinCompared(ranks, removed[fused[0]], names, len(fused[0].sizes))
        if not trial.has_same_output:
            raise CannotFollow("the model's output differs by rank, and no way to join it fits")
        # If the twin also runs as it is, only the author knows which of the two models is meant.
        is_ambiguous = best.changes and not any(change.is_rank_count for change in best.changes)
        if is_ambiguous and (deviation := self._try((), best.fusions).trial.deviation):
            names = tuple(change.name for change in best.changes)
            return TwinCompared(ranks, deviation, undivided=names)
        return TwinCompared(ranks)

    def _require_proof(self, best: _Guess) -> None:
        trial = best.trial
        if trial.drew_random_numbers:
            raise CannotFollow("the model draws random numbers other than dropout's")
        if best.changes or knows_of_ranks(self._recording, trial.stack[-1]):
            raise CannotFollow(f"the code of {trial.place} is written for shards")

    def _is_on_purpose(self, fusion: Fusion) -> bool:
        """Whether the program once had weight and bias, or their first parts, in plain order."""
        order = fusion.order(self._recording.ranks)
        values = self._recording.weights[fusion.layer].values()
        unsharded = [each.pieces[0][order] for each in values if each.is_column_parallel]
        has_seen = self._set_up.has_seen
        return all(has_seen(each) or has_seen(each[: fusion.sizes[0]]) for each in unsharded)

    def _improve(self, best: _Guess) -> _Guess | None:
        """The guess that gets furthest, of those that add to `best`."""
        furthest = best
        for guess in self._guesses(best):
            if guess.trial.matches:
                return guess
            if guess.trial.progress > furthest.trial.progress:
                furthest = guess
            if self._trials > _MOST_TRIALS:
                break
        return None if furthest is best else furthest

    def _guesses(self, best: _Guess) -> Iterator[_Guess]:
        # A wrong shape may show only in the layer that is given it, so its parent is suspect too.
        suspects = [each for each in best.trial.stack[-2:] if not self._recording.is_parallel(each)]
        changes: list[Change] = [
            c for each in suspects[::-1] for c in possible_changes(self._recording, each)
        ]
        widths = frozenset(map(self._rows, best.trial.feeders))
        changes.append(MoreHeads(widths, self._recording.ranks))
        for count in range(_MOST_CHANGES + 1):
            for chosen in itertools.combinations(changes, count):
                together = (*best.changes, *chosen)
                if len({change.name for change in together}) < len(together):
                    continue
                guess = self._try(together, best.fusions) if chosen else best
                yield guess
                if guess.trial.deviation:
                    for fusions in self._fusions(guess):
                        yield self._try(guess.changes, (*best.fusions, *fusions))

    def _fusions(self, guess: _Guess) -> Iterator[list[Fusion]]:
        """Each way to cut a layer that feeds the deviation, for that layer in all the blocks."""
        ranks, known = self._recording.ranks, {each.layer for each in guess.fusions}
        for layer in guess.trial.feeders:
            rows = self._rows(layer)
            cuts = [(rows // parts,) * parts for parts in _USUAL_PARTS] + guess.trial.cuts
            for sizes in dict.fromkeys(cuts):
                is_even = sum(sizes) == rows and not any(size % ranks for size in sizes)
                if is_even and layer not in known:
                    yield [Fusion(each, sizes) for each in self._alike(layer) if each not in known]

    def _rows(self, layer: nn.Module) -> int:
        weight = self._recording.weights.get(layer, {}).get("weight")
        return len(weight.local) if weight and weight.is_column_parallel else 0

    def _alike(self, layer: nn.Module) -> list[nn.Module]:
        def pattern(module: nn.Module) -> tuple[object, ...]:
            names = self._recording.paths[module].split(".")
            return self._rows(module), names[-1], [name for name in names if not name.isdigit()]

        return [each for each in self._recording.paths if pattern(each) == pattern(layer)]

    def _try(self, changes: tuple[Change, ...], fusions: tuple[Fusion, ...]) -> _Guess:
        self._trials += 1
        with contextlib.ExitStack() as applied:
            for change in changes:
                applied.enter_context(change.applied())
            return _Guess(Trial(self._recording, self._dim, fusions), changes, fusions)
