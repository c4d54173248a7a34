"""The `saved` check: what each save holds, going by its values.

[Note: What a save must hold]
A key says little: adapters and exports rename their tensors. So a tensor in a file is recognised by
its `Fingerprint`, among the weights that the job held at each step. There are two witnesses.

The job's own history shows a shard, untrained weights, and trained ones that are in no file. It
cannot tell an average or a merged adapter from garbage. The reference can, since it saves at the
same line from the same weights: what is a live weight in its file must be one in the FSDP run's,
and anything else must be the same in both.
"""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from shardcheck.data.checkpoints import Progress
from shardcheck.data.fingerprints import Fingerprint, joined
from shardcheck.data.trace import Trace
from shardcheck.judge.history import History, Weight, sources_of
from shardcheck.judge.saves import Save, saves_of

# The runs are equal after each step, and a save comes at most one update's rounding later.
_CLOSE = 1e-3
_FP32_EPSILON = 2.0**-23
_WRAPPER = re.compile(r"\b(_fsdp_wrapped_module|_checkpoint_wrapped_module|_orig_mod)\.")

FlawKind = Literal["shard", "shape", "missing", "untrained", "other", "earlier"]
"""From the worst to the mildest."""


@dataclass(frozen=True)
class Flaw:
    """What is wrong with one tensor of a save."""

    kind: FlawKind
    key: str
    name: str
    """The parameter's FQN, or the key if it is not known."""
    detail: str = ""
    """A phrase for the message, which the name is to follow."""


