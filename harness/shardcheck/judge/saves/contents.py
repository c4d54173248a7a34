"""Recognises the tensors of a save. See [Note: What a save must hold]."""

import math
from collections.abc import Sequence
from functools import cached_property

from shardcheck.data.checkpoints import Progress
from shardcheck.data.fingerprints import Fingerprint, joined
from shardcheck.data.trace import Trace
from shardcheck.judge.saves.files import Save, saves_of
from shardcheck.judge.saves.history import History, Weight, sources_of


class Contents:
    """One save, held against the history of the run that made it."""

    def __init__(self, save: Save, history: History, reference: "Contents | None" = None) -> None:
        self.save, self.history, self.reference = save, history, reference
        self.is_per_rank = len(save.ranks) > 1
        self.first = history.first_weights(save.progress.model)
        self.shapes = {each.fingerprint.shape for each in self.first}

    @cached_property
    def _steps(self) -> list[Progress]:
        """The steps whose weights are those of the time of the save."""
        model, steps = self.save.progress
        earlier = [Progress(model, steps - 1)] if self.save.first.may_precede_update else []
        return [self.save.progress, *earlier]

    @cached_property
    def live(self) -> list[Weight]:
        """The trainable weights at that time, if they have moved."""
        return [each for step in self._steps for each in self.history.trained_at(step)]

    @cached_property
    def trained(self) -> list[Weight]:
        """`live`, with each parameter only as its update left it."""
        found = (self.history.trained_at(step, "update") for step in self._steps)
        return next(filter(None, found), [])

    @cached_property
    def _shards(self) -> dict[tuple[int, int], tuple[str, Fingerprint]]:
        """The ranks' parts of the trained weights, by digest and size."""
        names = {each.name for each in self.live}
        found: dict[tuple[int, int], tuple[str, Fingerprint]] = {}
        for step in self._steps:
            for _, state in self.history.states_at(step):
                for name, part in state.weights.items():
                    # FSDP1 may leave a weight whole on one rank, but flattened.
                    if name in names and part.numel and (self.is_per_rank or not part.is_whole):
                        found.setdefault((part.digest, part.numel), (name, part))
        return found

    @cached_property
    def tensors(self) -> dict[str, list[Fingerprint]]:
        """By key, with the shards of all files joined. Files that repeat a key may give several."""
        by_key: dict[str, list[Fingerprint]] = {}
        for key, tensor in self.save.tensors:
            _, shard = self._shards.get((tensor.digest, tensor.numel), ("", None))
            if shard and tensor.is_whole and math.isclose(shard.squares, tensor.squares):
                tensor = shard
            if tensor.numel or not self.is_per_rank:
                by_key.setdefault(key, []).append(tensor)
        for key, found in by_key.items():
            wholes = list(dict.fromkeys(each for each in found if each.is_whole))
            by_key[key] = wholes or [joined(each for each in found if each.shape == found[0].shape)]
        return by_key

    @cached_property
    def held(self) -> dict[str, list[Weight]]:
        """For each key under which a live weight is saved, the weights that it equals."""
        found = {key: self._sources(key, self.live) for key in self.tensors}
        return {key: weights for key, weights in found.items() if weights}

    @cached_property
    def earlier(self) -> tuple[int, dict[str, list[Weight]]]:
        """An earlier step whose weights it holds under its other keys, as the best so far."""
        others = [key for key in self.tensors if key not in self.held and key not in self.untrained]
        best: tuple[int, dict[str, list[Weight]]] = 0, {}
        for step in self.history.steps if others else ():
            if step < self.save.progress and step.steps:
                weights = self.history.trained_at(step)
                found = {key: sources for key in others if (sources := self._sources(key, weights))}
                best = (step.steps, found) if len(found) > len(best[1]) else best
                if len(found) == len(others):
                    break
        return best

    @cached_property
    def untrained(self) -> dict[str, list[Weight]]:
        """The keys that hold a weight as it was before the first step, frozen ones among them."""
        found = {
            key: self._sources(key, self.first) for key in self.tensors if key not in self.held
        }
        return {key: weights for key, weights in found.items() if weights}

    @property
    def recognised(self) -> dict[str, list[Weight]]:
        """The keys that hold trained weights, of that time or of an earlier step."""
        return self.earlier[1] | self.held

    @cached_property
    def unknown(self) -> list[Fingerprint]:
        """The tensors that are no weight of any step: averages, buffers, or a conversion."""
        known = self.recognised.keys() | self.untrained.keys()
        return [each for key, found in self.tensors.items() if key not in known for each in found]

    @property
    def unknown_elements(self) -> int:
        return sum(each.numel for each in self.unknown)

    def _sources(self, key: str, weights: Sequence[Weight]) -> list[Weight]:
        return [each for tensor in self.tensors[key] for each in sources_of(tensor, weights)]

    @property
    def is_flat(self) -> bool:
        """It has FSDP1's flat parameters from every rank, which only the same job can load."""
        is_spread = self.is_per_rank or self.save.first.format == "distributed"
        return is_spread and any(key.endswith("_flat_param") for key in self.tensors)

    def name_of_shard(self, tensor: Fingerprint) -> str | None:
        return self._shards.get((tensor.digest, tensor.numel), (None,))[0]

    def namesakes(self, key: str, weights: Sequence[Weight]) -> list[Weight]:
        """The weights of the same shape whose FQN the key ends with."""
        dotted, shape = f".{key.replace('/', '.')}", self.tensors[key][0].shape
        return [
            e for e in weights if e.fingerprint.shape == shape and dotted.endswith(f".{e.name}")
        ]


def contents_of(run: Trace, history: History, reference: Sequence[Contents] = ()) -> list[Contents]:
    """What each save of the run holds, beside the reference's save of the same step and line."""
    saves = saves_of(run)
    return [Contents(save, history, _counterpart(save, saves, reference)) for save in saves]


def _counterpart(
    save: Save, saves: Sequence[Save], reference: Sequence[Contents]
) -> Contents | None:
    theirs = {each.save.family: each for each in reference if each.save.origin == save.origin}
    if save.family in theirs:
        return theirs[save.family]
    # A file's name may be drawn at random, and a model of another size may be split otherwise.
    ours = {each.family for each in saves if each.origin == save.origin}
    unpaired = [each for family, each in theirs.items() if family not in ours]
    return unpaired[0] if len(unpaired) == len(ours - theirs.keys()) == 1 else None


def last_key(key: str) -> str:
    return key.rpartition("/")[2]
