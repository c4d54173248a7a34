"""Works out which of the ranks' tensors are one parameter.

On the tapes, each rank's tensor is a leaf of its own. The true gradient of a parameter is the sum
over its replicas, so it matters which tensors are replicas, and which are shards or experts.

Some are replicas for certain: those that DTensor, FSDP or DDP says are, and those of ranks that
exchange no activations. Others are if they hold equal values and get equal gradients. Equal values
with different gradients are either replicas that nothing synchronises, or shards that began alike.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from torch import Tensor

from shardcheck.data.gradients import Holder, Lookalikes
from shardcheck.oracles.reference.tolerance import kernel_noise
from shardcheck.oracles.tape.graph import Held, StepTape
from shardcheck.oracles.tape.structure import Partition, Structure


class Replicas:
    def __init__(self, tapes: Sequence[StepTape], structure: Structure) -> None:
        self._tapes, self._structure = tapes, structure
        holders = [(rank, name) for rank, tape in enumerate(tapes) for name in tape.parameters]
        self._holders = [holder for holder in holders if 0 not in self.held(holder).region.size]
        self.sets = Partition(self._holders)
        self.inferred: set[Holder] = set()
        """Those that are in a set only because their values and gradients are equal."""
        self.lookalikes: list[Lookalikes] = []
        self._join_declared()
        self._join_across_models()
        for alike in self._with_equal_values():
            self._join_synchronised(alike)
            self._judge_unsynchronised(alike)

    def held(self, holder: Holder) -> Held:
        return self._tapes[holder[0]].parameters[holder[1]]

    def unsynchronised(self) -> Iterator[tuple[Holder, Holder]]:
        """For each set whose members got different gradients, two that differ."""
        for first, *others in self.sets:
            stepped = (other for other in others if self.held(other).is_stepped)
            if other := next((each for each in stepped if not self._agree(first, each)), None):
                yield first, other

    def hold_equal_models(self, ranks: Iterable[int]) -> bool:
        models = (self._tapes[rank].parameters.items() for rank in ranks)
        return len({tuple((name, held.digest) for name, held in model) for model in models}) == 1

    def _grouped(self, key: Callable[[Holder, Held], Hashable]) -> Iterable[list[Holder]]:
        groups = defaultdict(list)
        for holder in self._holders:
            held = self.held(holder)
            if (found := key(holder, held)) is not None:
                groups[found, held.shape, held.region].append(holder)
        return groups.values()

    def _join_declared(self) -> None:
        for group in self._grouped(lambda at, held: held.spread_over and (at[1], held.spread_over)):
            self.sets.join(group)

    def _join_across_models(self) -> None:
        """Ranks in the same place of two copies of the model hold the same parameters."""
        models, tapes = self._structure.models, self._tapes
        shapes = {tuple(bool(tapes[rank].losses) for rank in ranks) for ranks in models}
        if len(shapes) == 1:
            for group in self._grouped(lambda at, _: (at[1], models[at[0]].index(at[0]))):
                self.sets.join(group)

    def _with_equal_values(self) -> Iterable[list[Holder]]:
        """Zeros and ones say nothing, so those are alike only under one name."""

        def key(holder: Holder, held: Held) -> Hashable:
            if held.received is None or not held.received.any():
                return None
            return held.digest, holder[1] if held.is_uniform else None

        return (group for group in self._grouped(key) if len(group) > 1)

    def _pairs(self, alike: Sequence[Holder]) -> Iterator[tuple[Holder, Holder]]:
        """Two tensors of one rank are never replicas: a tie would make them one tensor."""
        for first, second in itertools.combinations(alike, 2):
            if {rank for rank, _ in self.sets[first]}.isdisjoint(r for r, _ in self.sets[second]):
                yield first, second

    def _join_synchronised(self, alike: Sequence[Holder]) -> None:
        for pair in self._pairs(alike):
            if self._agree(*pair):
                self.sets.join(pair)
                self.inferred.update(self.sets[pair[0]])

    def _judge_unsynchronised(self, alike: Sequence[Holder]) -> None:
        structure = self._structure
        for first, second in self._pairs(alike):
            rank, other = first[0], second[0]
            if other not in structure.models[rank]:
                continue
            if other not in structure.stages[rank]:
                if self._may_be_tied(first, second):
                    self.lookalikes.append(Lookalikes(first, second, is_across_stages=True))
            elif first[1] != second[1] or self._is_shard(first, second) or self._is_expert(first):
                continue
            elif other in (*structure.dispatch_groups[rank], *self._tapes[rank].tensor_mesh):
                # What is no expert is replicated, and so is what a plan for DTensors leaves out.
                self.sets.join((first, second))
            else:
                self.lookalikes.append(Lookalikes(first, second, is_across_stages=False))

    def _is_expert(self, holder: Holder) -> bool:
        return self.held(holder).leaf in self._structure.experts

    def averaged_experts(self) -> Iterator[str]:
        for first, *others in self.sets:
            group = self._structure.dispatch_groups[first[0]]
            if self._is_expert(first) and any(rank in group for rank, _ in others):
                yield first[1]

    def _may_be_tied(self, first: Holder, second: Holder) -> bool:
        """Stages that were built from one seed have most of their weights in common."""
        digests = [
            [held.digest for held in self._tapes[rank].parameters.values() if not held.is_uniform]
            for rank, _ in (first, second)
        ]
        shared = sum(digest in digests[1] for digest in digests[0])
        has_one_role = _role(first[1]) == _role(second[1])
        is_common = shared > min(map(len, digests)) / 2 or shared > 2
        return not (self.held(first).is_uniform or (has_one_role and is_common))

    def _is_shard(self, first: Holder, second: Holder) -> bool:
        """Whether it is all zeros, and either a matrix or the bias of a column-parallel layer."""
        held, module = self.held(first), first[1].rpartition(".")[0]
        ours, theirs = self._tapes[first[0]].parameters, self._tapes[second[0]].parameters
        siblings = (name for name in ours.keys() & theirs if name.rpartition(".")[0] == module)
        is_beside_shard = any(ours[name].digest != theirs[name].digest for name in siblings)
        is_bias_of_shard = is_beside_shard and held.leaf not in self._structure.added_to_sums
        return held.is_uniform and (len(held.shape) > 1 or is_bias_of_shard)

    def _agree(self, first: Holder, second: Holder) -> bool:
        ours, theirs = unclipped(self.held(first)), unclipped(self.held(second))
        if ours is None or theirs is None:
            return not any(each is not None and each.any() for each in (ours, theirs))
        return bool((ours - theirs).norm() <= kernel_noise(ours.dtype) * ours.norm())


def unclipped(held: Held) -> Tensor | None:
    """The gradient that the optimizer got, as it was before it was clipped."""
    if held.received is None or held.edits.is_rewritten or held.edits.clip == 1:
        return held.received
    return held.received / held.edits.clip


def _role(name: str) -> str:
    return "".join(character for character in name if not character.isdigit())