class Contents:
    """One save, held against the history of the run that made it."""

    def __init__(self, save: Save, history: History, reference: "Contents | None" = None) -> None:
        self.save, self._history, self.reference = save, history, reference
        self.is_per_rank = len(save.ranks) > 1
        self._first = history.first_weights(save.progress.model)
        self._shapes = {each.fingerprint.shape for each in self._first}

    @cached_property
    def _steps(self) -> list[Progress]:
        """The steps whose weights are those of the time of the save."""
        model, steps = self.save.progress
        earlier = [Progress(model, steps - 1)] if self.save.first.may_precede_update else []
        return [self.save.progress, *earlier]

    @cached_property
    def live(self) -> list[Weight]:
        """The trainable weights at that time, if they have moved."""
        return [each for step in self._steps for each in self._history.trained_at(step)]

    @cached_property
    def trained(self) -> list[Weight]:
        """`live`, with each parameter only as its update left it."""
        found = (self._history.trained_at(step, "update") for step in self._steps)
        return next(filter(None, found), [])

    @cached_property
    def _shards(self) -> dict[tuple[int, int], tuple[str, Fingerprint]]:
        """The ranks' parts of the trained weights, by digest and size."""
        names, found = {each.name for each in self.live}, {}
        for step in self._steps:
            for _, state in self._history.states_at(step):
                for name, part in state.weights.items():
                    # FSDP1 may leave a weight whole on one rank, but flattened.
                    if name in names and part.numel and (self.is_per_rank or not part.is_whole):
                        found[part.digest, part.numel] = name, part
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
        for step in self._history.steps if others else ():
            if step < self.save.progress and step.steps:
                weights = self._history.trained_at(step)
                found = {key: sources for key in others if (sources := self._sources(key, weights))}
                best = (step.steps, found) if len(found) > len(best[1]) else best
                if len(found) == len(others):
                    break
        return best

    @cached_property
    def untrained(self) -> dict[str, list[Weight]]:
        """The keys that hold a weight as it was before the first step, frozen ones among them."""
        found = {
            key: self._sources(key, self._first) for key in self.tensors if key not in self.held
        }
        return {key: weights for key, weights in found.items() if weights}

    @property
    def recognised(self) -> dict[str, list[Weight]]:
        """The keys that hold trained weights, of that time or of an earlier step."""
        return self.earlier[1] | self.held

    @cached_property
    def _unknown(self) -> list[Fingerprint]:
        """The tensors that are no weight of any step: averages, buffers, or a conversion."""
        known = self.recognised.keys() | self.untrained.keys()
        return [each for key, found in self.tensors.items() if key not in known for each in found]

    @property
    def unknown_elements(self) -> int:
        return sum(each.numel for each in self._unknown)

    def _sources(self, key: str, weights: Sequence[Weight]) -> list[Weight]:
        return [each for tensor in self.tensors[key] for each in sources_of(tensor, weights)]

    @property
    def has_weights(self) -> bool:
        """False for a file of metrics, of random states or of an optimizer alone."""
        has_shape = any(each.shape in self._shapes for _, each in self.save.tensors)
        return has_shape or bool(self.held or self.flaws) or self.is_flat

    @property
    def is_flat(self) -> bool:
        """It has FSDP1's flat parameters from every rank, which only the same job can load."""
        is_spread = self.is_per_rank or self.save.first.format == "distributed"
        return is_spread and any(key.endswith("_flat_param") for key in self.tensors)

    @property
    def is_cast(self) -> bool:
        """Its tensors are in 16 bits, where a slow average may not have moved yet."""
        tensors = (each for key in self.untrained for each in self.tensors[key])
        return any(each.epsilon > _FP32_EPSILON for each in tensors)

    @cached_property
    def flaws(self) -> list[Flaw]:
        """The worst first."""
        if self.save.write_error or self.save.read_error:
            return []
        found = {flaw.key: flaw for flaw in self._flaws_beside(self.reference)}
        found.update((flaw.key, flaw) for flaw in self._partial_tensors())
        return sorted(found.values(), key=lambda flaw: get_args(FlawKind).index(flaw.kind))

    @property
    def is_vouched_for(self) -> bool:
        """It holds trained weights, or whatever the reference made of them."""
        if self.flaws or self.recognised:
            return not self.flaws and (self.reference is not None or self._is_only_rearranged)
        theirs = self.reference.tensors if self.reference else {}
        weights = {key: found[0] for key, found in theirs.items() if found[0].shape in self._shapes}
        pairs = ((self.tensors.get(key), expected) for key, expected in weights.items())
        are_alike = all(found and _is_alike(found[0], expected) for found, expected in pairs)
        return are_alike and bool(weights.keys() - self.untrained.keys())

    @property
    def _is_only_rearranged(self) -> bool:
        """Splitting or permuting the matrices that were not recognised would keep their norm."""
        held = {each.name for found in self.recognised.values() for each in found}
        absent = [each.fingerprint for each in self.trained if each.name not in held]
        wanted, got = (
            [each for each in side if len(each.shape) > 1] for side in (absent, self._unknown)
        )
        if not (wanted and got):
            return True
        tolerance = 2 * max(_FP32_EPSILON, *(each.epsilon for each in got))
        squares = [sum(each.squares for each in side) for side in (wanted, got)]
        return math.isclose(*squares, rel_tol=tolerance)

    @cached_property
    def ranks_without_moments(self) -> list[int]:
        """The ranks whose shards of the optimizer's state it lacks, if it has another's."""
        saved, own = self.save.optimizer, dict[int, set[int]]()
        for rank, state in self._history.states_at(self.save.progress, "update") if saved else ():
            own[rank] = set()
            for name, entries in state.optimizer.items():
                if not state.weights[name].is_whole:
                    own[rank].update(zlib.crc32(e) for e in entries.values() if len(set(e)) > 8)
        has_shards = any(digests and digests <= saved for digests in own.values())
        return [
            rank for rank, each in own.items() if has_shards and each and each.isdisjoint(saved)
        ]

    def _partial_tensors(self) -> Iterator[Flaw]:
        for key, (tensor, *_) in self.tensors.items():
            if not tensor.is_whole and (
                tensor.shape in self._shapes or key.endswith("_flat_param")
            ):
                name, _ = self._shards.get((tensor.digest, tensor.numel), (_last_key(key), None))
                detail = f"{tensor.numel:,} of the {math.prod(tensor.shape):,} values of"
                yield Flaw("shard", key, name, detail)

    def wrapper_keys(self) -> Iterator[tuple[str, str]]:
        """Each key of a trained weight that has a wrapper's name in it, and that name."""
        for key, weights in self.recognised.items():
            if wrapper := _WRAPPER.search(key):
                yield key, wrapper[0]
            elif _last_key(key) in (f"module.{each.name}" for each in weights):
                yield key, "module."

    def _flaws_beside(self, reference: "Contents | None") -> Iterator[Flaw]:
        """How it differs from what the reference saved in its place."""
        if reference is None:
            return
        has_run_alike = _are_alike(self.trained, reference.trained)
        names = {each.name for found in self.held.values() for each in found}
        for key, expected in reference.tensors.items():
            wanted = {each.name for each in reference.held.get(key, ())}
            is_weight = expected[0].shape in self._shapes
            is_converted = len(expected[0].shape) > 1 and bool(reference.held)
            is_finite = math.isfinite(expected[0].squares)
            if key in self.held or not (is_finite and (is_weight or is_converted)):
                continue
            name = min(wanted, default=_last_key(key))
            found = self.tensors.get(key)
            if not found or found[0].shape != expected[0].shape:
                # Files of single ranks may hold shards in any form.
                if self.is_per_rank or self.is_flat or not wanted.isdisjoint(names):
                    continue
                if found and is_weight:
                    detail = f"the shape {found[0].shape} in place of {expected[0].shape} for"
                    yield Flaw("shape", key, name, detail)
                elif wanted:
                    yield Flaw("missing", key, name)
            elif (wanted and expected[0].epsilon <= _FP32_EPSILON) or (
                has_run_alike and not _is_alike(found[0], expected[0])
            ):
                yield self._wrong_values(key, name)

    def _wrong_values(self, key: str, name: str) -> Flaw:
        if key in self.untrained:
            return Flaw("untrained", key, name)
        if key in self.earlier[1]:
            return Flaw("earlier", key, name)
        return Flaw("other", key, name)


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


def _are_alike(ours: Sequence[Weight], theirs: Sequence[Weight]) -> bool:
    expected = {each.name: each.fingerprint for each in theirs}
    return all(e.name in expected and _is_alike(e.fingerprint, expected[e.name]) for e in ours)


def _is_alike(ours: Fingerprint, theirs: Fingerprint) -> bool:
    return ours.is_close(theirs, max(_CLOSE, 2 * ours.epsilon, 2 * theirs.epsilon))


def _last_key(key: str) -> str:
    return key.rpartition("/")[2]
