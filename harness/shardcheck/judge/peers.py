"""Which ranks must take the same decisions, because they train one model between them."""

from collections.abc import Collection
from functools import cached_property

from shardcheck.data.schedule import Share, Shares
from shardcheck.judge.evidence import Evidence


class Peers:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._trace = evidence, evidence.fsdp

    def holders(self, rank: int, name: str) -> Collection[int]:
        """The ranks that have a part or a copy of what is `name` on this rank."""
        if share := self._shares[rank].get(name):
            return share.ranks
        if not self._is_split:
            return range(self._trace.world_size)
        return self._replicas.get((rank, name), (rank,))

    def is_empty(self, rank: int, name: str) -> bool:
        """FSDP1 gives a rank nothing at all of most parameters."""
        share = self._shares[rank].get(name)
        return share is not None and 0 in share.region.size

    def hold_other_shards(self, rank: int, other: int, name: str) -> bool:
        ours, theirs = self._shares[rank].get(name), self._shares[other].get(name)
        return bool(ours and theirs and other in ours.ranks and ours.region != theirs.region)

    def hold_other_parts(self, rank: int, other: int) -> bool:
        """Whether they are stages of a pipeline, say, or split layers by hand."""
        models = (ranks for each in self._evidence.replayed[:1] for ranks in each.models)
        if not (self._trace.steps and any(rank in each and other in each for each in models)):
            return False
        ours, theirs = (self._trace.steps[0][each].weights for each in (rank, other))
        shared = (name for name in ours if other in self.holders(rank, name))
        apart = ours.keys() - shared
        return any(n not in theirs or ours[n].digest != theirs[n].digest for n in apart)

    @cached_property
    def _shares(self) -> list[dict[str, Share]]:
        by_rank = (self._trace.of_rank(rank, Shares) for rank in range(self._trace.world_size))
        return [{n: s for fact in facts for n, s in fact.by_name.items()} for facts in by_rank]

    @cached_property
    def _is_split(self) -> bool:
        has_stages = not all(step.has_scalar_loss for step in self._trace.rank_steps)
        return has_stages or self._evidence.is_model_parallel

    @cached_property
    def _replicas(self) -> dict[tuple[int, str], list[int]]:
        sets = (members for each in self._evidence.replayed for members in each.replicas)
        return {
            (rank, name): [other for other, its_name in members if its_name == name]
            for members in sets
            for rank, name in members
        }
